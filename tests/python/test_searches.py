"""GreedySearch, Sampling and the beam searches against ONNX Runtime, round tiny decoders whose
logits depend on all their inputs."""

import numpy as np
import onnx
import pytest
from harness import make_model, ort_outputs
from onnx import helper, numpy_helper
from sweep import assert_sweep

WORDS, WIDTH, PAD, END, START = 24, 4, 0, 1, 2
OPSET = 24
SELF = ["key_self_0", "value_self_0"]
CROSS = ["key_cross_0", "value_cross_0"]
WHISPER_TOKENS = {
    "eos_token_id": 10,
    "pad_token_id": 10,
    "decoder_start_token_id": 11,
    "translate_token_id": 12,
    "transcribe_token_id": 13,
    "start_of_lm_token_id": 14,
    "no_timestamps_token_id": 15,
    "beginning_timestamp_token_id": 16,
}


@pytest.fixture(params=["cpu_ref", "cpu", "cuda", pytest.param("webgpu", marks=pytest.mark.long)])
def backend(request, require):
    """A software adapter is slow to compile a search's many small kernels."""
    return require(request.param)


def weights():
    rng = np.random.default_rng(1)
    shapes = {"table": (WORDS, WIDTH), "places": (32, WIDTH), "head": (WIDTH, WORDS)}
    arrays = {name: np.float32(rng.standard_normal(shape)) for name, shape in shapes.items()}
    return arrays | {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1]}


def graph(inputs, outputs, text):
    return onnx.parser.parse_graph(
        f"part ({', '.join(inputs)}) => ({', '.join(outputs)}) {{{text}}}"
    )


def caches(prefix, names, length):
    return [f"float[b, 1, {length}, {WIDTH}] {prefix}_{name}" for name in names]


# A shared cache has room for all tokens, and is told where the new ones go.
GPT_APPENDS = {
    False: "present_0 = Concat <axis = 3> (past_0, new)  seen = Identity (present_0)",
    True: """start = Cast <to = 7> (past_sequence_length)
             starts = Expand (start, two)
             present_0 = TensorScatter <axis = 3> (past_0, new, starts)
             end = Shape <start = 1> (attention_mask)
             seen = Slice (present_0, zero, end, three)""",
}


def gpt(is_shared=False):
    inputs = ["int32[b, s] input_ids", "int32[b, s] position_ids", "int32[b, t] attention_mask"]
    inputs += [f"float[2, b, 1, p, {WIDTH}] past_0"] + is_shared * ["int32[1] past_sequence_length"]
    outputs = [f"float[b, s, {WORDS}] logits", f"float[2, b, 1, q, {WIDTH}] present_0"]
    text = f"""
        words = Gather (table, input_ids)
        at = Gather (places, position_ids)
        x = Add (words, at)
        heads = Unsqueeze (x, one)
        key = Unsqueeze (heads, zero)
        value = Sin (key)
        new = Concat <axis = 0> (key, value)
        {GPT_APPENDS[is_shared]}
        terms = ReduceProd <keepdims = 0> (seen, zero)
        mask = Cast <to = 1> (attention_mask)
        mixed = Einsum <equation = "bhtc,bt->bhc"> (terms, mask)
        sum = Add (x, mixed)
        state = Sin (sum)
        logits = MatMul (state, head)
    """
    return graph(inputs, outputs, text)


def decoding(tokens, cross, has_past):
    joins = [
        f"present_{name} = Concat <axis = 2> ({f'past_{name}, ' * has_past}{new})"
        for name, new in zip(SELF, ("key", "value"), strict=True)
    ]
    return f"""
        x = Gather (table, {tokens})
        key = Unsqueeze (x, one)
        value = Sin (key)
        {" ".join(joins)}
        own = Einsum <equation = "bhtc,bhtc->bhc"> (present_key_self_0, present_value_self_0)
        other = Einsum <equation = "bhtc,bhtc,bt->bhc"> (
            {cross}_key_cross_0, {cross}_value_cross_0, mask)
        sum = Sum (x, own, other)
        state = Sin (sum)
        logits = MatMul (state, head)
    """


