"""A first result from a fresh process: its milliseconds, and its peak memory in bytes.

A child starts with its parent's peak, so each side is measured from a small process of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

from models import program

Cost = tuple[float, float]

# All of `gx exec`, from before it starts until after it has ended.
OURS = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
assert status == 0
print([1000 * (time.perf_counter() - start), 1024 * usage.ru_maxrss])
"""

# The time to make a session and run it, and the memory beyond what Python and NumPy hold.
THEIRS = """
import re, sys, time
from pathlib import Path
from models import layout
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
data_set = Path(sys.argv[1])
feed = layout.read_feed(data_set)
assert "onnxruntime" not in sys.modules
before = resident("VmRSS")
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
start = time.perf_counter()
path = data_set.parent / layout.MODEL_FILE
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
session.run(None, feed)
print([1000 * (time.perf_counter() - start), resident("VmHWM") - before])
"""


def _cost(*arguments: str | Path) -> Cost:
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if process.returncode != 0:
        raise program.Failure(process.stderr)
    milliseconds, peak = json.loads(process.stdout)
    return milliseconds, peak


def measure(data_set: Path, threads: int) -> tuple[Cost, Cost]:
    """Ours, then ONNX Runtime's."""
    command = ["exec", *program.model_arguments(data_set), "-b", "cpu", "--threads", str(threads)]
    ours = _cost("-S", "-c", OURS, program.DEFAULT_PATH, *command)
    return ours, _cost("-c", THEIRS, data_set, str(threads))
