"""The C test of sequence lengths, on MiniLM's own graph."""

import subprocess
from pathlib import Path


def test_minilm_needs_few_kernels_and_launches_at_every_length(gx_path, network, nvrtc):
    program = Path(gx_path).parent / "test_lengths"
    result = subprocess.run([program, network("minilm")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[       OK ] the_cuda_plan_is_short_at_every_length" in result.stdout
