/* Reading the host's graphs and tensors. */
#include "provider/provider.h"

OrtStatus *ep_list_nodes(ep_scratch *scratch, const OrtGraph *graph, ep_nodes *out) {
    const OrtApi *ort = scratch->ort;
    EP_TRY(ort->Graph_GetNumNodes(graph, &out->count));
    out->items = (const OrtNode **)ep_allocate(scratch, out->count, sizeof *out->items);
    return out->items ? ort->Graph_GetNodes(graph, out->items, out->count) : ep_no_memory(ort);
}

/* The host numbers its types as ONNX does only up to float4. */
static gx_dtype type_of(ONNXTensorElementDataType type) {
    return (int)type <= GX_F4E2M1 && (int)type != GX_STRING ? (gx_dtype)type : GX_NONE;
}

static OrtStatus *describe(const OrtApi *ort, const OrtValueInfo *info, ep_value *out) {
    *out = (ep_value){info, ""};
    if (!info)
        return NULL;
    EP_TRY(ort->GetValueInfoName(info, &out->name));
    const OrtTypeInfo *declared = NULL;
    ort->ReleaseStatus(ort->GetValueInfoTypeInfo(info, &declared)); /* it may have no type */
    ONNXType kind = ONNX_TYPE_UNKNOWN;
    if (declared)
        EP_TRY(ort->GetOnnxTypeFromTypeInfo(declared, &kind));
    if (kind != ONNX_TYPE_TENSOR)
        return NULL;
    ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    EP_TRY(ort->CastTypeInfoToTensorInfo(declared, &out->tensor));
    EP_TRY(ort->GetTensorElementType(out->tensor, &type));
    EP_TRY(ort->GetDimensionsCount(out->tensor, &out->rank));
    out->type = out->rank <= EP_MAX_RANK ? type_of(type) : GX_NONE;
    return NULL;
}

OrtStatus *ep_list_values(ep_scratch *scratch, const OrtNode *node, ep_side side, ep_values *out) {
    const OrtApi *ort = scratch->ort;
    const struct {
        OrtStatus *(*count)(const OrtNode *, size_t *);
        OrtStatus *(*list)(const OrtNode *, const OrtValueInfo **, size_t);
    } calls[] = {[EP_INPUTS] = {ort->Node_GetNumInputs, ort->Node_GetInputs},
                 [EP_OUTPUTS] = {ort->Node_GetNumOutputs, ort->Node_GetOutputs},
                 [EP_CAPTURES] = {ort->Node_GetNumImplicitInputs, ort->Node_GetImplicitInputs}};
    size_t count = 0;
    *out = (ep_values){0};
    EP_TRY(calls[side].count(node, &count));
    const OrtValueInfo **infos = (const OrtValueInfo **)ep_allocate(scratch, count, sizeof *infos);
    out->items = ep_allocate(scratch, count, sizeof *out->items);
    if (!infos || !out->items)
        return ep_no_memory(ort);
    EP_TRY(calls[side].list(node, infos, count));
    for (; out->count < count; out->count++)
        EP_TRY(describe(ort, infos[out->count], &out->items[out->count]));
    return NULL;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const ep_value *)left)->name, ((const ep_value *)right)->name);
}

void ep_keep_distinct(ep_values *values) {
    if (values->count > 1)
        qsort(values->items, values->count, sizeof *values->items, by_name);
    size_t kept = 0;
    for (size_t index = 0; index < values->count; index++) {
        const ep_value *value = &values->items[index];
        if (value->info && (kept == 0 || by_name(value, &values->items[kept - 1]) != 0))
            values->items[kept++] = *value;
    }
    values->count = kept;
}

static OrtStatus *read_shape(const OrtApi *ort, const OrtTensorTypeAndShapeInfo *info,
                             int64_t *shape, gx_tensor *out) {
    ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    EP_TRY(ort->GetTensorElementType(info, &type));
    EP_TRY(ort->GetDimensionsCount(info, &out->rank));
    out->type = type_of(type);
    out->shape = shape;
    if (out->type == GX_NONE || out->rank > EP_MAX_RANK)
        return ep_fail(ort, ORT_NOT_IMPLEMENTED,
                       "graphexec: a tensor of type %d and rank %zu is not supported", (int)type,
                       out->rank);
    return ort->GetDimensions(info, shape, out->rank);
}

OrtStatus *ep_view(const OrtApi *ort, const OrtValue *value, int64_t *shape, gx_tensor *out) {
    *out = (gx_tensor){0};
    OrtTensorTypeAndShapeInfo *info = NULL;
    EP_TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = read_shape(ort, info, shape, out);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return status ? status : ort->GetTensorData(value, (const void **)&out->data);
}
