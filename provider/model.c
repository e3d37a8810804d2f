/* A piece of the host's graph as an ONNX model. Its weights go to the loader beside the message, so
 * they are copied once and may be of any size. */
#include "provider/provider.h"
#include "provider/wire.h"

/* The numbers of ONNX's fields. */
/* clang-format off */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8 };
enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_OP = 4, NODE_ATTRIBUTE = 5,
       NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_FLOAT = 2, ATTRIBUTE_INT = 3, ATTRIBUTE_STRING = 4,
       ATTRIBUTE_TENSOR = 5, ATTRIBUTE_FLOATS = 7, ATTRIBUTE_INTS = 8, ATTRIBUTE_STRINGS = 9,
       ATTRIBUTE_KIND = 20 };
enum { PORT_NAME = 1, PORT_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2,
       SHAPE_DIM = 1, DIM_SIZE = 1, DIM_NAME = 2 };
enum { TENSOR_DIM = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9 };
/* clang-format on */

/* ONNX's number for each kind of attribute, and the field that holds it. */
static const struct {
    int kind;
    int field;
} attribute_forms[] = {
    [ORT_OP_ATTR_FLOAT] = {1, ATTRIBUTE_FLOAT},    [ORT_OP_ATTR_INT] = {2, ATTRIBUTE_INT},
    [ORT_OP_ATTR_STRING] = {3, ATTRIBUTE_STRING},  [ORT_OP_ATTR_TENSOR] = {4, ATTRIBUTE_TENSOR},
    [ORT_OP_ATTR_FLOATS] = {6, ATTRIBUTE_FLOATS},  [ORT_OP_ATTR_INTS] = {7, ATTRIBUTE_INTS},
    [ORT_OP_ATTR_STRINGS] = {8, ATTRIBUTE_STRINGS}};

typedef struct writer {
    const OrtApi *ort;
    ep_scratch *scratch;
    ep_wire wire;
} writer;

static void put_type_and_dims(ep_wire *wire, const gx_tensor *tensor) {
    ep_put_integer(wire, TENSOR_TYPE, tensor->type);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        ep_put_integer(wire, TENSOR_DIM, tensor->shape[axis]);
}

static OrtStatus *put_tensor(writer *out, const OrtValue *value) {
    int64_t shape[EP_MAX_RANK];
    gx_tensor tensor;
    size_t size = 0;
    EP_TRY(ep_view(out->ort, value, shape, &tensor));
    EP_TRY(out->ort->GetTensorSizeInBytes(value, &size));
    size_t begun = ep_begin(&out->wire, ATTRIBUTE_TENSOR);
    put_type_and_dims(&out->wire, &tensor);
    ep_put_bytes(&out->wire, TENSOR_DATA, tensor.data, size);
    ep_end(&out->wire, begun);
    return NULL;
}

static OrtStatus *put_tensor_attribute(writer *out, const OrtOpAttr *attribute) {
    OrtValue *value = NULL;
    EP_TRY(out->ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
    OrtStatus *status = put_tensor(out, value);
    out->ort->ReleaseValue(value);
    return status;
}

static OrtStatus *put_plain_attribute(writer *out, const OrtOpAttr *attribute, OrtOpAttrType type) {
    const OrtApi *ort = out->ort;
    size_t size = 0;
    ort->ReleaseStatus(ort->ReadOpAttr(attribute, type, NULL, 0, &size)); /* fails, with the size */
    void *data = ep_allocate(out->scratch, size + 1, 1);
    if (!data)
        return ep_no_memory(ort);
    EP_TRY(ort->ReadOpAttr(attribute, type, data, size, &size));
    int field = attribute_forms[type].field;
    if (type == ORT_OP_ATTR_STRING)
        ep_put_bytes(&out->wire, field, data, size);
    else if (type == ORT_OP_ATTR_STRINGS)
        for (size_t at = 0; at < size; at += strlen((const char *)data + at) + 1)
            ep_put_text(&out->wire, field, (const char *)data + at);
    else if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS)
        for (size_t index = 0; index < size / sizeof(int64_t); index++)
            ep_put_integer(&out->wire, field, ((const int64_t *)data)[index]);
    else
        for (size_t index = 0; index < size / sizeof(float); index++)
            ep_put_float(&out->wire, field, ((const float *)data)[index]);
    return NULL;
}