def encoder_and_decoder(is_whisper=False, gives_logits=True):
    if is_whisper:
        inputs, masks = [f"float[b, e, {WIDTH}] encoder_input_ids"], []
        embed = "encoder_hidden_states = Cos (encoder_input_ids)"
        mask = 'mask = Einsum <equation = "bhtc->bt"> (CROSS_key_cross_0)'
    else:
        inputs, masks = ["int32[b, e] encoder_input_ids"], ["int32[b, e] encoder_attention_mask"]
        embed = "encoder_hidden_states = Gather (table, encoder_input_ids)"
        mask = "mask = Cast <to = 1> (encoder_attention_mask)"
    text = f"""{embed}
        present_key_cross_0 = Unsqueeze (encoder_hidden_states, one)
        present_value_cross_0 = Sin (present_key_cross_0)
    """
    inputs += masks
    outputs = caches("present", CROSS, "e")
    if gives_logits:
        inputs.append("int32[b, s] decoder_input_ids")
        first = [f"float[b, s, {WORDS}] logits", f"float[b, e, {WIDTH}] encoder_hidden_states"]
        outputs = first + caches("present", SELF, "s") + outputs
        text += mask.replace("CROSS", "present") + decoding("decoder_input_ids", "present", False)
    decoder = graph(
        ["int32[b, 1] input_ids", *masks, *caches("past", SELF, "p"), *caches("past", CROSS, "e")],
        [f"float[b, 1, {WORDS}] logits", *caches("present", SELF, "t")],
        mask.replace("CROSS", "past") + decoding("input_ids", "past", True),
    )
    return {"encoder": graph(inputs, outputs, text), "decoder": decoder}


GREEDY = ["ids", "max_length", "min_length", "repetition", "vocab_mask", "prefix_mask", "attended"]
BEAMS = [*GREEDY[:3], "beams", "returned", "length_penalty", *GREEDY[3:], "prompt", "processor"]
INPUTS = {
    "GreedySearch": GREEDY,
    "Sampling": [*GREEDY, "presence", "seed"],
    "BeamSearch": BEAMS,
    "WhisperBeamSearch": [*BEAMS, "heads", "extra_ids", "temperature"],
}


def feed_of(**values):
    arrays = {name: np.atleast_1d(value) for name, value in values.items()}
    return {k: v.astype(np.float32 if v.dtype.kind == "f" else np.int32) for k, v in arrays.items()}


def search(operator, feed, outputs=None, **attributes):
    outputs = outputs or ["sequences", "merits"][: 1 + ("beams" in feed)]
    inputs = [name if name in feed else "" for name in INPUTS[operator]]
    attributes = {"eos_token_id": END, "pad_token_id": PAD} | attributes
    node = helper.make_node(operator, inputs, outputs, domain="com.microsoft", **attributes)
    shapes = {name: [f"{name}_{k}" for k in range(feed[name].ndim)] for name in feed}
    types = [onnx.TensorProto.INT32] + 2 * [onnx.TensorProto.FLOAT]
    ports = [
        helper.make_tensor_value_info(*each, None) for each in zip(outputs, types, strict=False)
    ]
    return make_model([node], feed, ports, weights(), OPSET, shapes)


def compare(gx, backend, model, feeds, expected=None):
    assert_sweep(gx, backend, model, feeds, expected, options=["--rtol", "1e-3", "--atol", "1e-4"])


PROMPTS = [[PAD, PAD, 5, 9], [3, 7, 7, 20], [PAD, 4, 11, 6]]


ALLOWED = np.arange(WORDS) % 5 != PAD


def until_the_end(model):
    """Once all samples have ended, ONNX Runtime leaves the rest of its output unwritten."""

    def expected(**feed):
        (sequences,) = ort_outputs(model, feed)
        new = sequences[:, feed["ids"].shape[1] :]
        new[:, np.logical_or.accumulate(new == PAD, axis=1).all(axis=0)] = PAD
        return [sequences]

    return expected


def masks(rng, batch):
    return {"vocab_mask": ALLOWED, "prefix_mask": rng.random((batch, WORDS)) < 0.6}


@pytest.mark.parametrize("has_first_decoder", [False, True])
def test_greedy_search(gx, backend, rng, has_first_decoder):
    feeds = [
        feed_of(ids=PROMPTS, max_length=20, min_length=7, repetition=1.5, **masks(rng, 3)),
        feed_of(ids=[[8]], max_length=2, min_length=0, repetition=1.0, **masks(rng, 1)),
    ]
    graphs = {"decoder": gpt()} | ({"init_decoder": gpt()} if has_first_decoder else {})
    model = search("GreedySearch", feeds[0], no_repeat_ngram_size=2, **graphs)
    compare(gx, backend, model, feeds, until_the_end(model))


