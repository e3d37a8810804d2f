"""What each operator declares, against the schemas of the installed onnx and onnxruntime."""

import collections
import itertools
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ROOT, assert_close, parse_model
from onnx import defs, helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

TABLES = {"": "standard", "ai.onnx.ml": "ml", "com.microsoft": "microsoft"}
NOT_SUPPORTED = {"ImageDecoder"}
TYPE_NAMES = {"TYPE_PROTO": "type", "SPARSE_TENSOR": "tensor"}


def pinned(package):
    requirements = (ROOT / "tests" / "requirements.txt").read_text()
    return re.search(rf"^{package}==([\d.]+)", requirements, re.M)[1]


def is_older(module):
    ours, theirs = (text.split(".")[:2] for text in (pinned(module.__name__), module.__version__))
    return list(map(int, theirs)) < list(map(int, ours))


needs_current_schemas = pytest.mark.skipif(
    is_older(onnx) or is_older(onnxruntime), reason="onnx or onnxruntime predates our tables"
)


def first_opsets():
    """(domain, name) -> the first opset that runs, from the page that test_operators writes."""
    first = {("", "Constant"): 1}
    tables = (ROOT / "docs" / "operators.md").read_text().split("--write`. -->")[1]
    for section in tables.split("\n## ")[1:]:
        domain = section.split()[0].removesuffix("ai.onnx")
        for name, since in re.findall(r"^\| (\w+) \| (\d+) \|", section, re.M):
            first[domain, name] = int(since)
    return {key: since for key, since in first.items() if key[0] in TABLES}


def supported_schemas():
    """(domain, name) -> {opset: the schema from that opset on}, over the opsets that run."""
    known = collections.defaultdict(dict)
    for schema in [*get_all_operator_schema(), *defs.get_all_schemas_with_history()]:
        known[schema.domain, schema.name][schema.since_version] = schema
    return {
        key: {max(since, first): known[key][since] for since in sorted(known[key])}
        for key, first in first_opsets().items()
    }


