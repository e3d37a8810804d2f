"""Decoders with fixed-size states, embeddings, positions of several axes, and caches that are
borrowed or quantised. The reference reads a whole sequence at once."""

import json

import numpy as np
import onnx
import pytest
from harness import ROOT
from onnx import numpy_helper
from test_generate import generate

from models import reference

VOCABULARY, WIDTH, AXES = 50, 16, 3
PLACEHOLDER = 1000  # stands for an embedding, and is in no table

# The state is a running sum, so it tells whether every token was read just once.
LAYER = """
    placed = Gather(places, position_ids)  weighted = Mul(placed, axis_weights)
    p = ReduceSum <keepdims = 0> (weighted, first)  x = Add(inputs_embeds, p)
    {state}
    k = MatMul(h, wk)  v = MatMul(h, wv)
    counts = ReduceSum <keepdims = 0> (attention_mask, second)  lasts = Sub(counts, one)
    lasts32 = Cast <to = 6> (lasts)  mask_shape = Shape(attention_mask)
    total = Gather(mask_shape, one)  total32 = Cast <to = 6> (total)
    {attention}
    y = Add(a, h)  {keep}  logits = MatMul(kept, head)
"""
STATE = """
    own = CumSum(x, one)  before = Unsqueeze(past_recurrent, second)  sums = Add(own, before)
    present_recurrent = Gather <axis = 1> (sums, last)  waves = Sin(sums)  h = Add(x, waves)
"""
ATTEND = "com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1"
LENGTHS = "lasts32, total32"
ATTENTIONS = {
    "plain": f"a, present_k, present_v = {ATTEND}> (h, k, v, past_k, past_v, {LENGTHS})",
    "borrowed": f"""
        b, present_k, present_v = {ATTEND}, local_window_size = 5> (
            h, k, v, past_k, past_v, {LENGTHS})
        q = Add(b, h)  none = Slice(k, first, first, second)
        a, unused_k, unused_v = {ATTEND}, local_window_size = 5> (
            q, none, none, present_k, present_v, {LENGTHS})""",
    **{
        f"int{bits}": f"""
        a, present_k, present_v = {ATTEND}, k_quant_type = "PER_TENSOR",
            v_quant_type = "PER_TENSOR", kv_cache_bit_width = {bits}> (
            h, k, v, past_k, past_v, {LENGTHS}, "", "", "", "", "", scale{bits}, scale{bits})"""
        for bits in (8, 4)
    },
}
CACHE_TYPES = {"int8": "int8", "int4": "uint8"}


def weights():
    rng = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (300, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= {"wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH), "axis_weights": (AXES, 1, 1, 1)}
    constants = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    constants |= {"scale8": np.float32([1 / 32]), "scale4": np.float32([1 / 4])}
    return constants | {"first": [0], "second": [1], "one": 1, "last": -1, "far": [1 << 30]}


def save(path, graph, constants):
    imports = '<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{imports} {graph}")
    read = {name for node in model.graph.node for name in node.input}
    for name in read & constants.keys():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(constants[name]), name))
    onnx.save(model, path)


def make_decoder(folder, state=False, embeds=False, attention="plain", keeps=False):
    cache = CACHE_TYPES.get(attention, "float")
    inputs = [f"float[B,S,{WIDTH}] inputs_embeds" if embeds else "int64[B,S] input_ids"]
    inputs += ["int64[B,T] attention_mask", f"int64[{AXES},B,S] position_ids"]
    inputs += [f"{cache}[B,1,P,D] past_k", f"{cache}[B,1,P,D] past_v"]
    outputs = [f"float[B,K,{VOCABULARY}] logits"]
    outputs += [f"{cache}[B,1,T,D] present_k", f"{cache}[B,1,T,D] present_v"]
    keep = "kept = Identity(y)"
    if state:
        inputs.append(f"float[B,{WIDTH}] past_recurrent")
        outputs.append(f"float[B,{WIDTH}] present_recurrent")
    if keeps:
        inputs.append("int64 logits_to_keep")
        keep = """back = Neg(logits_to_keep)  start = Unsqueeze(back, first)
                  kept = Slice(y, start, far, second)"""
    body = "" if embeds else "inputs_embeds = Gather(words, input_ids)"
    body += LAYER.format(
        state=STATE if state else "h = Identity(x)", attention=ATTENTIONS[attention], keep=keep
    )
    graph = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"
    save(folder / "model.onnx", graph, weights())
    config = {"head_dim": WIDTH, "max_position_embeddings": 200}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_embedder(folder):
    graph = f"""g (int64[B,S] input_ids, float[N,{WIDTH}] image_features)
        => (float[B,S,{WIDTH}] inputs_embeds) {{ inputs_embeds = Gather(words, input_ids) }}"""
    save(folder / "embed_tokens.onnx", graph, weights())