def test_greedy_search_with_a_mask_of_its_own_stops_when_all_have_ended(gx, rng):
    feed = feed_of(ids=PROMPTS, max_length=30, attended=rng.random((3, 4)) < 0.6, min_length=6)
    feed |= feed_of(vocab_mask=np.isin(np.arange(WORDS), [END, 6, 9]), repetition=3.0)
    model = search("GreedySearch", feed, decoder=gpt())
    (sequences,) = gx.matches(model, feed, "cpu", expected=until_the_end(model)(**feed))
    assert (sequences[:, -1] == PAD).all()


@pytest.mark.parametrize("custom", [0, 1])
def test_sampling_draws_the_tokens_of_onnx_runtime(gx, backend, custom):
    feeds = [
        feed_of(ids=PROMPTS, max_length=12, vocab_mask=ALLOWED, seed=seed) for seed in (0, 12345)
    ]
    settings = {"temperature": 1.3, "top_p": 0.8, "min_tokens_to_keep": 2, "custom": custom}
    model = search("Sampling", feeds[0], decoder=gpt(), **settings)
    compare(gx, backend, model, feeds, until_the_end(model))


def test_a_great_presence_penalty_is_a_ban(gx):
    masked = feed_of(ids=PROMPTS, max_length=12, vocab_mask=ALLOWED)
    penalised = feed_of(ids=PROMPTS, max_length=12, presence=3 * [~ALLOWED])
    settings = {"decoder": gpt(), "top_p": 0.9, "custom": 1, "presence_penalty": 1e3}
    expected = until_the_end(search("Sampling", masked, **settings))(**masked)
    gx.matches(search("Sampling", penalised, **settings), penalised, "cpu", expected=expected)


def one_by_one(model):
    """Without early_stopping, ONNX Runtime ends a sample by the scores of the one before it."""

    def expected(ids, **rest):
        runs = [ort_outputs(model, {"ids": sample[None], **rest}) for sample in ids]
        return [np.concatenate(parts) for parts in zip(*runs, strict=True)]

    return expected


def beam_feeds(ids, **more):
    fixed = {"ids": ids, "min_length": 3, "repetition": 1.2, **more}
    return [
        feed_of(max_length=16, beams=3, returned=2, length_penalty=0.6, **fixed),
        feed_of(max_length=9, beams=4, returned=4, length_penalty=1.5, **fixed),
    ]


@pytest.mark.parametrize("is_early", [0, 1])
def test_beam_search_of_gpt(gx, backend, is_early):
    feeds = beam_feeds(PROMPTS, vocab_mask=np.arange(WORDS) < 8)
    graphs = {"decoder": gpt()} | ({"init_decoder": gpt()} if is_early else {})
    model = search("BeamSearch", feeds[0], early_stopping=is_early, **graphs)
    compare(gx, backend, model, feeds, None if is_early else one_by_one(model))


@pytest.mark.parametrize("graphs", [["decoder"], ["decoder", "init_decoder"]])
def test_the_scores_of_each_step(gx, graphs):
    feed = feed_of(ids=PROMPTS, max_length=8, min_length=8, beams=2, returned=1, length_penalty=1.0)
    outputs = ["sequences", "merits", "scores"]
    model = search("BeamSearch", feed, outputs, **{name: gpt() for name in graphs})
    gx.matches(model, feed, "cpu", atol=1e-4)


def test_a_cache_with_room_for_all_tokens_gives_the_same_beams(gx, backend):
    feed = beam_feeds(PROMPTS)[0]
    growing, shared = (
        search("BeamSearch", feed, early_stopping=1, decoder=gpt(way)) for way in (False, True)
    )
    compare(gx, backend, shared, [feed], lambda **feed: ort_outputs(growing, feed))


