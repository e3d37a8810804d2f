"""Each architecture's kernels, as the driver gets them, against NVIDIA's limits."""

import pytest
import recording_driver as limits
from recording_driver import Card, resources_of
from test_generate import QWEN_HALF
from test_models import NAMES

from models import layout, program

pytestmark = pytest.mark.usefixtures("nvrtc")

# The card of each whose kernels `--target` compiles.
SM_COUNTS = {75: 40, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 188}
QUICK = ["bert-tiny-random-dynamo-fp16", "resnet-tiny-random-dynamo-fp16"]
MOST_STACK_BYTES = 256  # more means that registers spill in earnest


def cases(names, quick):
    """The kernels of sm_80 and sm_90 are in the cache from other tests."""
    for name in names:
        for arch in SM_COUNTS:
            is_quick = name in quick or arch in (80, 90)
            yield pytest.param(name, arch, marks=() if is_quick else pytest.mark.long)


def assert_within_limits(card, arch):
    modules = {number: resources_of(cubin) for number, cubin in card.modules().items()}
    assert card.launches()
    for number, threads, dynamic_bytes, cluster in card.launches():
        used = modules[number]
        assert used.arch == arch
        assert threads <= limits.THREADS
        assert 0 < used.registers <= limits.THREAD_REGISTERS
        assert -(-used.registers // 8) * 8 * -(-threads // 32) * 32 <= limits.REGISTERS
        assert used.stack_bytes <= MOST_STACK_BYTES
        reserved = limits.KIB if arch >= 90 and used.shared_bytes else 0  # counted in the module
        assert used.shared_bytes - reserved + dynamic_bytes <= limits.SHARED_BYTES[arch]
        assert cluster <= (limits.CLUSTER if arch >= 90 else 1)


@pytest.mark.parametrize(("name", "arch"), list(cases(NAMES, QUICK)))
def test_a_networks_kernels_fit(gx, network, name, arch):
    if name not in QUICK and gx.sanitized:
        pytest.skip("the tiny networks run the same code under the sanitizers")
    card = Card(gx, arch, SM_COUNTS[arch])
    arguments = program.model_arguments(layout.data_sets(network(name))[0])
    gx.run("exec", *arguments, "-b", "cuda", "--no-fallback", env=card.environment)
    assert_within_limits(card, arch)


@pytest.mark.long
@pytest.mark.parametrize("cache", ["contiguous", "tiered-int8"])
@pytest.mark.parametrize("arch", SM_COUNTS)
def test_a_decoders_kernels_fit(gx, arch, cache):
    card = Card(gx, arch, SM_COUNTS[arch])
    arguments = ["--tokens", ",".join(["5"] * 40), "-n", 3, "--ignore-eos", "--kv-cache", cache]
    gx.run("generate", QWEN_HALF, *arguments, "-b", "cuda", "--no-fallback", env=card.environment)
    assert_within_limits(card, arch)
