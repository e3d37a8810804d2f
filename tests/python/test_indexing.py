"""Gathers, scatters and selections, with good indices and with bad ones."""

import numpy as np
import pytest
from sweep import counting, counting_feeds, failure, sweep


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_gathers_count_negative_indices_from_the_end(gx, backend, rng, index_type):
    feeds = [
        {"x": counting(*shape), "i": rng.integers(-shape[1], shape[1], picks).astype(index_type)}
        for shape, picks in [((3, 5), (2, 7)), ((4, 9), (4, 2)), ((2, 1), (1, 3)), ((2, 3), (2, 0))]
    ]
    text = "slices = Gather<axis = 1>(x, i) elements = GatherElements<axis = -1>(x, i)"
    sweep(gx, backend, text, feeds)


def test_gather_at_a_known_index_follows_the_size(gx, backend):
    text = "last = Gather(x, minus_one) first = Gather<axis = 1>(x, zero)"
    sweep(gx, backend, text, counting_feeds((3, 2), (5, 4), (1, 1)), minus_one=-1, zero=[[0]])


@pytest.mark.parametrize("batch_axes", [0, 1])
def test_gather_nd(gx, backend, rng, batch_axes):
    feeds = [
        {"x": counting(rows, 3, 4, 2), "i": rng.integers(-2, 2, (rows, picks, 2))}
        for rows, picks in [(2, 5), (4, 1), (3, 3)]
    ]
    sweep(gx, backend, f"y = GatherND<batch_dims = {batch_axes}>(x, i)", feeds)


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_scatters_fold_repeated_indices(gx, backend, rng, reduction, dtype):
    text = f"""
        elements = ScatterElements<reduction = "{reduction}">(x, i, u)
        slices = ScatterND<reduction = "{reduction}">(x, rows, u)
    """
    feeds = [
        {
            "x": counting(height, 3, dtype=dtype) - 4,
            "i": rng.integers(-height, height, (count, 3)),
            "rows": rng.integers(-height, height, (count, 1)),
            "u": rng.integers(-3, 4, (count, 3)).astype(dtype),
        }
        for height, count in [(2, 7), (5, 9), (3, 0), (1, 1)]
    ]
    sweep(gx, backend, text, feeds)


def test_a_scatter_leaves_its_input_as_it_was(gx, backend):
    text = "twice = Add(x, x) changed = ScatterND(twice, i, u) y = Sub(changed, twice)"
    sweep(gx, backend, text, counting_feeds((3, 2), (6, 2)), i=[[-1], [0]], u=-counting(2, 2))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13])])
def test_tensor_scatter(gx, backend, mode, starts):
    feeds = [
        {"cache": counting(2, room, 3), "steps": -counting(2, count, 3), "at": np.array(starts)}
        for room, count in [(5, 2), (8, 3), (4, 1)]
    ]
    sweep(gx, backend, f'y = TensorScatter<mode = "{mode}">(cache, steps, at)', feeds, 24)


BAD_INDICES = [
    ("y = Gather(x, i)", [0, 3], "index 3 is out of range for an axis of size 3"),
    ("y = Gather(x, i)", [-4], "index -4 is out of range for an axis of size 3"),
    ("y = Gather(x, i)", [2**32], "index 4294967296 is out of range"),
    ("y = GatherElements<axis = 1>(x, i)", [[2]], "index 2 is out of range for an axis of size 2"),
    ("y = GatherND(x, i)", [[1, 7]], "index 7 is out of range for an axis of size 2"),
    ("y = ScatterND(x, i, x)", [[0], [1], [5]], "index 5 is out of range for an axis of size 3"),
    (
        "y = ReverseSequence(x, i)",
        [1, 4],
        "sequence length 4 is out of range for an axis of size 3",
    ),
]


@pytest.mark.parametrize(("text", "indices", "complaint"), BAD_INDICES)
def test_a_bad_index_fails_the_run_alike_everywhere(gx, backend, text, indices, complaint):
    assert complaint in failure(gx, backend, text, {"x": counting(3, 2), "i": np.array(indices)}, 1)


def test_selections_feed_nodes_whose_sizes_they_set(gx, backend, rng):
    text = """
        places = NonZero(x)
        tuples = Transpose(places)
        found = GatherND(x, tuples)
        distinct, firsts, inverse, counts = Unique<sorted = 0>(x)
        rows, row_firsts, row_inverse = Unique<axis = 0>(x)
        flags = Cast<to = 9>(inverse)
        kept = Compress(x, flags)
    """
    feeds = [
        {"x": rng.integers(0, bound, shape).astype(np.float32)}
        for shape, bound in [((6, 2), 2), ((6, 2), 4), ((3, 5), 1), ((1, 7), 9)]
    ]
    sweep(gx, backend, text, feeds)
