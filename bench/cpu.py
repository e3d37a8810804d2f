"""The cpu backend beside ONNX Runtime's CPU provider: in one process, taking turns, with equal
threads. Outputs are compared first. A ratio above 1 means that graphexec is better."""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from models import catalog, compare, decoders, layout, program, workers
from models.layout import Array

from . import cold_start

MODELS = [
    "minilm",
    "bert-base-torchscript",
    "resnet50-torchscript",
    "vit-base-torchscript",
    "whisper-tiny-encoder-torchscript",
    "piper",
]
PARTS = ["models", "decoding", "start", "overhead"]
TOKENS = 128
DECODER = "smollm2-135m-int4fp32"
PROMPT, STEPS = 64, 32
TURN_SECONDS = 0.1
# For the other side's threads to stop spinning.
REST_SECONDS = 0.05

Run = Callable[[], object]


@dataclass(frozen=True)
class Row:
    name: str
    threads: int
    ours: float
    theirs: float
    unit: str = "ms"

    def __str__(self) -> str:
        figures = [f"{value:.4g} {self.unit}" for value in (self.ours, self.theirs)]
        cells = [self.name, str(self.threads), *figures, f"{self.theirs / self.ours:.2f}"]
        return f"| {' | '.join(cells)} |"


def graphexec() -> Any:
    sys.path.append(str(program.DEFAULT_PATH.parent / "python"))
    return importlib.import_module("graphexec")


def options_of(package: Any, threads: int) -> Any:
    options = package.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def open_ours(path: Path, threads: int) -> Any:
    return graphexec().InferenceSession(path, options_of(graphexec(), threads), providers=["cpu"])


def open_theirs(path: Path, threads: int) -> Any:
    options = options_of(onnxruntime, threads)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def race(runs: Sequence[Run], threads: int, rounds: int) -> list[float]:
    """Median milliseconds. One thread is timed by its own clock, which other programs spare."""
    clock = time.thread_time if threads == 1 else time.perf_counter
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, seconds, strict=True):
            time.sleep(REST_SECONDS if threads > 1 else 0)
            end = clock() + TURN_SECONDS
            while (start := clock()) < end:
                run()
                times.append(clock() - start)
    return [1000 * statistics.median(times) for times in seconds]


def check(
    name: str, actual: Sequence[Array], expected: Sequence[Array], limit: float | None
) -> None:
    outcome = compare.judge(actual, expected, limit)
    if outcome.complaint:
        raise program.Failure(f"{name} differs from ONNX Runtime: {outcome.complaint}")


def race_model(
    folder: Path, feed: dict[str, Array], threads: int, rounds: int, repeats: int = 1
) -> list[float]:
    sessions = [opener(folder / layout.MODEL_FILE, threads) for opener in (open_ours, open_theirs)]
    ours, theirs = (session.run(None, feed) for session in sessions)
    check(folder.name, ours, theirs, layout.read_tolerance(folder))

    def runner(session: Any) -> Run:
        return lambda: [session.run(None, feed) for _ in range(repeats)]

    return [each / repeats for each in race(list(map(runner, sessions)), threads, rounds)]


def time_models(options: argparse.Namespace, threads: int) -> Iterator[Row]:
    rows = []
    for name in options.models:
        folder = options.folder / name
        feed = layout.read_feed(folder / "test_data_set_0")
        if set(feed) <= {"input_ids", "attention_mask", "token_type_ids"}:
            feed = {key: np.resize(array, (1, TOKENS)) for key, array in feed.items()}
        ours, theirs = race_model(folder, feed, threads, options.rounds)
        rows.append(Row(name, threads, ours, theirs))
        yield rows[-1]
    means = map(statistics.geometric_mean, zip(*((x.ours, x.theirs) for x in rows), strict=True))
    yield Row("geometric mean", threads, next(means), next(means))


