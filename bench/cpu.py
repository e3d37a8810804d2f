"""The cpu backend beside ONNX Runtime's CPU provider: real models, decoding, and a first result."""

import fcntl
import json
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from models import catalog, layout, program, reference
from models.layout import Array
from models.program import Program
from models.request import Request

from . import engines, timing
from .case import Figures, Place, Ready
from .decoding import Decoding

TEXT_TOKENS = 128
STEPS = 32
# Of logits, where activations are rounded to 8 bits.
ROUNDED_LIMIT = 0.1

# The time to make a session and run it, and the memory beyond what Python and NumPy hold.
ONNXRUNTIME_START = """
import re, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from models import layout
def resident(field):
    status = Path("/proc/self/status").read_text()
    return 1024e-6 * int(re.search(field + r":\\s*(\\d+)", status)[1])
data_set = Path(sys.argv[2])
feed = layout.read_feed(data_set)
assert "onnxruntime" not in sys.modules
before = resident("VmRSS")
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
start = time.perf_counter()
path = data_set.parent / layout.MODEL_FILE
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
session.run(None, feed)
print([1000 * (time.perf_counter() - start), resident("VmHWM") - before])
"""


def write_real_model(name: str, place: Place) -> list[Array]:
    """A model of models/ with its published weights, at batch 1."""
    request = catalog.resolve(Request(name))
    source = place.shared / request.folder_name
    place.shared.mkdir(parents=True, exist_ok=True)
    with open(place.shared / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not source.exists():
            catalog.make(request, place.shared)
    feed = layout.read_feed(layout.data_sets(source)[0])
    if "input_ids" in feed:
        feed = {port: np.resize(array, (1, TEXT_TOKENS)) for port, array in feed.items()}
    reference.write_folder(place.folder, onnx.load(source / layout.MODEL_FILE), [feed])
    return layout.read_outputs(place.data_set)


def _starts(outputs: Sequence[Array] | None, start: Callable[[], Any], version: str = "") -> Ready:
    def measure() -> Figures:
        ms, peak_mb = np.median([start() for _ in range(timing.FEWEST_RUNS)], axis=0)
        return {"ms": float(ms), "peak_mb": float(peak_mb)}

    return Ready(outputs, measure, version)


def our_start(place: Place, threads: int) -> Ready:
    arguments = [*program.model_arguments(place.data_set), "-b", "cpu", "--threads", str(threads)]

    def start() -> tuple[float, float]:
        cost = timing.process_cost([*place.gx.command, "exec", *arguments])
        return cost.ms, cost.peak_mb

    return _starts(place.gx.outputs(*arguments), start)


def their_start(place: Place, threads: int) -> Ready:
    python = Program([sys.executable, "-c", ONNXRUNTIME_START], timing.MOST_SECONDS)
    arguments = catalog.CACHE.parents[1], place.data_set, str(threads)
    return _starts(None, lambda: json.loads(python.run(*arguments)), onnxruntime.__version__)


def _stepper(case: Decoding, path: Path, threads: int) -> Callable[[Sequence[int], int], Array]:
    """Gives ONNX Runtime's logits after some tokens at a position. As in onnxruntime-genai, the
    past and the present share their memory."""
    options = engines.session_options(onnxruntime, threads)
    session = onnxruntime.InferenceSession(path, options, providers=[engines.CPU_PROVIDER])
    binding = session.io_binding()
    binding.bind_output("logits")
    shape = (1, case.sizes.cache_heads, case.prompt + STEPS + 1, case.sizes.head_size)
    for port in session.get_inputs():
        if port.name.startswith("past_key_values"):
            cache = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
            binding.bind_ortvalue_input(port.name, cache)
            binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), cache)

    def step(tokens: Sequence[int], position: int) -> Array:
        binding.bind_cpu_input("input_ids", np.array([tokens]))
        binding.bind_cpu_input("attention_mask", np.ones((1, position + len(tokens)), np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        logits: Array = binding.get_outputs_as_ortvaluevector()[0].numpy()[0, -1]
        return logits

    return step


def write_decoder(case: Decoding, place: Place) -> list[Array]:
    """Both sides get accuracy_level 4. The expected logits are those of the model without it."""
    source = case.folder(place) / layout.MODEL_FILE
    model = onnx.load(source)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    onnx.save(model, place.model, save_as_external_data=True, location="weights.data")
    shutil.copy(source.with_name("genai_config.json"), place.folder)
    step = _stepper(case, source, threads=0)
    first = step(case.tokens(case.prompt), 0).copy()
    return [first, step([int(first.argmax())], case.prompt)]


def _prompt_and_steps(prefill: Callable[[], object], decode: Callable[[], object]) -> Figures:
    return {"prompt_ms": timing.median_ms(prefill), "ms": timing.median_ms(decode) / STEPS}


def our_decoder(case: Decoding, place: Place, threads: int) -> Ready:
    package = engines.graphexec(place)
    options, prompt = engines.session_options(package, threads), case.tokens(case.prompt)
    decoder = package.Decoder(place.model, options, providers=[place.backend])
    seen: list[Any] = []
    decoder.append(prompt)
    decoder.generate(2, logits=True, ignore_end=True, on_token=seen.append)

    def prefill() -> None:
        decoder.rewind()
        decoder.append(prompt)
        decoder.generate(1, ignore_end=True)

    def decode() -> None:
        decoder.rewind(case.prompt + 1)
        decoder.generate(STEPS, ignore_end=True)

    return Ready([token.logits for token in seen], lambda: _prompt_and_steps(prefill, decode))


def their_decoder(case: Decoding, place: Place, threads: int) -> Ready:
    """Its logits are not held to the limit."""
    step, prompt = _stepper(case, place.model, threads), case.tokens(case.prompt)

    def decode() -> None:
        token = prompt[-1]
        for position in range(case.prompt, case.prompt + STEPS):
            token = int(step([token], position).argmax())

    def measure() -> Figures:
        return _prompt_and_steps(lambda: step(prompt, 0), decode)

    return Ready(None, measure, onnxruntime.__version__)
