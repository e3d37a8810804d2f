"""Sampling, penalties, and the settings in a model's folder, by the rules of transformers."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from test_generate import generate, joined

END = 3
PROMPTS = [[1, 5, 7, 1, 5, 9, 1], [4], [7, 7, 2]]
SMALL = np.random.default_rng(0).standard_normal((12, 12), np.float32) * 2
SMALL[:, END] += 1


def bigram_decoder(folder, table, **settings):
    """The logits after a token are a row of the table."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17]> g (int64[B,S] input_ids, float[B,P,1] past_k,
        int64[B,T] attention_mask, int64[B,S] position_ids) =>
        (float[B,S,{table.shape[1]}] logits, float[B,T,1] present_k) {{
        row = Mod(input_ids, rows)  logits = Gather(table, row)
        ids = Cast<to = 1>(input_ids)  k = Unsqueeze(ids, two)
        present_k = Concat<axis = 1>(past_k, k) }}"""
    )
    for name, array in {"table": table, "rows": len(table), "two": [2]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text('{"n_positions": 600}')
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def greedy(prompt, count, settings):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        scores, new = SMALL[tokens[-1]].copy(), len(tokens) - len(prompt)
        penalty, seen = np.float32(settings.get("repetition_penalty", 1)), list(set(tokens))
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        banned = settings.get("suppress_tokens", []) + (
            [] if new else settings.get("begin_suppress_tokens", [])
        )
        if n := settings.get("no_repeat_ngram_size"):
            ngrams = [tokens[start : start + n] for start in range(len(tokens) - n + 1)]
            banned += [ngram[-1] for ngram in ngrams if ngram[:-1] == tokens[len(tokens) - n + 1 :]]
        if len(tokens) < settings.get("min_length", 0) or new < settings.get("min_new_tokens", 0):
            banned.append(END)
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        tokens.append(int(scores.argmax()))
        if tokens[-1] == settings.get("eos_token_id"):
            break
    return tokens[len(prompt) :]


ALL_AT_ONCE = {
    "repetition_penalty": 1.7,
    "no_repeat_ngram_size": 3,
    "suppress_tokens": [9, 5000],
    "eos_token_id": END,
    "min_length": 14,
}
PENALTIES = [
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 0.4},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 4},
    {"suppress_tokens": [END, 9]},
    {"begin_suppress_tokens": [int(SMALL[1].argmax()), int(SMALL[4].argmax())]},
    {"eos_token_id": END, "min_length": 9, "repetition_penalty": 5.0},
    {"eos_token_id": END, "min_new_tokens": 5, "repetition_penalty": 5.0},
]


@pytest.mark.parametrize("settings", PENALTIES, ids=json.dumps)
def test_each_penalty_of_a_folder_is_applied(gx, tmp_path, settings):
    bigram_decoder(tmp_path, SMALL, **settings)
    count = 6 if settings.get("no_repeat_ngram_size") == 1 else 20
    expected = [greedy(prompt, count, settings) for prompt in PROMPTS]
    assert expected != [greedy(prompt, count, {}) for prompt in PROMPTS]
    assert generate(gx, tmp_path, PROMPTS, "-n", count, "-b", "cpu_ref")["sequences"] == expected


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_penalties_stay_on_the_device(gx, backend, tmp_path, layout):
    bigram_decoder(tmp_path, SMALL, **ALL_AT_ONCE)
    arguments = ["-n", 20, "--kv-cache", layout, "--chunk", 2, "-b", backend, "--no-fallback"]
    expected = [greedy(prompt, 20, ALL_AT_ONCE) for prompt in PROMPTS]
    assert generate(gx, tmp_path, PROMPTS, *arguments)["sequences"] == expected


def test_penalties_follow_a_rewound_sequence(graphexec, tmp_path):
    settings = {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "suppress_tokens": [9]}
    decoder = graphexec.Decoder(bigram_decoder(tmp_path, SMALL), providers=["cpu"])
    for prompt in PROMPTS:
        decoder.rewind(0)
        decoder.append(prompt)
        assert decoder.generate(3) == [greedy(prompt, 3, {})]
        decoder.rewind(len(prompt))
        made = decoder.generate(4, **settings)[0] + decoder.generate(9, **settings)[0]
        assert made == greedy(prompt, 13, settings)


def odds_of(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, suppress_tokens=()):
    scores = logits.astype(np.float64) / temperature
    scores[list(suppress_tokens)] = -np.inf
    order = np.argsort(-scores)[: top_k or None]
    kept = np.exp(scores[order] - scores.max())
    kept[(np.cumsum(kept) - kept >= top_p * kept.sum()) | (kept < min_p)] = 0
    odds = np.zeros(len(logits))
    odds[order] = kept / kept.sum()
    return odds


WIDE = np.random.default_rng(1).standard_normal((1, 1300), np.float32) * 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.9, "temperature": 0.7},
        {"top_p": 0.5, "temperature": 2.0},
        {"top_p": 0.02, "temperature": 5.0},
        {"top_p": 1e-9},
        {"min_p": 0.05},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.1},
        {"top_p": 0.5, "suppress_tokens": [int(WIDE.argmax())]},
    ],
    ids=json.dumps,
)
def test_a_folders_sampling_follows_the_odds(gx, backend, tmp_path, settings):
    bigram_decoder(tmp_path, WIDE, do_sample=True, **{"top_k": 0} | settings)
    arguments = ["--batch", 3, "-n", 200, "--seed", 1, "-b", backend, "--no-fallback"]
    tokens = np.ravel(generate(gx, tmp_path, [[0]], *arguments)["sequences"])
    odds, counts = odds_of(WIDE[0], **settings), np.bincount(tokens, minlength=WIDE.size)
    assert not counts[odds == 0].any()
    assert counts[odds * len(tokens) > 14].all()
    # A true sample's distribution function strays this far once in 10,000 times.
    for order in (np.argsort(odds), np.arange(len(odds))):
        assert np.abs(np.cumsum((counts / len(tokens) - odds)[order])).max() < 0.091


@pytest.mark.parametrize("vocabulary", [700, 33001])
def test_top_p_cuts_between_close_neighbours(gx, device, tmp_path, vocabulary):
    logits = np.full((1, vocabulary), -50, np.float32)
    logits[0, [-1, 3, 511, 512]] = 5 - 1e-4 * np.arange(4)
    arguments = ["--top-p", 0.6, "-n", 40, "--seed", 1, "-b", device]
    tokens = generate(gx, bigram_decoder(tmp_path, logits), [[0]], *arguments)["tokens"]
    assert set(tokens) == {vocabulary - 1, 3, 511}


def test_top_p_sorts_nothing_and_keeps_only_a_few_rows(gx, nvrtc, tmp_path):
    logits = np.zeros((1, 50257), np.float32)
    bigram_decoder(tmp_path, logits, do_sample=True, top_p=0.9, top_k=0, repetition_penalty=1.1)
    step = generate(gx, tmp_path, [[1, 5, 9]], "-b", "cuda", "--target", "sm_90")["step"]
    assert step["working_bytes"] < 8 * logits.nbytes
    assert "sort" not in {launch["kind"] for launch in step["steps"]}
    assert len({launch["stage"] for launch in step["steps"]}) == 1


@pytest.mark.parametrize(
    ("folder", "given", "meant"),
    [
        ({}, {"top_k": 5}, {"temperature": 1, "top_k": 5}),
        ({"temperature": 3, "top_k": 9}, {}, {}),
        ({"temperature": 3, "top_k": 9}, {"top_p": 0.9}, {"temperature": 3, "top_k": 9}),
        ({"do_sample": True, "temperature": 3}, {}, {"temperature": 3, "top_k": 50}),
        (
            {"do_sample": "True", "temperature": "2.5", "top_k": "7"},
            {},
            {"temperature": 2.5, "top_k": 7},
        ),
        ({"do_sample": True, "top_k": 9}, {"temperature": 0}, {}),
        ({"do_sample": True, "top_k": 2}, {"top_k": 0}, {"temperature": 1}),
        ({"repetition_penalty": "9"}, {}, {"repetition_penalty": 9}),
        ({"repetition_penalty": 9}, {"repetition_penalty": 1}, {}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 0}, {}),
        ({"suppress_tokens": [int(WIDE.argmax())]}, {"suppress_tokens": []}, {}),
    ],
)
def test_the_folder_fills_in_what_the_caller_leaves_out(
    gx, graphexec, tmp_path, folder, given, meant
):
    def from_python(settings, **options):
        decoder = graphexec.Decoder(tmp_path, providers=["cpu_ref"], **options)
        decoder.append([0])
        return decoder.generate(30, seed=0, **settings)[0]

    bigram_decoder(tmp_path, WIDE, **folder)
    expected = from_python(meant | given, ignore_settings=True)
    assert (set(expected) == {WIDE.argmax()}) == (not meant)
    assert from_python(given) == expected
    words = [
        f"--{name.replace('_', '-')}={joined(value) if isinstance(value, list) else value}"
        for name, value in given.items()
    ]
    report = generate(gx, tmp_path, [[0]], "-n", 30, "--seed", 0, *words, "-b", "cpu_ref")
    assert report["tokens"] == expected


def test_only_a_seed_repeats_a_draw(gx, graphexec, tmp_path):
    def twice(*words):
        return [generate(gx, tmp_path, [[0]], *words, "-b", "cpu_ref")["tokens"] for _ in "ab"]

    bigram_decoder(tmp_path, WIDE, do_sample=True, temperature=3)
    assert np.not_equal(*twice()).any()
    assert np.equal(*twice("--seed", 0)).all()
    decoder = graphexec.Decoder(tmp_path, providers=["cpu_ref"])
    decoder.append([0])
    first = decoder.generate(32)
    decoder.rewind(1)
    assert decoder.generate(32) != first
    (tmp_path / "genai_config.json").write_text('{"search": {"random_seed": 0}}')
    assert twice() == twice("--seed", 0)


@pytest.mark.parametrize(
    ("settings", "count"),
    [({"max_new_tokens": 40}, 40), ({"max_length": 7}, 6), ({"max_length": 20}, 32)],
)
def test_a_folder_limits_the_length_unless_the_caller_does(gx, tmp_path, settings, count):
    bigram_decoder(tmp_path, SMALL, **settings)
    assert len(generate(gx, tmp_path, [[0]], "-b", "cpu_ref")["tokens"]) == count
    assert len(generate(gx, tmp_path, [[0]], "-n", 9, "-b", "cpu_ref")["tokens"]) == 9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", "4"),
        ("typical_p", 0.9),
        ("bad_words_ids", [[1, 2]]),
        ("forced_eos_token_id", 0),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("temperature", "warm"),
        ("repetition_penalty", float("nan")),
        ("suppress_tokens", [-1]),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(gx, graphexec, tmp_path, name, value):
    bigram_decoder(tmp_path, SMALL, **{name: value})
    words = ["generate", tmp_path, "--tokens", 1, "-b", "cpu_ref"]
    assert f"generation_config.json sets '{name}'" in gx.run(*words, status=2).stderr
    assert gx.json(*words, "--ignore-settings")["tokens"] == greedy([1], 32, {})
    decoder = graphexec.Decoder(tmp_path, providers=["cpu_ref"])
    decoder.append([1])
    with pytest.raises(graphexec.Error, match=name):
        decoder.generate(1)


def test_files_are_read_as_users_save_them(gx, tmp_path):
    settings = {"limits": [0, float("inf")], "huge": 10**30, "note": 'NaN "\\', "num_beams": 1}
    settings |= {"bad_words_ids": None, "eos_token_id": [str(END)], "min_length": "6"}
    text = json.dumps(settings, indent=1).replace("\n", "\r\n")
    file = bigram_decoder(tmp_path, SMALL) / "generation_config.json"
    file.write_bytes(text.encode("utf-8-sig"))
    expected = greedy([1], 32, {"eos_token_id": END, "min_length": 6})
    assert generate(gx, tmp_path, [[1]], "-b", "cpu_ref")["tokens"] == expected
    faults = {"UTF-8": text.encode("utf-16"), "line 2": b"{\n]", "object": b"[]", "empty": b""}
    for cause, contents in faults.items():
        file.write_bytes(contents)
        message = gx.run("generate", tmp_path, "--tokens", 1, status=2).stderr
        assert cause in message
        assert file.name in message
