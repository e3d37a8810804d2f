"""Scheduler. tests/c/test_scheduler.c has the pool, faults and threads on every backend."""

import asyncio
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from test_caches import VOCABULARY, windowed_decoder
from test_decoder_inputs import make_decoder
from test_generate import QWEN, reference_logits, spelt_out_decoder
from test_generation_settings import (
    END,
    PENALTIES,
    PROMPTS,
    SMALL,
    WIDE,
    bigram_decoder,
    greedy,
    odds_of,
)

from models import decoders, reference


def gate():
    """A bias function that holds the scheduler up until the event is set."""
    event = threading.Event()
    return event, lambda _: event.wait() and None


def test_threads_get_onnx_runtimes_greedy_tokens(graphexec, tmp_path, rng):
    folder = spelt_out_decoder(tmp_path)
    prompts = [rng.integers(1024, size=size).tolist() for size in rng.integers(1, 40, 16)]
    options = {"batch": 5, "chunk": 16, "kv_page": 4, "kv_pool": 96, "providers": ["cpu"]}
    with graphexec.Scheduler(folder, **options) as scheduler, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: scheduler.submit(prompt, 12).result(), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == reference_logits(folder, prompt + answer[:-1])[-12:].argmax(-1).tolist()


def serve_beside_another(scheduler, prompts):
    """Each one's tokens and logits, when all its prompt is packed into the steps of others."""
    is_open, bias = gate()
    first = scheduler.submit([0], 40, bias=bias, ignore_end=True)
    requests = [scheduler.submit(prompt, 3, logits=True, ignore_end=True) for prompt in prompts]
    is_open.set()
    answers = [[(token.id, token.logits) for token in request] for request in requests]
    first.cancel()
    assert scheduler.counts()["packed_tokens"] == sum(len(prompt) - 1 for prompt in prompts)
    return [zip(*answer, strict=True) for answer in answers]


def test_steps_take_pieces_of_prompts_along(graphexec, quick_backend, tmp_path, rng):
    sizes = replace(decoders.ARCHITECTURES["qwen3-tiny"], head_size=128)
    folder = decoders.write_folder(tmp_path / "model", sizes, decoders.FORMS["fp16"])
    lengths, chunk = ([2, 30, 9], 16) if quick_backend == "cpu_ref" else ([2, 700, 129, 64], 512)
    prompts = [rng.integers(sizes.vocabulary, size=length).tolist() for length in lengths]
    with graphexec.Scheduler(folder, providers=[quick_backend], chunk=chunk) as scheduler:
        answers = serve_beside_another(scheduler, prompts)
    for prompt, (tokens, logits) in zip(prompts, answers, strict=True):
        text = [*prompt, *tokens[:-1]]
        expected = reference.whole_sequence_logits(folder / decoders.REFERENCE_FILE, sizes, text)
        assert max(map(reference.relative_error, logits, expected[-3:])) < 5e-3


def sized_windowed_decoder(folder):
    """A bias needs the size of the vocabulary."""
    windowed_decoder(folder)
    (folder / "config.json").write_text(f'{{"vocab_size": {VOCABULARY}}}')
    return folder


@pytest.mark.parametrize(
    "write",
    [sized_windowed_decoder, partial(make_decoder, attention="borrowed", keeps=True)],
    ids=["windows-and-sinks", "borrowed"],
)
def test_packed_prompts_see_what_they_would_alone(graphexec, tmp_path, rng, write):
    folder = write(tmp_path)
    prompts = [rng.integers(1, 20, size=length).tolist() for length in (45, 7, 2, 33)]
    with graphexec.Scheduler(folder, providers=["cpu"], chunk=24, kv_page=4) as scheduler:
        answers = serve_beside_another(scheduler, prompts)
    for prompt, (tokens, logits) in zip(prompts, answers, strict=True):
        decoder, alone = graphexec.Decoder(folder, providers=["cpu_ref"]), []
        decoder.append([*prompt, *tokens[:-1]])
        decoder.generate(1, logits=True, on_token=alone.append)
        assert reference.relative_error(logits[-1], alone[0].logits) < 1e-4


def test_each_request_of_a_step_has_its_own_penalties(graphexec, tmp_path):
    bigram_decoder(tmp_path, SMALL, eos_token_id=END)
    each = [own for own in PENALTIES if not {"begin_suppress_tokens", "min_new_tokens"} & set(own)]
    cases = [(prompt, own | {"eos_token_id": END}) for prompt in PROMPTS for own in each]
    with graphexec.Scheduler(tmp_path, providers=["cpu"]) as scheduler:
        is_open, bias = gate()
        scheduler.submit([0], 1, bias=bias)
        requests = [
            scheduler.submit(prompt, 9, **{k: v for k, v in own.items() if k != "eos_token_id"})
            for prompt, own in cases
        ]
        is_open.set()
        assert [request.result() for request in requests] == [greedy(p, 9, s) for p, s in cases]
        assert scheduler.counts()["steps"] <= 10


