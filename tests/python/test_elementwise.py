"""Arithmetic, activations and casts: the edges that ONNX's own tests leave out."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from sweep import counting, counting_feeds, failure, sweep

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7, np.inf, -np.inf, np.nan]
EXTREME = [-3e38, -1e10, -200, -80, -45, -20, -9, -1e-4, 0, 1e-20, 1e-4, 9, 45, 89, 200, 1e10, 3e38]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def all_pairs(values, dtype):
    column = np.array(values, dtype)[:, None]
    return {"a": column, "b": column.T.copy()}


def each(operators, operands):
    return "\n".join(f"{name}_out = {name}({operands})" for name in operators.split())


def edges_of(dtype):
    limits = np.iinfo(dtype)
    wanted = [limits.min, limits.min + 1, -7, -3, -1, 0, 1, 2, 3, 7, limits.max - 1, limits.max]
    return sorted({value for value in wanted if value >= limits.min})


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def test_broadcasting_follows_sizes_that_become_one_or_zero(gx, backend):
    shapes = [
        ((3, 4), (3, 4)),
        ((3, 1), (1, 4)),
        ((1, 4), (3, 4)),
        ((0, 4), (1, 4)),
        ((5, 2), (5, 2)),
    ]
    feeds = [{"a": counting(*left), "b": counting(*right) * 3} for left, right in shapes]
    sweep(gx, backend, "d = Sub(a, b) less = Less(b, d) y = Where(less, a, b)", feeds)


def test_comparisons_and_extremes_of_special_floats(gx, backend):
    text = each("Min Max Equal Less LessOrEqual Greater GreaterOrEqual Add Mul Div", "a, b")
    sweep(gx, backend, text, [all_pairs(SPECIAL, np.float32)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(gx, backend, dtype):
    def expected(a, b):
        return [a + b, a - b, a * b, np.minimum(a, b), np.maximum(a, b), a < b, a ^ b]

    text = each("Add Sub Mul Min Max Less BitwiseXor", "a, b")
    sweep(gx, backend, text, [all_pairs(edges_of(dtype), dtype)], expected=expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_and_both_remainders(gx, backend, dtype):
    """NumPy is the reference: the lowest value divided by -1 traps in ONNX Runtime."""

    def expected(a, b):
        return [(a - np.fmod(a, b)) // b, np.mod(a, b), np.fmod(a, b)]

    text = "quotient = Div(a, b) floored = Mod(a, b) cut = Mod<fmod = 1>(a, b)"
    feed = all_pairs(edges_of(dtype), dtype)
    sweep(gx, backend, text, [feed | {"b": feed["b"][feed["b"] != 0]}], expected=expected)


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize(
    ("before", "operands"),
    [
        ("", "x, x"),
        ("", "x, zero"),
        ("", "seven, zero"),
        ("length = Shape(x) none = Sub(length, length)", "length, none"),
    ],
    ids=["data", "constant", "folded", "sizes"],
)
def test_an_integer_divided_by_zero_is_a_fault(gx, backend, operator, before, operands):
    text = f"{before} [share] z = {operator}({operands}) y = Add(x, z)"
    feed = {"x": np.arange(100, dtype=np.int64)}
    said = failure(gx, backend, text, feed, 1, zero=np.int64([0]), seven=np.int64([7]))
    assert f"node 'share' ({operator}): the divisor is 0 in an integer division" in said


def test_mod_of_negatives_matches_onnx_runtime(gx, backend):
    feed = all_pairs([-(2**40) - 1, -9, -4, -1, 1, 3, 4, 2**40 + 3], np.int64)
    sweep(gx, backend, "floored = Mod(a, b) cut = Mod<fmod = 1>(a, b)", [feed])


def test_shifts_by_the_whole_width_give_zero(gx, backend):
    text = 'left = BitShift<direction = "LEFT">(a, b) right = BitShift<direction = "RIGHT">(a, b)'
    feed = all_pairs([0, 1, 5, 31, 32, 33, 64, 2**32 - 1], np.uint32)
    sweep(gx, backend, text, [feed], expected=lambda a, b: [a << b, a >> b])


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 2.5])
def test_pow_with_a_constant_exponent(gx, backend, exponent):
    def expected(x):
        return [np.power(x, np.full_like(x, exponent))]

    feeds = [{"x": np.array(SPECIAL, np.float32)}]
    sweep(gx, backend, "y = Pow(x, e)", feeds, expected=expected, e=np.float32(exponent))


def test_integer_pow_is_exact(gx, backend):
    feed = {"a": np.array([[3], [-3], [1], [-1]]), "b": np.array([[0, 1, 20, 39]])}
    sweep(gx, backend, "y = Pow(a, b)", [feed], expected=lambda a, b: [a**b])


def test_activations_stay_accurate_at_extremes(gx, backend):
    def expected(x):
        wide = x.astype(np.float64)
        softplus = np.logaddexp(0, wide)
        sigmoid = np.exp(-np.logaddexp(0, -wide))
        elu = np.where(wide < 0, np.expm1(wide), wide)
        results = [np.tanh(wide), sigmoid, softplus, wide * np.tanh(softplus), elu, wide * sigmoid]
        return [result.astype(np.float32) for result in results]

    text = each("Tanh Sigmoid Softplus Mish Elu Swish", "x")
    sweep(gx, backend, text, [{"x": np.array(EXTREME, np.float32)}], 24, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_saturating_functions_of_large_values(gx, backend, dtype):
    text = each("Tanh Erf Gelu HardSigmoid HardSwish Softsign Atan", "x")
    text += ' smooth = Gelu<approximate = "tanh">(x)'
    sweep(gx, backend, text, [{"x": np.array([-6e4, -500, -45, 0, 12, 45, 500, 6e4], dtype)}])


def test_rounding_signs_and_tests_of_special_floats(gx, backend):
    text = each("Round Floor Ceil Sign Abs Neg Relu IsNaN IsInf Reciprocal", "x")
    sweep(gx, backend, text, [{"x": np.array(SPECIAL, np.float32)}])


def test_clip_with_bounds_missing_or_crossed(gx, backend):
    text = 'low = Clip(x, three) high = Clip(x, "", five) crossed = Clip(x, five, three)'
    feeds = counting_feeds((8,), dtype=np.int64)
    sweep(gx, backend, text, feeds, three=np.int64(3), five=np.int64(5))


def test_variadics_of_many_inputs(gx, backend):
    shapes = itertools.cycle([(3, 1), (4,), (2, 1, 1)])
    feed = {f"x{k}": counting(*next(shapes)) * (k - 5) for k in range(11)}
    sweep(gx, backend, each("Sum Mean Min Max", ", ".join(feed)), [feed])


def test_opset_6_lines_operands_up_at_an_axis(gx, backend):
    def expected(x):
        return [x - counting(3, 1), x * counting(4), np.where(x < 0, x * counting(3, 1), x)]

    text = """
        middle = Sub<broadcast = 1, axis = 1>(x, three)
        last = Mul<broadcast = 1>(x, four)
        leaky = PRelu(x, three)
    """
    feeds = [{"x": counting(2, 3, 4) - 12}]
    sweep(gx, backend, text, feeds, 6, expected, three=counting(3), four=counting(4))


@pytest.mark.parametrize(
    "narrow",
    [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8, np.uint8, np.int32, bool],
)
def test_a_cast_there_and_back_loses_what_it_should(gx, backend, narrow):
    number = helper.np_dtype_to_tensor_dtype(np.dtype(narrow))
    text = f"there = Cast<to = {number}>(x) back = Cast<to = 1>(there) y = Sub(x, back)"
    feeds = [{"x": np.array([0, 0.1, 0.9, 1.0004883, 2.7, 3.14159, 100.3, 126.99], np.float32)}]
    sweep(gx, backend, text, feeds, expected=lambda x: [x - x.astype(narrow).astype(np.float32)])


def test_integer_casts_keep_the_low_bits(gx, backend):
    text = "\n".join(
        f"to_{number} = Cast<to = {number}>(x) back_{number} = Cast<to = 7>(to_{number})"
        for number in (2, 3, 4, 5, 6, 9, 12, 13)
    )
    values = [0, -1, 127, 128, 256, -129, 65536 + 5, 2**31, 2**32, 2**40 + 7, -(2**63)]
    sweep(gx, backend, text, [{"x": np.array(values)}])


def test_floats_reach_the_upper_half_of_uint64(gx, backend):
    feeds = [{"x": np.array([0, 3.7, 2**40, 2**63, 1.5 * 2**63], np.float32)}]
    sweep(gx, backend, "y = Cast<to = 13>(x)", feeds)


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_rounding_to_a_power_of_two(gx, backend, mode):
    text = f'power = Cast<to = 24, round_mode = "{mode}">(x) y = Cast<to = 1>(power)'
    powers = {"up": [1, 2, 2, 8, 0.5], "down": [1, 1, 1, 4, 0.25], "nearest": [1, 1, 2, 8, 0.25]}
    feeds = [{"x": np.array([1, 1.49, 1.5, 7, 0.26, 3e38], np.float32)}]
    sweep(gx, backend, text, feeds, 24, lambda x: [np.float32([*powers[mode], 2.0**127])])


def test_numbers_to_strings_and_back(gx):
    text = """
        text = Cast<to = 8>(x)
        digits = Cast<to = 8>(n)
        real = Cast<to = 1>(s)
        whole = Cast<to = 7>(t)
    """
    feed = {
        "x": np.array([0.1, -2, 1e-7, 3e20, np.inf, -np.inf, np.nan], np.float32),
        "n": np.array([0, -(2**63), 2**53 + 1]),
        "s": np.array(["1e-3", "-INF", "+inf", "NaN", "42"], object),
        "t": np.array(["9007199254740993", "-7", "100.5"], object),
    }
    sweep(gx, "cpu_ref", text, [feed])


def test_a_string_that_is_no_number_fails_the_run(gx):
    feed = {"x": np.array(["12 monkeys"], object)}
    assert "'12 monkeys' is not a number" in failure(gx, "cpu_ref", "y = Cast<to = 1>(x)", feed, 1)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_functions_of_signed_integers(gx, backend, dtype):
    def expected(x, slope):
        return [np.abs(x), np.sign(x), -x, np.maximum(x, 0), np.where(x < 0, x * slope, x)]

    feed = {"x": np.array(edges_of(dtype), dtype), "slope": np.array([3], dtype)}
    text = each("Abs Sign Neg Relu", "x") + " leaky = PRelu(x, slope)"
    sweep(gx, backend, text, [feed], expected=expected)


def test_operators_on_large_uniform_constants(gx, backend):
    """These are too large for the planner to fold, so fusion works out their one value."""
    text = """
        reals = ConstantOfShape<value = float[1] {-2.5}>(shape)
        whole = Cast<to = 6>(reals)  truth = Cast<to = 9>(reals)  wide = Cast<to = 11>(reals)
        negated = Neg(whole)  inverted = BitwiseNot(whole)  less = Sub(inverted, negated)
        either = BitwiseOr(negated, inverted)  differing = BitwiseXor(either, less)
        real = Cast<to = 1>(differing)  narrow = Cast<to = 1>(wide)
        missing = IsNaN(reals)  same = Equal(reals, narrow)  untrue = Not(truth)
        first = Where(missing, reals, x)  second = Where(same, real, first)
        third = Where(untrue, reals, first)  y = Add(second, third)
    """
    sweep(gx, backend, text, counting_feeds((5000,)), shape=[5000])


@pytest.mark.parametrize("function", ["Log", "Acosh", "Sin", "Cos"])
def test_a_result_does_not_depend_on_its_neighbours(gx, rng, function):
    """ArgMax computes each of its values twice, and compares them."""
    x = rng.uniform(1, 9, 2000).astype(np.float32)
    feeds = [{"x": x, "mixed": np.where(np.arange(x.size) % 2, np.float32(np.inf), x)}]
    text = f"clean = {function}(x) beside = {function}(mixed) same = Equal(clean, beside)"
    sweep(gx, "cpu", text, feeds, expected=lambda x, mixed: [x == mixed])