class Reference:
    """A sequence is a list of (token id, embedding, position on each axis)."""

    def __init__(self, folder):
        self.session = reference.open_session(folder / "model.onnx", threads=1)
        self.words = weights()["words"]

    @staticmethod
    def next_position(sequence):
        return max((max(position) + 1 for _, _, position in sequence), default=0)

    def extend(self, sequence, tokens):
        for token in tokens:
            sequence.append((token, self.words[token], [self.next_position(sequence)] * AXES))

    def logits(self, sequence):
        ids, rows, positions = zip(*sequence, strict=True)
        feed = {
            "input_ids": np.array([ids]),
            "inputs_embeds": np.array([rows]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.array(positions).T[:, None],
            "past_recurrent": np.zeros((1, WIDTH), np.float32),
            "logits_to_keep": np.array(1),
        }
        kind = {port.name: port.type for port in self.session.get_inputs()}
        dtype = {"tensor(int8)": np.int8, "tensor(uint8)": np.uint8}.get(kind["past_k"], np.float32)
        empty = np.zeros((1, 1, 0, WIDTH // 2 if dtype == np.uint8 else WIDTH), dtype)
        feed |= {"past_k": empty, "past_v": empty}
        return self.session.run(["logits"], {name: feed[name] for name in kind})[0][0, -1]


def check_generating(decoder, model, sequences, count, stop_after=None, logits=True):
    heard = []

    def on_token(token):
        expected = model.logits(sequences[token.sequence])
        if logits:
            np.testing.assert_allclose(token.logits, expected, atol=2e-4)
        assert expected.max() - expected[token.id] < 2e-4
        model.extend(sequences[token.sequence], [token.id])
        heard.append(token)
        return len(heard) != stop_after

    decoder.generate(count, logits=logits, on_token=on_token)
    assert len(heard) == min(count * len(sequences), stop_after or np.inf)
    for row, sequence in enumerate(sequences):
        assert decoder.tokens(row) == [token for token, _, _ in sequence]


def append_image(decoder, sequence, row, rng):
    grid = np.indices((1, 2, 3)).reshape(AXES, -1)
    rows = rng.standard_normal((grid.shape[1], WIDTH), np.float32)
    decoder.append_embeddings(rows, row, tokens=[PLACEHOLDER] * len(rows), positions=grid)
    positions = (grid.T + Reference.next_position(sequence)).tolist()
    sequence += zip([PLACEHOLDER] * len(rows), rows, positions, strict=True)


@pytest.mark.parametrize(
    ("batch", "layout", "form"),
    [
        (1, "contiguous", {"state": True, "keeps": True}),
        (3, "contiguous", {"state": True, "embeds": True}),
        (3, "contiguous", {"state": True, "attention": "int8"}),  # which cannot be paged
        (2, "contiguous", {"embeds": True}),
        (2, "paged", {"attention": "borrowed"}),
    ],
    ids=["state", "states-in-pages", "states-in-step", "embeddings", "borrowed"],
)
def test_random_edits_give_the_logits_of_whole_sequences(
    graphexec, backend, tmp_path, rng, batch, layout, form
):
    model = Reference(make_decoder(tmp_path, **form))
    add_embedder(tmp_path)
    decoder = graphexec.Decoder(
        tmp_path, providers=[backend], batch=batch, chunk=6, kv_cache=layout, kv_page=4
    )
    sequences = [[] for _ in range(batch)]
    for turn in range(40 if backend.startswith("cpu") else 6):
        for row, sequence in enumerate(sequences):
            edit = rng.choice(["append", "image", "rewind", "fork", "none"])
            if edit == "rewind" or len(sequence) > 60:
                del sequence[rng.integers(len(sequence) + 1) :]
                decoder.rewind(len(sequence), row)
            elif edit == "fork":
                source = rng.integers(batch)
                decoder.fork(source, row)
                sequence[:] = sequences[source]
            elif edit == "image" and form.get("embeds"):
                append_image(decoder, sequence, row, rng)
            if edit == "append" or not sequence:
                tokens = rng.integers(VOCABULARY, size=rng.integers(1, 14)).tolist()
                decoder.append(tokens, row)
                model.extend(sequence, tokens)
        stop_after = rng.integers(1, 12) if turn % 3 == 2 else None
        check_generating(decoder, model, sequences, rng.integers(1, 7), stop_after, turn % 2 == 0)


@pytest.mark.parametrize("attention", ["borrowed", "int8", "int4"])
def test_caches_that_are_borrowed_or_quantised(gx, backend, tmp_path, attention):
    model = Reference(make_decoder(tmp_path, attention=attention))
    prompts = [[1, 5, 7, 30, 9, 41, 8], [4, 2]]
    arguments = ["-n", 8, "--context", 16 if attention == "borrowed" else 200, "-b", backend]
    report = generate(gx, tmp_path, prompts, *arguments, "--no-fallback", "-o", tmp_path / "out")
    logits = np.load(tmp_path / "out" / "logits.npy")
    for row, tokens in enumerate(report["sequences"]):
        sequence = []
        model.extend(sequence, prompts[row] + tokens[:-1])
        np.testing.assert_allclose(logits[-1, row], model.logits(sequence), atol=2e-4)


def test_sequences_with_other_images_share_no_pages(graphexec, tmp_path, rng):
    model = Reference(make_decoder(tmp_path, embeds=True))
    add_embedder(tmp_path)
    decoder = graphexec.Decoder(tmp_path, providers=["cpu"], batch=2, kv_cache="paged", kv_page=2)
    sequences = [[], []]
    for row, sequence in enumerate(sequences):
        append_image(decoder, sequence, row, rng)
    check_generating(decoder, model, sequences, 3)


def test_without_an_embedding_model_the_caller_embeds_each_token(graphexec, tmp_path):
    model = Reference(make_decoder(tmp_path, embeds=True))
    decoder = graphexec.Decoder(tmp_path, providers=["cpu"])
    sequence = []
    model.extend(sequence, [3, 9])
    decoder.append_embeddings(model.words[[3, 9]].astype(np.float64), tokens=[3, 9])
    for _ in range(3):
        with pytest.raises(graphexec.InvalidArgument, match="no embedding model"):
            decoder.generate(2)
        check_generating(decoder, model, [sequence], 1)
        token = decoder.tokens()[-1]
        decoder.rewind(len(sequence) - 1)
        decoder.append_embeddings(model.words[[token]], tokens=[token])


def test_embeddings_that_do_not_fit_are_refused_and_add_nothing(graphexec, tmp_path):
    decoder = graphexec.Decoder(make_decoder(tmp_path, embeds=True), providers=["cpu"], context=8)
    rows = np.zeros((2, WIDTH), np.float32)
    cases = {
        r"takes \[\?, 16\]": (rows[:, 1:], {}),
        "has type int32": (rows.astype(np.int32), {}),
        "no embeddings": (rows[:0], {}),
        r"takes \[3, 2\]": (rows, {"positions": [[0, 1]]}),
        "position -1": (rows, {"positions": [[0, -1]] * AXES}),
        "no token id": (rows, {"tokens": [1, -1]}),
        "3 tokens do not fit": (rows, {"tokens": [1, 2, 3]}),
        "context holds 8": (np.zeros((9, WIDTH)), {}),
    }
    for cause, (embeddings, options) in cases.items():
        with pytest.raises(graphexec.Error, match=cause):
            decoder.append_embeddings(embeddings, **options)
    assert decoder.tokens() == []
    plain = graphexec.Decoder(make_decoder(tmp_path), providers=["cpu"])
    with pytest.raises(graphexec.Unsupported, match="no input for embeddings"):
        plain.append_embeddings(rows)


@pytest.mark.parametrize("name", ["gemma2-int4-cuda", "qwen35-int4-cuda"])
def test_the_builders_windows_and_states_give_onnx_runtimes_tokens(gx, backend, name):
    folder = ROOT / "tests" / "decoders" / name
    expected = json.loads((folder / "expected.json").read_text())
    prompts = [expected["prompt"], expected["prompt"] + expected["tokens"][:4]]
    arguments = ["-n", 12, "--ignore-eos", "--kv-page", 8, "-b", backend, "--no-fallback"]
    report = generate(gx, folder, prompts, *arguments)
    assert report["sequences"] == [expected["tokens"][:12], expected["tokens"][4:]]
    assert report["stages"] == 1
