"""Running cases against the oracle, and shrinking those that fail."""

import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from models import layout

from .generate import generate
from .graph import DATA_SETS, Graph

# Elements are of the order of 1, and so is the error that a wrong index makes.
TOLERANCE = 1e-3
# The oracle rounds after each node and a kernel only at its end: 8 steps of each narrow type.
HALF_TOLERANCE = 2**-7
BFLOAT_TOLERANCE = 2**-4


@dataclass(frozen=True)
class Case:
    name: str
    graph: Graph
    outputs: tuple
    cut: tuple = ()  # computed values that are fed instead

    @classmethod
    def of_seed(cls, seed):
        graph, outputs = generate(seed)
        return cls(f"seed_{seed}", graph, tuple(outputs))

    def model(self):
        return self.graph.model(self.outputs, self.cut)

    def size(self):
        return len(self.model().graph.node) + len(self.outputs)


@dataclass(frozen=True)
class Trial:
    gx: Path
    jobs: int = 1
    cuda_config: str = ""

    def write(self, case, folder, known=None):
        """Makes `folder` a test whose expected outputs are the oracle's."""
        model = case.model()
        folder.mkdir(parents=True)
        onnx.save(model, folder / layout.MODEL_FILE)
        feeds = (known or {}) | case.graph.feeds
        for index in range(DATA_SETS):
            data_set = folder / f"test_data_set_{index}"
            feed = {port.name: feeds[port.name][index] for port in model.graph.input}
            layout.write_tensors(data_set, "input", feed)
            command = [self.gx, "exec", folder / layout.MODEL_FILE, "--oracle", "-o", data_set]
            done = self._run([*command, *layout.input_arguments(data_set)])
            if done.returncode != 0:
                raise RuntimeError(f"the oracle refuses {case.name}: {done.stderr}")
            _keep_outputs_as_tensors(data_set, case.outputs)

    def write_all(self, cases, root, known=None):
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(lambda case: self.write(case, root / case.name, known), cases))

    def failures(self, cases, root, options):
        """The reason for each written case that fails under these options of `gx test`."""
        reasons = {}
        for tolerance in (TOLERANCE, HALF_TOLERANCE, BFLOAT_TOLERANCE):
            folders = [root / x.name for x in cases if _tolerance(x, options) == tolerance]
            if not folders:
                continue
            limits = ["--rtol", tolerance, "--atol", tolerance, "--timeout", 300]
            done = self._run(
                [self.gx, "test", *folders, *options, *limits, "-j", self.jobs, "--json"]
            )
            if done.stdout:
                failed = json.loads(done.stdout)["failures"]
            else:
                failed = [{"name": x, "reason": f"exit {done.returncode}"} for x in folders]
            reasons |= {Path(entry["name"]).name: entry["reason"] for entry in failed}
        return reasons

    def shrink(self, case, options, folder):
        """Writes the smallest part of `case` that still fails to `folder`, and returns it."""
        with tempfile.TemporaryDirectory() as scratch:
            known = self._every_value(case, Path(scratch) / "values")
            while smaller := self._smaller_failure(case, options, Path(scratch) / "round", known):
                case = smaller
        shutil.rmtree(folder, ignore_errors=True)
        self.write(case, folder, known)
        return case

    def _every_value(self, case, folder):
        names = tuple(node.output[0] for node in case.model().graph.node)
        self.write(replace(case, outputs=names), folder)
        results = [layout.read_outputs(data_set) for data_set in layout.data_sets(folder)]
        return dict(zip(names, zip(*results, strict=True), strict=True))

    def _smaller_failure(self, case, options, root, known):
        size = case.size()
        candidates = sorted((x for x in _parts_of(case) if x.size() < size), key=Case.size)
        candidates = [replace(x, name=f"part_{n}") for n, x in enumerate(candidates)]
        shutil.rmtree(root, ignore_errors=True)
        self.write_all(candidates, root, known)
        failed = self.failures(candidates, root, options)
        return next((x for x in candidates if x.name in failed), None)

    def _run(self, command):
        env = {"GX_CUDA_CONFIG": self.cuda_config} | os.environ
        words = list(map(str, command))
        return subprocess.run(words, capture_output=True, text=True, check=False, env=env)


def _keep_outputs_as_tensors(data_set, names):
    arrays = layout.read_outputs(data_set)
    for path in layout.tensor_files(data_set, "output"):
        path.unlink()
    layout.write_tensors(data_set, "output", dict(zip(names, arrays, strict=True)))


def _tolerance(case, options):
    if "bf16" in options:
        return BFLOAT_TOLERANCE
    is_narrow = case.graph.dtype == np.float16 or "--precision" in options
    return HALF_TOLERANCE if is_narrow else TOLERANCE


def _parts_of(case):
    """Cases that end earlier, have fewer outputs, or start later. Sizes stay computed."""
    for name in case.outputs if len(case.outputs) > 1 else ():
        yield replace(case, outputs=tuple(other for other in case.outputs if other != name))
    for node in case.model().graph.node:
        name = node.output[0]
        if case.graph.values[name].dtype != np.int64:
            yield replace(case, outputs=(name,))
            if name not in case.outputs:
                yield replace(case, cut=(*case.cut, name))
