"""Biases, masks, log-probabilities and stop sequences."""

import numpy as np
import pytest
from test_generate import (
    PROMPTS,
    VOCABULARY,
    generate,
    joined,
    reference_logits,
    spelt_out_decoder,
)


@pytest.fixture
def folder(tmp_path):
    return spelt_out_decoder(tmp_path)


def logits_of(folder, prompt, tokens):
    return reference_logits(folder, prompt + tokens[:-1])[-len(tokens) :].astype(np.float64)


def test_a_bias_comes_before_the_penalty_and_logprobs_before_both(gx, backend, folder):
    (first,) = logits_of(folder, PROMPTS[0], [0]).argmax(-1)
    bias = np.zeros(VOCABULARY)
    bias[[first, 7, 9]] = -np.inf, 3, 2.5
    words = [word for id in (first, 7, 9) for word in ("--bias", f"{id}={bias[id]}")]
    arguments = ["-n", 8, "--repetition-penalty", 1.5, "--logprobs", 3, "-b", backend]
    report = generate(gx, folder, PROMPTS[:2], *words, *arguments, "--no-fallback")
    for row, tokens in enumerate(report["sequences"]):
        for index, logits in enumerate(logits_of(folder, PROMPTS[row], tokens)):
            scores = logits + bias
            seen = np.unique(PROMPTS[row] + tokens[:index])
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * 1.5, scores[seen] / 1.5)
            assert tokens[index] == scores.argmax()
            logprobs = logits - np.log(np.exp(logits).sum())
            told = report["logprobs"][row][index]
            assert [told["id"], *(top["id"] for top in told["top"])] == [
                tokens[index],
                *np.argsort(-logits)[:3],
            ]
            for entry in (told, *told["top"]):
                assert entry["logprob"] == pytest.approx(logprobs[entry["id"]], abs=1e-4)


@pytest.mark.parametrize("cuts", [{}, {"temperature": 2}, {"top_p": 0.9}, {"top_k": 20}], ids=str)
def test_a_mask_for_each_step_holds_for_each_way_of_choosing(graphexec, backend, folder, rng, cuts):
    decoder = graphexec.Decoder(folder, providers=[backend], batch=2)
    masks = [[], []]

    def mask(sequence):
        masks[sequence].append(rng.random(VOCABULARY - 100) < 0.01)
        return masks[sequence][-1]

    for row in range(2):
        decoder.append(PROMPTS[row], row)
    for row, tokens in enumerate(decoder.generate(12, bias=mask, seed=1, **cuts)):
        allowed = np.pad(masks[row], ((0, 0), (0, 100)))
        assert len(allowed) == 12 and allowed[np.arange(12), tokens].all()
        best = np.where(allowed, logits_of(folder, PROMPTS[row], tokens), -np.inf).argmax(-1)
        assert (tokens == best.tolist()) == (not cuts)


def test_each_sequence_stops_after_its_own_stop_sequence(gx, backend, folder):
    arguments = ["-n", 20, "--temperature", 1, "--seed", 1, "-b", backend]
    free = generate(gx, folder, PROMPTS, *arguments)["sequences"]
    straddling = [PROMPTS[2][-1], free[2][0]]
    stops = [free[0][9:12], free[1][4:5], straddling]
    words = [word for stop in stops for word in ("--stop", joined(stop))]
    stopped = generate(gx, folder, PROMPTS, *arguments, *words)["sequences"]
    assert stopped == [free[0][:12], free[1][:5], free[2]]


def test_python_gets_stops_and_logprobs(graphexec, folder):
    decoder = graphexec.Decoder(folder, providers=["cpu"])
    decoder.append(PROMPTS[0])
    heard = []
    made = decoder.generate(9, bias={7: 50}, stop=[[7, 7]], top_logprobs=2, on_token=heard.append)
    assert made == [[7, 7]] and [token.is_stop for token in heard] == [False, True]
    logits = logits_of(folder, PROMPTS[0], [7])[0]
    logprobs = logits - np.log(np.exp(logits).sum())
    assert heard[0].logprob == pytest.approx(logprobs[7], abs=1e-4)
    best = np.argsort(-logits)[:2]
    assert heard[0].top_logprobs == pytest.approx({id: logprobs[id] for id in best}, abs=1e-4)


def test_bad_steering_is_refused_and_adds_no_token(graphexec, gx, folder):
    decoder = graphexec.Decoder(folder, providers=["cpu"])
    decoder.append(PROMPTS[0])
    cases = {
        "no token id to bias": {"bias": {VOCABULARY: 1}},
        "must be finite": {"bias": {3: np.inf}},
        "the bias nan": {"bias": lambda _: [np.nan]},
        "no token to choose": {"bias": lambda _: np.arange(VOCABULARY + 1) == VOCABULARY},
        "leave sequence 0": {"bias": lambda _: [False, True], "suppress_tokens": [1], "top_p": 0.5},
        "floats or booleans": {"bias": lambda _: [1, 2]},
        "dict by token id": {"bias": [1.0]},
        "stop sequence 1 is empty": {"stop": [[1], []]},
        "flat list": {"stop": [1, 2]},
    }
    for cause, settings in cases.items():
        with pytest.raises(graphexec.InvalidArgument, match=cause):
            decoder.generate(2, **settings)
    with pytest.raises(ZeroDivisionError):
        decoder.generate(2, bias=lambda sequence: 1 / sequence)
    assert decoder.tokens() == PROMPTS[0]
    (tokens,) = decoder.generate(2, bias=lambda _: None)
    assert tokens == logits_of(folder, PROMPTS[0], tokens).argmax(-1).tolist()
    refusal = gx.run("generate", folder, "--tokens", 1, "--bias", "1=x", "-b", "cpu", status=2)
    assert "a token id and a number" in refusal.stderr