def at_accuracy_level_4(folder: Path) -> Path:
    model = onnx.load(folder / layout.MODEL_FILE, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            node.attribute.append(helper.make_attribute("accuracy_level", 4))
    onnx.save(model, folder / "level4.onnx")
    return folder / "level4.onnx"


def their_decoder(path: Path, threads: int) -> Callable[[Sequence[int], int], Array]:
    """Gives the logits after some tokens at a position. As in onnxruntime-genai, the past and the
    present share their memory."""
    sizes = decoders.parse_name(DECODER)[0]
    session = open_theirs(path, threads)
    binding = session.io_binding()
    binding.bind_output("logits")
    shape = (1, sizes.cache_heads, PROMPT + STEPS + 1, sizes.head_size)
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


def time_decoding(options: argparse.Namespace, threads: int) -> Iterator[Row]:
    folder = decoders.make(DECODER, options.folder / "decoders")
    path = at_accuracy_level_4(folder)
    prompt = [int(token) for token in np.random.default_rng(0).integers(3, 1000, PROMPT)]
    ours = graphexec().Decoder(path, options_of(graphexec(), threads), providers=["cpu"])
    theirs = their_decoder(path, threads)
    seen: list[Any] = []
    ours.append(prompt)
    ours.generate(2, logits=True, ignore_end=True, on_token=seen.append)
    unrounded = their_decoder(folder / layout.MODEL_FILE, threads)
    expected = [unrounded(prompt, 0).copy(), unrounded([seen[0].id], PROMPT)]
    check(DECODER, [token.logits for token in seen], expected, None)

    def decode_ours() -> None:
        ours.rewind(PROMPT + 1)
        ours.generate(STEPS, ignore_end=True)

    def decode_theirs() -> None:
        token = seen[0].id
        for position in range(PROMPT, PROMPT + STEPS):
            token = int(theirs([token], position).argmax())

    def prefill_ours() -> None:
        ours.rewind()
        ours.append(prompt)
        ours.generate(1, ignore_end=True)

    times = race([prefill_ours, lambda: theirs(prompt, 0)], threads, options.rounds)
    yield Row(f"4-bit prompt of {PROMPT} tokens", threads, times[0], times[1])
    times = race([decode_ours, decode_theirs], threads, options.rounds)
    yield Row("4-bit decoding, a token", threads, times[0] / STEPS, times[1] / STEPS)


def time_start(options: argparse.Namespace, threads: int) -> Iterator[Row]:
    data_set = options.folder / "minilm" / "test_data_set_0"
    pairs = [cold_start.measure(data_set, threads) for _ in range(options.rounds)]
    (our_ms, our_bytes), (their_ms, their_bytes) = np.median(pairs, axis=0)
    yield Row("MiniLM's first result", threads, our_ms, their_ms)
    yield Row("its peak memory", threads, our_bytes / 1e6, their_bytes / 1e6, "MB")


def ten_nodes() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    shapes = {"w1": (16, 32), "b1": (32,), "w2": (32, 8), "b2": (8,), "gain": (8,), "shift": (8,)}
    constants = [
        numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
        for name, shape in shapes.items()
    ]
    steps = [
        *(("MatMul", "w1"), ("Add", "b1"), ("Relu",), ("MatMul", "w2"), ("Add", "b2")),
        *(("Tanh",), ("Mul", "gain"), ("Sub", "shift"), ("Sigmoid",), ("Softmax",)),
    ]
    nodes = [
        helper.make_node(operator, [f"x{index}", *operands], [f"x{index + 1}"])
        for index, (operator, *operands) in enumerate(steps)
    ]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]
        for name, width in (("x0", 16), ("x10", 8))
    ]
    graph = helper.make_graph(nodes, "ten", ports[0], ports[1], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def time_overhead(options: argparse.Namespace, threads: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(ten_nodes(), Path(scratch) / layout.MODEL_FILE)
        feed = {"x0": np.random.default_rng(1).standard_normal((1, 16), np.float32)}
        ours, theirs = race_model(Path(scratch), feed, threads, options.rounds, repeats=1000)
    yield Row("ten tiny nodes", threads, 1000 * ours, 1000 * theirs, "µs")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=catalog.CACHE, help="where `python -m models` wrote")
    add("--models", nargs="+", default=MODELS, metavar="NAME", help="folders in it")
    add("--parts", nargs="+", default=PARTS, choices=PARTS)
    add("--threads", nargs="+", type=program.positive, default=sorted({1, workers.cores()}))
    add("--rounds", type=program.positive, default=7, help="turns that each side gets")
    options = parser.parse_args()
    timers = dict(zip(PARTS, (time_models, time_decoding, time_start, time_overhead), strict=True))
    print(f"| | Threads | graphexec | ONNX Runtime {onnxruntime.__version__} | Ratio |")
    print("|---|---|---|---|---|")
    try:
        for part in options.parts:
            for threads in options.threads:
                for row in timers[part](options, threads):
                    print(row, flush=True)
    except (program.Failure, FileNotFoundError) as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
