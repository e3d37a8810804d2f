"""Probes of operators whose sizes depend on the data, and of random ones. `n` multiplies sizes."""

from collections.abc import Iterator

import numpy as np

from .probe import F32, Probe, Tensor, flags, probe, real, whole


def _boxes(count: int) -> Tensor:
    """Centres and sides."""
    low, high = [0, 0, 10, 10], [600, 600, 120, 120]
    return Tensor((1, count, 4), F32, lambda random, size: random.uniform(low, high, size))


def _scores(classes: int, count: int) -> Tensor:
    total = classes * count
    return Tensor(
        (1, classes, count),
        F32,
        lambda random, size: random.permutation(total).reshape(size) / total,
    )


def _selections(n: int) -> Iterator[Probe]:
    yield probe("NonZero", "bool", flags(64 * n, 512))
    yield probe("Compress<axis = 0>", "rows", real(256 * n, 256), flags(256 * n))
    yield probe("Compress", "flat", real(64 * n, 512), flags(64 * n * 512))
    yield probe("Unique", "i64", whole(8192 * n, high=5000), outputs=4)
    yield probe("Unique<axis = 0>", "rows", whole(2048 * n, 3, high=20), outputs=4)
    call, overlap = "NonMaxSuppression<center_point_box = 1>", np.array([0.5], F32)
    yield probe(call, "classes", _boxes(256 * n), _scores(20, 256 * n), [100], overlap)
    yield probe(call, "one-class", _boxes(256 * n), _scores(1, 256 * n), [256 * n], overlap)


def _draws(n: int) -> Iterator[Probe]:
    """Rounding may move a draw to the next class."""
    odds, seed = real(128 * n, 512, low=0, high=1), "seed = 1.0"
    for name in ("RandomUniform", "RandomNormal"):
        yield probe(f"{name}<{seed}, shape = [{128 * n}, 512]>", "f32", needs_oracle=True)
        yield probe(f"{name}Like<{seed}>", "f32", odds, needs_oracle=True)
    for call in (f"Bernoulli<{seed}>", f"Multinomial<{seed}, sample_size = 8>"):
        yield probe(call, "f32", odds, needs_oracle=True, is_rounded=True)


def probes(n: int) -> Iterator[Probe]:
    for family in (_selections, _draws):
        yield from family(n)