def lone_node(schema, opset, inputs, **attributes):
    names = [f"x{index}" for index in range(inputs)]
    outputs = [f"y{index}" for index in range(max(schema.min_output, 1))]
    node = helper.make_node(schema.name, names, outputs, domain=schema.domain, **attributes)
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in names]
    graph = helper.make_graph([node], "g", ports, [onnx.ValueInfoProto(name="y0")])
    imports = [helper.make_opsetid(*entry) for entry in ({"": 21} | {schema.domain: opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def takes_any_attribute(schema, opset):
    """No schema tells this, so the owner's checker is asked."""
    model = lone_node(schema, opset, schema.min_input, bogus=1)
    try:
        if isinstance(schema, defs.OpSchema):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = model.ir_version, {schema.domain: opset}
            onnx.checker.check_node(model.graph.node[0], context)
        else:
            onnxruntime.InferenceSession(model.SerializeToString())
    except Exception as error:
        return not re.search("Unrecognized attribute|deprecated", str(error))
    return True


def words_of(schema, opset):
    for name, attribute in schema.attributes.items():
        kind = TYPE_NAMES.get(attribute.type.name, attribute.type.name.lower())
        if name != "consumed_inputs":
            yield f"{name}:{kind}{'!' * attribute.required}"
    if takes_any_attribute(schema, opset):
        yield "*"


def declaration_of(versions):
    """An operator's attributes, in the notation of ir/schemas/schema.h."""
    opsets = list(versions)
    present = {opset: set(words_of(schema, opset)) for opset, schema in versions.items()}
    ends = dict(itertools.pairwise(opsets))
    words = []
    for word in sorted(set().union(*present.values())):
        for has, run in itertools.groupby(opsets, key=lambda opset: word in present[opset]):
            run = list(run)
            first = run[0] if run[0] != opsets[0] else ""
            last = ends[run[-1]] - 1 if run[-1] in ends else ""
            if has:
                words.append(f"{word}@{first}-{last}" if first or last else word)
    return " ".join(words)


def expected_table(domain):
    rows = sorted(item for item in supported_schemas().items() if item[0][0] == domain)
    return [(name, words) for (_, name), versions in rows if (words := declaration_of(versions))]


@needs_current_schemas
@pytest.mark.parametrize("domain", TABLES)
def test_the_table_of_attributes_is_that_of_the_schemas(domain):
    source = (ROOT / "ir" / "schemas" / f"{TABLES[domain]}.c").read_text()
    rows = re.findall(r'\{"(\w+)",\s*"([^"]*)"\}', re.sub(r'"\s+"', "", source))
    assert rows == expected_table(domain)


@needs_current_schemas
def test_onnx_has_no_operator_or_opset_that_we_lack(graphexec):
    theirs = {(schema.domain, schema.name) for schema in defs.get_all_schemas()}
    lacking = {name for domain, name in theirs - set(first_opsets()) if domain in TABLES}
    assert lacking == NOT_SUPPORTED
    newest = defs.onnx_opset_version()
    relu = "g (float[1] x) => (float[1] y) { y = Relu(x) }"
    graphexec.InferenceSession(parse_model(relu, opset=newest))
    with pytest.raises(graphexec.Error, match=f"opset {newest + 1} of ai.onnx is newer"):
        graphexec.InferenceSession(parse_model(relu, opset=newest + 1))


@needs_current_schemas
def test_the_manual_lists_each_operator_of_onnx_runtime_that_we_lack():
    page = (ROOT / "docs" / "operators.md").read_text()
    left = page.split("These are left:")[1].split("\n\n")[1]
    listed = {
        name for row in left.splitlines()[2:] for name in re.findall(r"\w+", row.split("|")[1])
    }
    theirs = {(schema.domain, schema.name) for schema in get_all_operator_schema()}
    lacking = {name for domain, name in theirs - set(first_opsets()) if domain in TABLES}
    assert {name for name in lacking - listed if not name.endswith("_TRT")} <= NOT_SUPPORTED
    assert not listed & {name for _, name in first_opsets()}


def complaint_about_inputs(graphexec, schema, opset, count):
    try:
        graphexec.InferenceSession(lone_node(schema, opset, count).SerializeToString())
    except graphexec.Error as error:
        return re.search(r"it has \d+ inputs", str(error))
    return None


@needs_current_schemas
def test_operators_take_the_inputs_of_their_schemas_and_no_more(graphexec):
    wrong = []
    for key, versions in supported_schemas().items():
        for opset, schema in versions.items() if key != ("", "Constant") else ():
            most = min(schema.max_input, 20)
            is_variadic = most < schema.max_input
            if complaint_about_inputs(graphexec, schema, opset, most) or not (
                is_variadic or complaint_about_inputs(graphexec, schema, opset, most + 1)
            ):
                wrong.append((*key, opset, most))
    assert wrong == []


def one_node(text, opset=21):
    domain = "com.microsoft" if "com.microsoft" in text else None
    return parse_model(f"g (float[1, 2] x) => (float[1, 2] y) {{ y = {text} }}", domain, opset)


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Relu <bogus = 3> (x)", 21, r"\(Relu\).*has no attribute 'bogus'"),
        ("Elu <alph = 3.0> (x)", 21, "has no attribute 'alph'"),
        ("Elu <alpha = 3> (x)", 21, "'alpha' has the type int, but must have float"),
        ("Softmax <axis = [0]> (x)", 21, "'axis' has the type ints, but must have int"),
        ("Softmax <axis = 0, axis = 1> (x)", 21, "'axis' is given twice"),
        ("Cast (x)", 21, "'to' must be given"),
        ("ReduceSum <axes = [0]> (x)", 13, "has no attribute 'axes' in opset 13"),
        ("ReduceMax <noop_with_empty_axes = 1> (x)", 17, "no attribute 'noop_with_empty_axes'"),
        ("Relu <consumed_inputs = [0]> (x)", 6, "has no attribute 'consumed_inputs'"),
        ("Constant <weight = 1.0> ()", 21, "has no attribute 'weight'"),
        ('com.microsoft.Gelu <approximate = "tanh"> (x)', 21, "has no attribute 'approximate'"),
    ],
)
def test_an_attribute_outside_the_schema_is_refused_by_name(graphexec, node, opset, message):
    with pytest.raises(graphexec.Error, match=message):
        graphexec.InferenceSession(one_node(node, opset))


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("Relu <__note = 3> (x)", 21, [0, 1]),
        ("Relu <consumed_inputs = [0]> (x)", 5, [0, 1]),
        ("Constant <__note = 3, value = float[1, 2] {4, 5}> ()", 21, [4, 5]),
        ("LayerNormalization <bogus = 3, epsilon = 0.0> (x, x)", 21, [1, 1]),
    ],
)
def test_what_onnx_runtime_passes_over_is_accepted(graphexec, node, opset, expected):
    session = graphexec.InferenceSession(one_node(node, opset))
    assert_close(session.run(None, {"x": np.float32([[-1, 1]])})[0], np.float32([expected]))


GROUPED = "com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1"
NOTHING = ', ""'


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        (f"{GROUPED}> (x{', x' * 11}{NOTHING * 4}, x)", 21, "query_seqlens"),
        ('StringNormalizer <locale = "tr_TR"> (x)', 21, "locale 'tr_TR'"),
        ("Dropout <ratio = 0.5> (x)", 6, "is_test"),
    ],
)
def test_what_would_change_a_result_is_refused_unless_honoured(graphexec, node, opset, message):
    with pytest.raises(graphexec.Error, match=message):
        graphexec.InferenceSession(one_node(node, opset)).run(None, {"x": np.float32([[-1, 1]])})
