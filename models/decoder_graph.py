"""The graph of a Llama or Qwen3 decoder, node for node as onnxruntime-genai's builder writes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .decoder_weights import CODE_DEVIATION, WeightFile

BLOCK = 32
CONTRIB = "com.microsoft"
# Attention looks at a few tokens, as a trained one does. An even one would hide its own mistakes.
SCORE_DEVIATION = 2.0
# Of what each branch adds to embeddings of deviation 1, before its activation shrinks it.
BRANCH_DEVIATION = 0.5
LOGIT_DEVIATION = 2.0


@dataclass(frozen=True)
class Architecture:
    family: str  # "qwen3" normalises queries and keys; "llama" does not
    layers: int
    hidden: int
    heads: int
    cache_heads: int
    head_size: int
    inner: int
    vocabulary: int
    context: int
    rotary_base: float
    epsilon: float
    is_tied: bool = True

    @property
    def widths(self) -> list[int]:
        """Of queries, keys and values."""
        return [heads * self.head_size for heads in (self.heads, *[self.cache_heads] * 2)]


@dataclass(frozen=True)
class Form:
    is_quantized: bool
    stored: type[np.floating[Any]]
    computed: type[np.floating[Any]]

    @property
    def is_for_cpu(self) -> bool:
        """ONNX Runtime's CPU provider refuses norms inside the attention node."""
        return self.computed is np.float32


