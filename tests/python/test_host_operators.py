"""Strings and random numbers, which stay on the host."""

import unicodedata

import numpy as np
import pytest
from harness import make_model
from onnx import helper
from sweep import assert_sweep, text_model

HOSTS = ("cpu_ref", "cpu")


def strings(*words):
    return np.array(words, object)


def check_node(gx, operator, x, outputs=("y",), **attributes):
    model = make_model(
        [helper.make_node(operator, ["x"], outputs, **attributes)], {"x": x}, outputs
    )
    for backend in HOSTS:
        assert_sweep(gx, backend, model, [{"x": x}])


TEXTS = strings(
    *[
        "",
        "a",
        "ab",
        "abab",
        "ABab",
        "aaa",
        "a\nb",
        "a b",
        "a-]",
        "{,2}",
        "é",
        "日本",
        "x_9",
        "7.25",
    ]
)
PATTERNS = [
    "",
    "(ab)+",
    "(?i)(?:ab){2}",
    "(?i:A)b|a{3,}",
    "a{1,2}?b?",
    "(a*)*|(|b)+",
    "a.b",
    "(?s)a.b",
    r"(?m)^a$\n^b$",
    r"\Aa\b.\bb\z",
    r"a\Bb",
    "[]a-]+",
    r"[^\W\d]+",
    r"[[:alpha:]_]+\d",
    r"\d+(?P<cents>\.\d\d)?",
    r"\x61\x{62}|\S\s\S",
    "{,2}",
    ".",
    "[一-龥]{2}",
]


def test_regular_expressions_match_as_in_re2(gx):
    names = [f"y{k}" for k in range(len(PATTERNS))]
    nodes = [
        helper.make_node("RegexFullMatch", ["x"], [name], pattern=pattern)
        for name, pattern in zip(names, PATTERNS, strict=True)
    ]
    for backend in HOSTS:
        assert_sweep(gx, backend, make_model(nodes, {"x": TEXTS}, names), [{"x": TEXTS}])


def test_unicode_classes_match_as_in_re2(gx):
    # Newer characters would tell the two sides' versions of Unicode apart.
    old = [chr(code) for code in range(1, 0x30000, 11) if not 0xD800 <= code < 0xE000]
    old = [each for each in old if unicodedata.ucd_3_2_0.category(each) != "Cn"]
    texts = strings(*old, "\U000e0fff", "Ελλάδα", "abc 123", "")
    patterns = [rf"\p{name}" for name in "CLMNPSZ"] + [
        *(r"\p{Lu}", r"\P{Ll}", r"\p{Greek}+", r"\p{^Han}", r"\P{^Old_Italic}", r"\p{Any}*"),
        *(r"[\p{L}\p{Nd} ]+", r"[^\s\pL\pN]", r"[\PLa-c]", r"(?i:ABC) \pN+"),
    ]
    names = [f"y{k}" for k in range(len(patterns))]
    nodes = [
        helper.make_node("RegexFullMatch", ["x"], [name], pattern=pattern)
        for name, pattern in zip(names, patterns, strict=True)
    ]
    for backend in HOSTS:
        gx.matches(make_model(nodes, {"x": texts}, names), {"x": texts}, backend)


def test_a_pattern_too_large_for_a_table_still_matches(gx, rng):
    texts = strings(*("".join(rng.choice(list("ab "), rng.integers(20, 40))) for _ in range(200)))
    check_node(gx, "RegexFullMatch", texts, pattern=r".*\ba.{19}")


def test_strings_are_moved_and_joined(gx):
    text = """
        flat = Flatten<axis = 0>(x)
        twice = Concat<axis = -1>(x, x)
        picked = Gather<axis = 1>(twice, places)
        column = Unsqueeze(x, last)
        joined = StringConcat(column, x)
    """
    feed = {"x": TEXTS[:9].reshape(3, 3)}
    model = text_model(text, feed, places=[[4, -1], [0, 0]], last=[2])
    assert_sweep(gx, "cpu", model, [feed])


def test_nested_repeats_do_not_backtrack(gx):
    check_node(gx, "RegexFullMatch", strings("a" * 5000, "a" * 5000 + "b"), pattern="(a+)+b")


