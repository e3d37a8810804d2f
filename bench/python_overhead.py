"""What Python adds to a run: python -m bench.python_overhead [-b cuda]

Each model is timed by `gx bench --host-io`, which calls the C API, and by InferenceSession.run.
The difference also holds binding the inputs, and making and filling an array for each output.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import graphexec

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, RUNS = 7, 5000
CASES = {
    "1 input, 1 output": "g (float[1, 16] a) => (float[1, 16] y) { y = Neg(a) }",
    "3 inputs, 2 outputs": """g (int64[b, 128] a, int64[b, 128] c, int64[b, 128] d)
        => (int64[b, 128] y, int64[b, 128] z) { y = Add(a, c)  z = Add(a, d) }""",
}


def median_us(run: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS):
        start = time.perf_counter_ns()
        run()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1000


def c_median_us(path: Path, backend: str) -> float:
    gx = os.environ.get("GX", str(ROOT / "build" / "gx"))
    options = ["-b", backend, "--host-io", "--runs", str(RUNS), "--json"]
    report = subprocess.run([gx, "bench", str(path), *options], check=True, capture_output=True)
    return float(json.loads(report.stdout)["median_ms"]) * 1000


def measure(path: Path, backend: str, rounds: int) -> list[float]:
    """The lowest median of each: C, Python, and ONNX Runtime's Python on the CPU."""
    ours = graphexec.InferenceSession(path, providers=[backend])
    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {
        port.name: np.ones((1, int(port.shape[1] or 0)), np.int64 if "int" in port.type else "f4")
        for port in ours.get_inputs()
    }
    np.testing.assert_equal(ours.run(None, feed), peer.run(None, feed))
    medians = [
        (
            c_median_us(path, backend),
            median_us(lambda: ours.run(None, feed)),
            median_us(lambda: peer.run(None, feed)),
        )
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*medians, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", dest="backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    print("| Model | C, µs | Python, µs | Added, µs | ONNX Runtime on the CPU, µs |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        for name, graph in CASES.items():
            text = f'<ir_version: 10, opset_import: ["": 21]> {graph}'
            onnx.save(onnx.parser.parse_model(text), path)
            c, python, peer = measure(path, options.backend, options.rounds)
            print(f"| {name} | {c:.1f} | {python:.1f} | {python - c:.1f} | {peer:.1f} |")


if __name__ == "__main__":
    main()
