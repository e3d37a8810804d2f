"""What ONNX Runtime's CPU kernels say of a folder that onnxruntime-genai's builder wrote."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import graphs, reference


def attributes_of(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def drop_attribute(model, name):
    for node in graphs.all_nodes(model):
        for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
            node.attribute.remove(attribute)


def pack(levels, bits):
    """Rows of codes as streams of bits, lowest first."""
    stream = np.unpackbits(np.uint8(levels)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*levels.shape[:-1], -1), axis=-1, bitorder="little")


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def in_cutlass_order(levels, bits):
    """Codes [experts, columns, depth] in the order of CUTLASS's mixed-input GEMM on sm_80."""
    experts, columns, depth = levels.shape
    tiles = levels.reshape(experts, -1, 16 // bits, depth // 64, bits // 2, 16 // bits, 4, 2)
    return tiles.transpose(0, 1, 3, 2, 4, 6, 7, 5).reshape(experts, depth, columns)


def from_cutlass_order(packed):
    levels = nibbles(packed)
    shape = (len(levels), levels.shape[2], levels.shape[1])
    places = in_cutlass_order(np.arange(levels.size).reshape(shape), 4)
    return pack(levels.ravel()[np.argsort(places, axis=None)].reshape(shape), 4)


GEGLU_EXPERTS = """
    <domain: "test", opset_import: ["": 22]>
    Geglu (x, router, w1, b1, w2, b2) => (y) {
        zero = Constant<value_ints = [0]>()    one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()     end = Constant<value_ints = [65536]>()
        last = Constant<value_ints = [-1]>()
        best, chosen = TopK(router, two)
        shares = Softmax(best)
        nothing = Sub(router, router)
        mix = ScatterElements<axis = 1>(nothing, chosen, shares)
        products = Einsum<equation = "btd,end->bten">(x, w1)
        sums = Add(products, b1)
        gate = Slice(sums, zero, end, last, two)
        linear = Slice(sums, one, end, last, two)
        active = Gelu<approximate = "tanh">(gate)
        inner = Mul(active, linear)
        rows = Einsum<equation = "bten,edn->bted">(inner, w2)
        biased = Add(rows, b2)
        y = Einsum<equation = "bted,te->btd">(biased, mix)
    }"""


def spell_out_geglu(model, node, tensors):
    """No CPU kernel has this activation, so standard operators compute all experts densely."""
    if node.op_type == "QMoE":
        for weights, scales in (node.input[2:4], node.input[5:7]):
            levels = nibbles(numpy_helper.to_array(tensors[weights])) - np.float32(8)
            factors = numpy_helper.to_array(tensors[scales])
            values = levels * factors.repeat(attributes_of(node)["block_size"], -1)
            tensors[weights].CopyFrom(numpy_helper.from_array(values, weights))
    kept = (0, 1, 2, 4, 5, 7) if node.op_type == "QMoE" else range(6)
    inputs = [node.input[index] for index in kept]
    node.CopyFrom(helper.make_node("Geglu", inputs, node.output, domain="test"))
    if not model.functions:
        model.functions.append(onnx.parser.parse_function(GEGLU_EXPERTS))
        model.opset_import.append(helper.make_opsetid("test", 1))


def norms_before(node, tensors):
    """Takes the norms of queries and keys out of a GroupQueryAttention, as the CPU needs."""
    if node.op_type != "GroupQueryAttention" or len(node.input) < 16 or not node.input[14]:
        return []
    own = attributes_of(node)
    width = tensors[node.input[14]].dims[0]
    nodes = []

    def add(kind, *inputs, count=1, **attributes):
        names = [f"{node.name}/{len(nodes)}.{index}" for index in range(count)]
        nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names if count > 1 else names[0]

    if not node.input[1]:
        sizes = [width * own[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
        node.input[:3] = add(
            "Split", node.input[0], add("Constant", value_ints=sizes), count=3, axis=2
        )
    for part in (0, 1):
        heads = add("Reshape", node.input[part], add("Constant", value_ints=[0, 0, -1, width]))
        epsilon = own.get("qk_norm_epsilon", 1e-6)
        heads = add("SimplifiedLayerNormalization", heads, node.input[14 + part], epsilon=epsilon)
        node.input[part] = add("Reshape", heads, add("Constant", value_ints=[0, 0, -1]))
    del node.input[14:]
    return nodes


def open_reference(path):
    """The file in float32, with whole caches, and with experts in a form that the CPU takes."""
    model = onnx.load(path)
    is_for_cuda = any(graphs.is_fp16(value) for value in model.graph.input)
    graphs.widen(model)
    for name in ("sliding_window_cache", "accuracy_level"):
        drop_attribute(model, name)
    del model.graph.value_info[:]
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        for name in (
            (node.input[2], node.input[5]) if node.op_type == "QMoE" and is_for_cuda else ()
        ):
            raw = from_cutlass_order(numpy_helper.to_array(tensors[name]))
            tensors[name].CopyFrom(numpy_helper.from_array(raw, name))
        if attributes_of(node).get("activation_type") == b"geglu":
            spell_out_geglu(model, node, tensors)
    nodes = [own for node in model.graph.node for own in (*norms_before(node, tensors), node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return reference.open_session(model.SerializeToString(), threads=1)


class Reference:
    """Gives the logits after each token of one sequence, from a single run with no past."""

    def __init__(self, folder, head_size):
        self.head_size = head_size
        has_encoder = (folder / "encoder.onnx").exists()
        self.encoder = open_reference(folder / "encoder.onnx") if has_encoder else None
        self.decoder = open_reference(folder / ("decoder.onnx" if has_encoder else "model.onnx"))

    def _first_input(self, port, tokens):
        if port.name == "input_ids":
            return np.array([tokens], np.int32 if "int32" in port.type else np.int64)
        if port.name == "attention_mask":
            return np.ones((1, len(tokens)), np.int64)
        if port.name == "position_ids":
            return np.tile(np.arange(len(tokens)), (*port.shape[:-2], 1, 1))
        sizes = {"batch_size": 1, "kv_cache_dim": self.head_size}
        shape = [size if isinstance(size, int) else sizes.get(size, 0) for size in port.shape]
        return np.zeros(shape, np.float32)

    def logits(self, tokens, source=None):
        feed = {port.name: self._first_input(port, tokens) for port in self.decoder.get_inputs()}
        if self.encoder:
            names = [port.name for port in self.encoder.get_outputs() if "cross" in port.name]
            caches = self.encoder.run(names, {"audio_features": source[None]})
            for name, cache in zip(names, caches, strict=True):
                feed[name.replace("present", "past")] = cache
        return self.decoder.run(["logits"], feed)[0][0]