static OrtStatus *put_attribute(writer *out, const OrtOpAttr *attribute) {
    const char *name = NULL;
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
    EP_TRY(out->ort->OpAttr_GetName(attribute, &name));
    EP_TRY(out->ort->OpAttr_GetType(attribute, &type));
    if (type >= sizeof attribute_forms / sizeof *attribute_forms || !attribute_forms[type].kind)
        return ep_fail(out->ort, ORT_NOT_IMPLEMENTED,
                       "its attribute '%s' is no number, text or tensor", name);
    size_t begun = ep_begin(&out->wire, NODE_ATTRIBUTE);
    ep_put_text(&out->wire, ATTRIBUTE_NAME, name);
    ep_put_integer(&out->wire, ATTRIBUTE_KIND, attribute_forms[type].kind);
    EP_TRY(type == ORT_OP_ATTR_TENSOR ? put_tensor_attribute(out, attribute)
                                      : put_plain_attribute(out, attribute, type));
    ep_end(&out->wire, begun);
    return NULL;
}

static OrtStatus *put_attributes(writer *out, const OrtNode *node) {
    size_t count = 0;
    EP_TRY(out->ort->Node_GetNumAttributes(node, &count));
    const OrtOpAttr **attributes =
        (const OrtOpAttr **)ep_allocate(out->scratch, count, sizeof *attributes);
    if (!attributes)
        return ep_no_memory(out->ort);
    EP_TRY(out->ort->Node_GetAttributes(node, attributes, count));
    for (size_t index = 0; index < count; index++)
        EP_TRY(put_attribute(out, attributes[index]));
    return NULL;
}

static OrtStatus *put_names(writer *out, int field, const OrtNode *node, ep_side side) {
    ep_values values;
    EP_TRY(ep_list_values(out->scratch, node, side, &values));
    for (size_t index = 0; index < values.count; index++)
        ep_put_text(&out->wire, field, values.items[index].name);
    return NULL;
}

static OrtStatus *put_node(writer *out, const OrtNode *node) {
    const char *name = NULL;
    const char *op = NULL;
    const char *domain = NULL;
    EP_TRY(out->ort->Node_GetName(node, &name));
    EP_TRY(out->ort->Node_GetOperatorType(node, &op));
    EP_TRY(out->ort->Node_GetDomain(node, &domain));
    size_t begun = ep_begin(&out->wire, GRAPH_NODE);
    ep_put_text(&out->wire, NODE_NAME, name);
    ep_put_text(&out->wire, NODE_OP, op);
    ep_put_text(&out->wire, NODE_DOMAIN, domain);
    EP_TRY(put_names(out, NODE_INPUT, node, EP_INPUTS));
    EP_TRY(put_names(out, NODE_OUTPUT, node, EP_OUTPUTS));
    EP_TRY(put_attributes(out, node));
    ep_end(&out->wire, begun);
    return NULL;
}

static OrtStatus *put_shape(writer *out, const ep_value *value) {
    int64_t sizes[EP_MAX_RANK];
    const char *names[EP_MAX_RANK] = {0};
    EP_TRY(out->ort->GetDimensions(value->tensor, sizes, value->rank));
    EP_TRY(out->ort->GetSymbolicDimensions(value->tensor, names, value->rank));
    size_t shape = ep_begin(&out->wire, TYPE_SHAPE);
    for (size_t axis = 0; axis < value->rank; axis++) {
        size_t dim = ep_begin(&out->wire, SHAPE_DIM);
        if (sizes[axis] >= 0)
            ep_put_integer(&out->wire, DIM_SIZE, sizes[axis]);
        else if (names[axis])
            ep_put_text(&out->wire, DIM_NAME, names[axis]);
        ep_end(&out->wire, dim);
    }
    ep_end(&out->wire, shape);
    return NULL;
}