@pytest.mark.parametrize(
    "pattern",
    [
        *("(a", "a)", "[a", "*a", "a{3,2}", r"\1", "(?=a)", "(a{1000}){1000}", "(" * 999),
        *(r"\p", r"\p{L", r"\p{Elvish}", r"\p{Cn}", r"(?i)\p{Lu}", r"\pZ" * 1001),
    ],
)
def test_a_bad_or_unsupported_pattern_is_refused(gx, pattern):
    model = make_model(
        [helper.make_node("RegexFullMatch", ["x"], ["y"], pattern=pattern)], {"x": TEXTS}
    )
    for backend in HOSTS:
        staged = gx.stage(model, {"x": TEXTS})
        assert "pattern" in gx.run("exec", *staged, "-b", backend, status=2).stderr


@pytest.mark.parametrize(
    "attributes", [{}, {"maxsplit": 1}, {"delimiter": "--"}, {"delimiter": " ", "maxsplit": 2}]
)
def test_string_split(gx, attributes):
    texts = strings("  one two  three ", "", "a--b----c--", "---", "é ü")
    check_node(gx, "StringSplit", texts, ("pieces", "counts"), **attributes)


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_string_normalizer_changes_the_letters_that_its_locale_knows(gx, action, locale):
    words = strings("École", "the", "ДОМ", "Über", "The", "naïve")[None]
    attributes = {"stopwords": ["THE", "über"], "case_change_action": action, "locale": locale}
    check_node(gx, "StringNormalizer", words, **attributes)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf_of_skipping_word_grams(gx, rng, mode):
    check_node(
        gx,
        "TfIdfVectorizer",
        rng.choice(strings("a", "b", "c", "d"), (3, 20)),
        mode=mode,
        pool_strings=list("ac" + "abcabb" + "abc"),
        ngram_counts=[0, 2, 8],
        ngram_indexes=[1, 0, 5, 3, 2, 4],
        weights=[0.5, 1.5, 2.0, 3.0, 4.0, 0.25],
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
    )


def draw(gx, text, x, backend="cpu", **constants):
    model = text_model(text, {"x": x}, **constants)
    return gx.exec(model, {"x": x}, "-b", backend, "--no-fallback", "--threads", 2)


def test_draws_have_the_stated_distributions(gx):
    text = """
        normal = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        uniform = RandomUniform<low = -1.0, high = 5.0, shape = [40001]>()
        coins = Bernoulli(x)
        classes = Multinomial<sample_size = 40001>(logits)
    """
    logits = np.array([[1000 + np.log(3), -np.inf, 1000]], np.float32)
    normal, uniform, coins, classes = draw(gx, text, np.full(40001, 0.2, np.float32), logits=logits)
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.05)
    np.testing.assert_allclose(
        [uniform.min(), uniform.mean(), uniform.max()], [-1, 2, 5], atol=0.05
    )
    np.testing.assert_allclose(coins.mean(), 0.2, atol=0.01)
    np.testing.assert_allclose(np.bincount(classes[0]) / classes.size, [0.75, 0, 0.25], atol=0.01)


def test_a_seed_gives_the_same_draws_on_both_backends(gx, rng):
    text = """
        normal = RandomNormalLike<seed = 1.0, mean = 3.0, scale = 2.0>(x)
        uniform = RandomUniform<seed = 2.0, low = -1.0, dtype = 11, shape = [70001]>()
        coins = Bernoulli<seed = 3.0, dtype = 9>(x)
        classes = Multinomial<seed = 4.0, sample_size = 900>(x)
        kept, mask = Dropout<seed = 5>(x, ratio, training)
    """
    x = rng.random((37, 1001), np.float32)
    settings = {"ratio": np.float32(0.3), "training": True}
    for ours, plain in zip(*(draw(gx, text, x, on, **settings) for on in HOSTS), strict=True):
        np.testing.assert_array_equal(ours, plain)


def test_only_nodes_with_one_seed_draw_alike(gx):
    text = """
        a = RandomUniformLike(x)
        b = RandomUniformLike(x)
        c = RandomUniformLike<seed = 7.0>(x)
        d = RandomUniformLike<seed = 7.0>(x)
    """
    a, b, c, d = draw(gx, text, np.zeros(2000))
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.1
    np.testing.assert_array_equal(c, d)


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"\b\w|ab|aba|本$", "mincharnum": 1},
        {"separators": ["b", "[ .-]+"], "mincharnum": 1},
        {"separators": ["B"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(gx, attributes, mark):
    for texts in (TEXTS, TEXTS.reshape(2, -1), strings("", "")):
        common = {"domain": "com.microsoft", "mark": mark, "pad_value": "#"}
        check_node(gx, "Tokenizer", texts, **common, **attributes)