def fused_gpt(attention):
    """Its inputs after the first four are those that the attention names."""
    plain = gpt()
    extras = [
        "int32[1] past_sequence_length",
        "int32[1] beam_width",
        "int32[a, c, d] cache_indirection",
    ]
    mixed = graph(
        [port for port in extras if port.split()[-1] in attention],
        [],
        f"""words = Gather (table, input_ids)
            at = Gather (places, position_ids)
            x = Add (words, at)
            w = Slice (head, zero, twelve, one)
            bias = Gather (w, first)
            mixed, present_0 = com.microsoft.{attention}
            state = Sin (mixed)
            logits = MatMul (state, head)""",
    )
    constants = {"twelve": [3 * WIDTH], "first": 0}
    tensors = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    return helper.make_graph(
        mixed.node, "part", [*plain.input, *mixed.input], plain.output, tensors
    )


def test_gpt_as_it_is_converted_for_cuda_gives_the_same_beams(gx, backend):
    inputs, shared = "x, w, bias, attention_mask, past_0", "past_present_share_buffer = 1"
    causal = "Attention <num_heads = 1, unidirectional = 1"
    growing = fused_gpt(f"{causal}> ({inputs})")
    first = fused_gpt(f'{causal}, {shared}> ({inputs}, "", past_sequence_length)')
    later = fused_gpt(
        f"DecoderMaskedSelfAttention <num_heads = 1, {shared}>"
        f'({inputs}, "", past_sequence_length, beam_width, cache_indirection)'
    )
    feed = beam_feeds(PROMPTS)[0]
    plain = search("BeamSearch", feed, early_stopping=1, decoder=growing)
    model = search("BeamSearch", feed, early_stopping=1, decoder=later, init_decoder=first)
    compare(gx, backend, model, [feed], lambda **feed: ort_outputs(plain, feed))


@pytest.mark.parametrize("gives_logits", [False, True])
def test_beam_search_of_t5(gx, backend, gives_logits):
    feeds = beam_feeds([[PAD, 5, 9, PAD], [3, 7, 7, 20]])
    settings = {"model_type": 1, "decoder_start_token_id": START, "no_repeat_ngram_size": 3}
    graphs = encoder_and_decoder(gives_logits=gives_logits)
    compare(
        gx, backend, search("BeamSearch", feeds[0], early_stopping=1, **settings, **graphs), feeds
    )


def test_beam_search_of_whisper_with_and_without_timestamps(gx, backend, rng):
    sounds = rng.standard_normal((3, 5, WIDTH))
    feeds = [
        beam_feeds(sounds, prompt=3 * [[11, 3, 13]], processor=rules, temperature=0.9)[rules]
        for rules in (0, 1)
    ]
    feeds[1] |= feed_of(max_length=14)
    graphs = encoder_and_decoder(is_whisper=True)
    settings = {"model_type": 2, "early_stopping": 1, **WHISPER_TOKENS}
    compare(gx, backend, search("WhisperBeamSearch", feeds[0], **settings, **graphs), feeds)


def test_one_beam_of_whisper_starts_from_its_start_token(gx, rng):
    feed = beam_feeds(rng.standard_normal((2, 5, WIDTH)))[0] | feed_of(beams=1, returned=1)
    settings = {"model_type": 2, "decoder_start_token_id": START, "early_stopping": 1}
    model = search("BeamSearch", feed, **settings, **encoder_and_decoder(is_whisper=True))
    gx.matches(model, feed, "cpu", atol=1e-4)


@pytest.mark.parametrize(
    ("values", "attributes", "message"),
    [
        ({"max_length": 4}, {}, "shorter than max_length"),
        ({"returned": 3}, {}, "num_return_sequences must be"),
        ({"extra_ids": 1}, {}, "'extra_decoding_ids' is not supported"),
        ({}, {"decoder_output_cross_qk": 1}, "'decoder_output_cross_qk' is not supported"),
        ({}, {"model_type": 3}, "'model_type'"),
        ({}, {"model_type": 1}, "'encoder'"),
        ({}, {"decoder": encoder_and_decoder()["decoder"]}, "must declare 5 axes"),
    ],
)
def test_a_search_that_cannot_run_is_refused_by_name(gx, values, attributes, message):
    feed = feed_of(**{"ids": PROMPTS, "max_length": 9, "beams": 2, "returned": 1} | values)
    model = search("WhisperBeamSearch", feed, **{"decoder": gpt(), "model_type": 0} | attributes)
    assert message in gx.refusal("exec", *gx.stage(model, feed))