static OrtStatus *put_ports(writer *out, int field, ep_values values) {
    for (const ep_value *value = values.items; value < values.items + values.count; value++) {
        size_t port = ep_begin(&out->wire, field);
        ep_put_text(&out->wire, PORT_NAME, value->name);
        size_t type = ep_begin(&out->wire, PORT_TYPE);
        size_t tensor = ep_begin(&out->wire, TYPE_TENSOR);
        ep_put_integer(&out->wire, TYPE_ELEMENT, value->type);
        if (value->rank > 0)
            EP_TRY(put_shape(out, value));
        ep_end(&out->wire, tensor);
        ep_end(&out->wire, type);
        ep_end(&out->wire, port);
    }
    return NULL;
}

static OrtStatus *put_constant(writer *out, const ep_value *value, gx_initializer *given) {
    const OrtValue *held = NULL;
    int64_t *shape = ep_allocate(out->scratch, EP_MAX_RANK, sizeof *shape);
    if (!shape)
        return ep_no_memory(out->ort);
    EP_TRY(out->ort->ValueInfo_GetInitializerValue(value->info, &held));
    if (!held || ep_gpu_of(out->ort, held) != EP_ON_HOST)
        return ep_fail(out->ort, ORT_NOT_IMPLEMENTED,
                       "graphexec: the initializer '%s' is not in the host's memory", value->name);
    EP_TRY(ep_view(out->ort, held, shape, &given->tensor));
    given->name = value->name;
    size_t begun = ep_begin(&out->wire, GRAPH_INITIALIZER);
    ep_put_text(&out->wire, TENSOR_NAME, value->name);
    put_type_and_dims(&out->wire, &given->tensor);
    ep_end(&out->wire, begun);
    return NULL;
}

static OrtStatus *put_versions(writer *out, const OrtGraph *graph) {
    int64_t ir_version = 0;
    size_t count = 0;
    EP_TRY(out->ort->Graph_GetOnnxIRVersion(graph, &ir_version));
    EP_TRY(out->ort->Graph_GetNumOperatorSets(graph, &count));
    const char **domains = (const char **)ep_allocate(out->scratch, count, sizeof *domains);
    int64_t *versions = ep_allocate(out->scratch, count, sizeof *versions);
    if (!domains || !versions)
        return ep_no_memory(out->ort);
    EP_TRY(out->ort->Graph_GetOperatorSets(graph, domains, versions, count));
    ep_put_integer(&out->wire, MODEL_IR_VERSION, ir_version);
    for (size_t index = 0; index < count; index++) {
        size_t begun = ep_begin(&out->wire, MODEL_OPSET);
        ep_put_text(&out->wire, OPSET_DOMAIN, domains[index]);
        ep_put_integer(&out->wire, OPSET_VERSION, versions[index]);
        ep_end(&out->wire, begun);
    }
    return NULL;
}

static OrtStatus *write_and_load(writer *out, const ep_piece *piece, gx_model **model) {
    gx_initializer *weights = ep_allocate(out->scratch, piece->constants.count, sizeof *weights);
    if (!weights)
        return ep_no_memory(out->ort);
    EP_TRY(put_versions(out, piece->graph));
    size_t graph = ep_begin(&out->wire, MODEL_GRAPH);
    for (size_t index = 0; index < piece->nodes.count; index++)
        EP_TRY(put_node(out, piece->nodes.items[index]));
    for (size_t index = 0; index < piece->constants.count; index++)
        EP_TRY(put_constant(out, &piece->constants.items[index], &weights[index]));
    EP_TRY(put_ports(out, GRAPH_INPUT, piece->inputs));
    EP_TRY(put_ports(out, GRAPH_OUTPUT, piece->outputs));
    ep_end(&out->wire, graph);
    if (out->wire.has_failed)
        return ep_no_memory(out->ort);
    gx_load_options options = {.size = sizeof options,
                               .initializers = weights,
                               .initializer_count = piece->constants.count};
    gx_error error;
    gx_status status =
        gx_model_load_memory(out->wire.bytes, out->wire.size, &options, model, &error);
    return ep_status(out->ort, status, &error);
}

OrtStatus *ep_load(ep_scratch *scratch, const ep_piece *piece, gx_model **out) {
    writer message = {scratch->ort, scratch};
    *out = NULL;
    OrtStatus *status = write_and_load(&message, piece, out);
    free(message.wire.bytes);
    return status;
}
