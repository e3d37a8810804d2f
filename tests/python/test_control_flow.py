"""If, Loop, Scan, sequences and optionals."""

import numpy as np
import pytest
from sweep import counting, counting_feeds, failure, sweep


def test_branches_read_and_return_outer_values(gx, backend):
    text = """
        doubled = Add(x, x)
        a, b = If(flag) <
            then_branch = yes () => (float[] sum, float[] same) {
                sum = Add(doubled, bias)
                same = Identity(bias)
            },
            else_branch = no () => (float[] inner, float[] stacked) {
                stacked = Concat<axis = 0>(x, doubled)
                inner = Mul(x, bias)
            }
        >
    """
    feeds = [
        {"x": counting(rows, 2), "flag": np.array(flag)}
        for rows, flag in [(3, True), (3, False), (1, False), (4, True)]
    ]
    sweep(gx, backend, text, feeds, bias=counting(2))


LOOP = """
    last, history = Loop(count, start, x) <
        body = step (int64 i, bool going, float[] state) => (bool more, float[] next, float peak) {
            grown = Concat<axis = 0>(state, x)
            turn = Cast<to = 1>(i)
            next = Add(grown, turn)
            peak = ReduceMax<keepdims = 0>(next)
            more = Less(peak, limit)
        }
    >
"""


def test_a_loop_whose_state_grows_stops_for_either_reason_or_never_starts(gx, backend):
    feeds = [
        {"x": counting(2), "count": np.array(count), "start": np.array(start)}
        for count, start in [(3, True), (50, True), (0, True), (5, False), (1, True)]
    ]
    sweep(gx, backend, LOOP, feeds, limit=np.float32(15))


def test_nested_loops_read_every_enclosing_scope(gx, backend):
    text = """
        y = Loop(count, "", x) <
            body = outer (int64 i, bool c, float[] a) => (bool d, float[] b) {
                d = Identity(c)
                scaled = Mul(a, x)
                b = Loop(i, "", a) <
                    body = inner (int64 j, bool e, float[] p) => (bool f, float[] q) {
                        f = Identity(e)
                        partial = Add(p, scaled)
                        q = Sub(partial, x)
                    }
                >
            }
        >
    """
    sweep(gx, backend, text, counting_feeds((3,), (2,)), count=4)


def test_scan_along_other_axes_and_backwards(gx, backend):
    text = """
        total, forward, backward = Scan(zeros, x, x) <
            num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
            body = step (float[2] sum, float[2] a, float[2] b)
                    => (float[2] next, float[2] shown, float[2] gap) {
                next = Add(sum, a)
                shown = Identity(next)
                gap = Sub(next, b)
            }
        >
    """
    sweep(gx, backend, text, counting_feeds((2, 4), (2, 1), (2, 6)), zeros=np.zeros(2, np.float32))


def test_scan_of_opset_8_has_a_length_for_each_row(gx, backend):
    text = """
        total, sums = Scan(lengths, start, x) <
            num_scan_inputs = 1,
            body = step (float[2] sum, float[2] a) => (float[2] next, float[2] shown) {
                next = Add(sum, a)
                shown = Identity(next)
            }
        >
    """
    feed = {"lengths": np.array([3, 1]), "start": counting(2, 2), "x": counting(2, 3, 2)}
    sweep(gx, backend, text, [feed], 8)


def test_sequences_are_built_edited_and_joined(gx, backend):
    text = """
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        first = SequenceAt(columns, zero)
        negated = Neg(first)
        longer = SequenceInsert(columns, negated, minus_one)
        shorter = SequenceErase(longer, zero)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(shorter)
        chunks = SplitToSequence(x, two)
        count = SequenceLength(chunks)
        squares = SequenceMap(chunks) <
            body = each (float[] chunk) => (float[] square) { square = Mul(chunk, chunk) }
        >
        joined = ConcatFromSequence<axis = 0>(squares)
    """
    feeds = counting_feeds((3, 2), (5, 4), (1, 1))
    sweep(gx, backend, text, feeds, fallback=True, zero=0, minus_one=-1, two=2)


def test_optionals_know_whether_they_hold_anything(gx, backend):
    text = """
        full = Optional(x)
        has = OptionalHasElement(full)
        y = OptionalGetElement(full)
        empty = Optional<type = float[2]>()
        lacks = OptionalHasElement(empty)
    """
    sweep(gx, backend, text, counting_feeds((2,), (3,)), fallback=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, two)", "position 2 is out of range"),
        ("s = SequenceEmpty() y = SequenceErase(s)", "a sequence of length 0"),
        ("o = Optional<type = float[2]>() y = OptionalGetElement(o)", "holds nothing"),
    ],
)
def test_a_missing_member_fails_the_run(gx, text, complaint):
    assert complaint in failure(gx, "cpu_ref", text, {"x": counting(2)}, 1, two=2)


def test_a_scan_output_cannot_change_its_shape(gx):
    text = """
        y = Loop(three, "") <body = step (int64 i, bool c) => (bool d, int64[] counted) {
            d = Identity(c)
            counted = Range(i, three, one)
        }>
    """
    message = failure(gx, "cpu_ref", text, {"three": np.array(3)}, 1, one=1)
    assert "changes its type or shape at iteration 1" in message


def test_a_body_that_never_runs_gives_the_sizes_of_its_first_turn(gx, backend):
    text = """
        doubled = Add(x, x)
        last, rows, pairs = Loop(count, "", doubled) <
            body = step (int64 i, bool c, float[] state) =>
                (bool d, float[] next, float[?] row, float[] pair) {
                d = Identity(c)
                next = Neg(state)
                row = Gather(doubled, i)
                joined = Concat<axis = 1>(state, x)
                size = Shape(joined)
                pair = Reshape(joined, size)
            }
        >
        scanned = Scan(nothing) <
            num_scan_inputs = 1,
            body = each (float[] item) => (float[] product) { product = Mul(item, x) }
        >
    """

    def expected(x, count):
        height, width = x.shape
        shapes = [(0, width), (0, height, 2 * width), (0, height, width)]
        return [2 * x, *(np.zeros(shape, np.float32) for shape in shapes)]

    feeds = [{"x": counting(*shape), "count": np.array(0)} for shape in [(4, 3), (2, 50), (0, 2)]]
    sweep(gx, backend, text, feeds, expected=expected, nothing=counting(0, 1))