SAMPLINGS = [
    {"temperature": 1.5},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.5, "temperature": 2.0},
    {"top_p": 0.7, "min_p": 0.2, "temperature": 1.5},
    {"top_p": 0.2, "temperature": 2.0},
    {"min_p": 0.05},
    {"top_k": 3, "temperature": 3.0},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.1},
]


def test_each_request_of_a_step_samples_by_its_own_odds(graphexec, quick_backend, tmp_path):
    bigram_decoder(tmp_path, WIDE)
    copies, length = (1, 24) if quick_backend == "cpu_ref" else (4, 200)
    with graphexec.Scheduler(tmp_path, providers=[quick_backend]) as scheduler:
        is_open, bias = gate()
        scheduler.submit([0], 1, bias=bias)
        groups = [
            [scheduler.submit([0], length, seed=seed, **settings) for seed in range(copies)]
            for settings in SAMPLINGS
        ]
        is_open.set()
        samples = [np.ravel([request.result() for request in group]) for group in groups]
    for settings, tokens in zip(SAMPLINGS, samples, strict=True):
        odds, counts = odds_of(WIDE[0], **settings), np.bincount(tokens, minlength=WIDE.size)
        assert not counts[odds == 0].any()
        assert counts[odds * len(tokens) > 14].all()
        # A true sample's distribution function strays this far once in 10,000 times.
        for order in (np.argsort(odds), np.arange(len(odds))):
            distance = np.abs(np.cumsum((counts / len(tokens) - odds)[order])).max()
            assert distance < 2.23 / np.sqrt(len(tokens)), settings
        decoder = graphexec.Decoder(tmp_path, providers=["cpu"])
        decoder.append([0])
        assert decoder.generate(20, seed=0, **settings) == [tokens[:20].tolist()]


def test_async_readers_stream_and_one_that_leaves_is_cancelled(graphexec):
    async def read(request):
        return [token async for token in request]

    async def main(scheduler):
        is_open, bias = gate()
        endless = scheduler.submit([1], ignore_end=True, bias=bias)
        leaving = asyncio.create_task(read(endless))
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        requests = [scheduler.submit([1, 5, 77, 300, 9], 4, top_logprobs=n) for n in (0, 2, 3)]
        is_open.set()
        return endless, await asyncio.gather(*map(read, requests))

    with graphexec.Scheduler(QWEN, providers=["cpu"]) as scheduler:
        endless, answers = asyncio.run(main(scheduler))
        with pytest.raises(graphexec.Cancelled):
            endless.result()
    assert endless.tokens == []
    for count, tokens in zip((0, 2, 3), answers, strict=True):
        assert [token.id for token in tokens] == [114, 74, 32, 341]  # ONNX Runtime's
        for token in tokens:
            assert len(token.top_logprobs or ()) == count
            assert not count or token.top_logprobs[token.id] == token.logprob


def test_an_error_reaches_only_its_own_reader(graphexec):
    with graphexec.Scheduler(QWEN, providers=["cpu"], context=16) as scheduler:
        faulty, full = scheduler.submit([1, 9999], 4), scheduler.submit([1] * 14, ignore_end=True)
        raising = scheduler.submit([1], 4, bias=lambda tokens: 1 / 0 if tokens else None)
        sound = scheduler.submit([1, 5, 77, 300, 9], 2)
        errors = {faulty: graphexec.Fault, full: graphexec.ContextFull, raising: ZeroDivisionError}
        for request, error in errors.items():
            with pytest.raises(error):
                request.result()
        assert [len(request.tokens) for request in errors] == [0, 2, 1]
        assert sound.result() == [114, 74]
        assert scheduler.submit([1], 0).result() == []
        with pytest.raises(graphexec.InvalidArgument, match="top-p"):
            scheduler.submit([1], top_p=2)
    with pytest.raises(graphexec.InvalidArgument, match="closed"):
        scheduler.submit([1])


def test_its_thread_lasts_as_long_as_a_request_does(graphexec):
    before = set(threading.enumerate())
    request = graphexec.Scheduler(QWEN, providers=["cpu"]).submit([1, 5, 77, 300, 9], 2)
    (thread,) = set(threading.enumerate()) - before
    assert request.result() == [114, 74]
    del request
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_open_its_own(graphexec):
    with graphexec.Scheduler(QWEN, providers=["cpu"]) as scheduler:
        if (child := os.fork()) == 0:
            try:
                scheduler.submit([1], 1)
            except graphexec.InvalidArgument:
                scheduler.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