class Writer:
    def __init__(self, sizes: Architecture, form: Form, weights: WeightFile) -> None:
        self.sizes = sizes
        self.form = form
        self.weights = weights
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(form.computed))
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.initializers: dict[str, TensorProto] = {}

    def node(
        self, op: str, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **more: Any
    ) -> str:
        """Returns the first output."""
        outputs = outputs or [f"{name}/output_0"]
        self.nodes.setdefault(name, helper.make_node(op, inputs, outputs, name, **more))
        return outputs[0]

    def constant(self, numbers: int | list[int]) -> str:
        value = numpy_helper.from_array(np.array(numbers, np.int64))
        name, output = f"/model/constant_nodes/INT64/{numbers}", f"/model/constants/INT64/{numbers}"
        return self.node("Constant", name, [], [output], value=value)

    def use(self, tensor: TensorProto) -> str:
        self.initializers[tensor.name] = tensor
        if tensor.data_type in (TensorProto.UINT8, self.element):
            return tensor.name
        return self.node("Cast", f"{tensor.name}/Cast", [tensor.name], to=self.element)

    def floats(self, name: str, shape: Sequence[int], kind: str, deviation: float) -> str:
        stored = name.strip("/").replace("/", ".")
        return self.use(self.weights.drawn(stored, shape, self.form.stored, kind, deviation))

    def matrix(self, name: str, inner: int, outer: int, deviation: float) -> list[str]:
        """The weight of a MatMul, or the codes and scales of a MatMulNBits."""
        if not self.form.is_quantized:
            return [self.floats(f"{name}/MatMul/weight", [inner, outer], "normal", deviation)]
        stem = f"{name.strip('/').replace('/', '.')}.MatMul.weight"
        shape = [outer, inner // BLOCK]
        codes = self.weights.drawn(f"{stem}_Q4", [*shape, BLOCK // 2], np.uint8, "codes")
        scales = self.floats(f"{stem}_scales", shape, "signed", deviation / CODE_DEVIATION)
        return [self.use(codes), scales]

    def product(self, name: str, inputs: Sequence[str], inner: int, outer: int, output: str) -> str:
        if not self.form.is_quantized:
            return self.node("MatMul", f"{name}/MatMul", inputs, [output])
        packing = {"K": inner, "N": outer, "bits": 4, "block_size": BLOCK, "domain": CONTRIB}
        return self.node("MatMulNBits", f"{name}/MatMul_Q4", inputs, [output], **packing)

    def linear(self, name: str, source: str, inner: int, outer: int, gain: float = 1) -> str:
        weight = self.matrix(name, inner, outer, gain / math.sqrt(inner))
        return self.product(name, [source, *weight], inner, outer, f"{name}/MatMul/output_0")

    def lengths(self) -> list[str]:
        """Each sequence's last position, and the longest length."""
        stem = "/model/attn_mask_reformat/attn_mask_subgraph"
        mask, ones = "attention_mask", self.constant([1])
        counts = self.node("ReduceSum", f"{stem}/ReduceSum", [mask, ones], keepdims=0)
        last = self.node("Sub", f"{stem}/Sub", [counts, ones])
        last = self.node("Cast", f"{stem}/Sub/Cast", [last], to=TensorProto.INT32)
        shape = self.node("Shape", f"{stem}/Shape", [mask])
        total = self.node("Gather", f"{stem}/Gather", [shape, self.constant(1)], axis=0)
        return [last, self.node("Cast", f"{stem}/Gather/Cast", [total], to=TensorProto.INT32)]

    def rotations(self) -> list[str]:
        half = self.sizes.head_size // 2
        speeds = self.sizes.rotary_base ** (-np.arange(half) / half)
        angles = np.outer(np.arange(self.sizes.context), speeds).astype(np.float32)
        tables = {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        return [
            self.use(self.weights.given(name, table.astype(self.form.stored)))
            for name, table in tables.items()
        ]

    def embedding(self, head: Sequence[str]) -> str:
        stem, sizes = "/model/embed_tokens", self.sizes
        if sizes.is_tied and self.form.is_quantized:
            shape = self.constant([sizes.vocabulary, sizes.hidden // 2])
            codes = self.node("Reshape", f"{stem}/Reshape", [head[0], shape])
            op, inputs = "GatherBlockQuantized", [codes, "input_ids", head[1]]
            packing: dict[str, Any] = {"bits": 4, "block_size": BLOCK, "quantize_axis": 1}
            return self.node(op, f"{stem}/{op}", inputs, domain=CONTRIB, gather_axis=0, **packing)
        if sizes.is_tied:
            table = self.node("Transpose", f"{stem}/Transpose", head, perm=[1, 0])
        else:
            table = self.floats(f"{stem}/weight", [sizes.vocabulary, sizes.hidden], "normal", 1)
        return self.node("Gather", f"{stem}/Gather", [table, "input_ids"])

    def plain_norm(self, name: str, inputs: Sequence[str], outputs: Sequence[str] = ()) -> str:
        settings = {"epsilon": self.sizes.epsilon, "axis": -1, "stash_type": 1}
        return self.node("SimplifiedLayerNormalization", name, inputs, outputs, **settings)

    def norm(self, name: str, residual: str, branch: str | None) -> tuple[str, str]:
        """Returns the normalised sum, and the sum."""
        weight = self.floats(f"{name}/weight", [self.sizes.hidden], "positive", 1)
        normed, total = f"{name}/output_0", f"{name}/output_3"
        if not branch:
            return self.plain_norm(f"{name}/LayerNorm", [residual, weight], [normed]), residual
        self.skip_norm(name, [residual, branch, weight], [normed, "", "", total])
        return normed, total

    def skip_norm(self, name: str, inputs: Sequence[str], outputs: Sequence[str]) -> str:
        op, settings = "SkipSimplifiedLayerNormalization", {"epsilon": self.sizes.epsilon}
        return self.node(op, f"{name}/SkipLayerNorm", inputs, outputs, domain=CONTRIB, **settings)

    def head_norm(self, name: str, source: str, weight: str, width: int) -> str:
        shape = self.constant([0, -1, self.sizes.head_size])
        heads = self.node("Reshape", f"{name}/Reshape_1", [source, shape])
        normed = self.plain_norm(f"{name}/SimplifiedLayerNormalization", [heads, weight])
        return self.node("Reshape", f"{name}/Reshape_2", [normed, self.constant([0, -1, width])])

    def split_heads(self, stem: str, packed: str) -> tuple[list[str], list[str]]:
        """Queries, keys and values, and the weights of the norms that are still to be applied."""
        sizes = self.sizes
        parts = [f"{stem}/qkv_proj/Split/output_{index}" for index in range(3)]
        inputs = [packed, self.constant(sizes.widths)]
        self.node("Split", f"{stem}/qkv_proj/Split", inputs, parts, axis=-1)
        names, gain = [f"{stem}/q_norm", f"{stem}/k_norm"], math.sqrt(SCORE_DEVIATION)
        weights = [
            self.floats(f"{name}/layernorm/weight", [sizes.head_size], "positive", gain)
            for name in names
        ]
        if not self.form.is_for_cpu:
            return parts, weights
        return [*map(self.head_norm, names, parts, weights, sizes.widths), parts[2]], []

    def attention(self, layer: int, source: str, shared: Sequence[str]) -> str:
        stem, sizes = f"/model/layers.{layer}/attn", self.sizes
        gain = math.sqrt(SCORE_DEVIATION)
        packed = self.linear(f"{stem}/qkv_proj", source, sizes.hidden, sum(sizes.widths), gain)
        parts, norms = [packed, "", ""], list[str]()
        if sizes.family == "qwen3":
            parts, norms = self.split_heads(stem, packed)
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        mixed = self.node(
            "GroupQueryAttention",
            f"{stem}/GroupQueryAttention",
            [*parts, *past, *shared, "", "", "", *(["", "", *norms] if norms else [])],
            [f"{stem}/GroupQueryAttention/output_0", *present],
            domain=CONTRIB,
            num_heads=sizes.heads,
            kv_num_heads=sizes.cache_heads,
            scale=1 / math.sqrt(sizes.head_size),
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
            qk_norm_epsilon=sizes.epsilon if norms else None,
        )
        return self.linear(f"{stem}/o_proj", mixed, sizes.widths[0], sizes.hidden, BRANCH_DEVIATION)

    def perceptron(self, layer: int, source: str) -> str:
        stem, sizes = f"/model/layers.{layer}/mlp", self.sizes
        gate = self.linear(f"{stem}/gate_proj", source, sizes.hidden, sizes.inner)
        up = self.linear(f"{stem}/up_proj", source, sizes.hidden, sizes.inner)
        sigmoid = self.node("Sigmoid", f"{stem}/act_fn/Sigmoid", [gate])
        gate = self.node("Mul", f"{stem}/act_fn/Mul", [gate, sigmoid])
        gated = self.node("Mul", f"{stem}/Mul", [gate, up])
        return self.linear(f"{stem}/down_proj", gated, sizes.inner, sizes.hidden, BRANCH_DEVIATION)

    def add_nodes(self) -> None:
        sizes = self.sizes
        shared = self.lengths() + self.rotations()
        head = self.matrix("/lm_head", sizes.hidden, sizes.vocabulary, 1)
        residual, branch = self.embedding(head), ""
        for layer in range(sizes.layers):
            stem = f"/model/layers.{layer}"
            normed, residual = self.norm(f"{stem}/input_layernorm", residual, branch)
            branch = self.attention(layer, normed, shared)
            normed, residual = self.norm(f"{stem}/post_attention_layernorm", residual, branch)
            branch = self.perceptron(layer, normed)
        # With tied embeddings and weights of one sign, each token would predict itself.
        name = f"/model/layers.{sizes.layers}/final_norm_layernorm"
        deviation = LOGIT_DEVIATION / math.sqrt(sizes.hidden)
        weight = self.floats(f"{name}/weight", [sizes.hidden], "signed", deviation)
        normed = self.skip_norm(name, [residual, branch, weight], [f"{name}/output_0"])
        self.product("/lm_head", [normed, *head], sizes.hidden, sizes.vocabulary, "logits")

    def caches(self, stem: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[str | int] = ["batch_size", self.sizes.cache_heads, length, "kv_cache_dim"]
        return [
            helper.make_tensor_value_info(f"{stem}.{layer}.{part}", self.element, shape)
            for part in ("key", "value")
            for layer in range(self.sizes.layers)
        ]

    def model(self) -> onnx.ModelProto:
        self.add_nodes()
        port, rows = helper.make_tensor_value_info, ["batch_size", "sequence_length"]
        inputs = [
            port("input_ids", TensorProto.INT64, rows),
            port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
            *self.caches("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            port("logits", self.element, [*rows, self.sizes.vocabulary]),
            *self.caches("present", "total_sequence_length"),
        ]
        nodes, initializers = list(self.nodes.values()), list(self.initializers.values())
        graph = helper.make_graph(nodes, "main_graph", inputs, outputs, initializers)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
