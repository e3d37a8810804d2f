/* Pack and Unpack, one bit at a time, and DequantizePacked. */
#include "backends/cpu_ref/support.h"
#include "base/gguf_blocks.h"

/* The codes of a row, in groups that are each one number in the row's stream of bits. */
typedef struct stream {
    const gx_tensor *codes;
    const gx_tensor *words;
    size_t axis;
    int64_t stride;
    int64_t radix;
    int64_t group_size;
    int64_t group_bits;
} stream;

static stream stream_of(const gx_node *node, const gx_tensor *codes, const gx_tensor *words) {
    stream form = {codes, words, gx_ref_axis(gx_node_int(node, "axis", -1), codes->rank)};
    form.stride = gx_ref_span(codes, form.axis + 1, codes->rank);
    int64_t bits = gx_node_int(node, "bits", 0);
    form.radix = bits ? INT64_C(1) << bits : gx_node_int(node, "radix", 0);
    form.group_size = bits ? 1 : gx_node_int(node, "group_size", 1);
    int64_t highest = 0;
    for (int64_t digit = 0; digit < form.group_size; digit++)
        highest = highest * form.radix + (form.radix - 1);
    for (; highest > 0; highest /= 2)
        form.group_bits++;
    return form;
}

static int64_t position_in(const stream *form, const gx_tensor *tensor, int64_t row, int64_t step) {
    return (row / form->stride * tensor->shape[form->axis] + step) * form->stride +
           row % form->stride;
}

static void pack_group(const stream *form, int64_t row, int64_t group) {
    int64_t first = group * form->group_size;
    int64_t word_bits = (int64_t)gx_dtype_bits(form->words->type);
    uint64_t number = 0;
    for (int64_t step = gx_min(first + form->group_size, form->codes->shape[form->axis]);
         step-- > first;)
        number = number * (uint64_t)form->radix +
                 (uint64_t)gx_ref_integer(form->codes, position_in(form, form->codes, row, step));
    for (int64_t bit = 0; bit < form->group_bits; bit++) {
        int64_t place = group * form->group_bits + bit;
        int64_t word = position_in(form, form->words, row, place / word_bits);
        int64_t own = (int64_t)(number >> bit & 1) << place % word_bits;
        gx_ref_set_integer(form->words, word, gx_ref_integer(form->words, word) | own);
    }
}

static void unpack_group(const stream *form, int64_t row, int64_t group) {
    int64_t first = group * form->group_size;
    int64_t end = gx_min(first + form->group_size, form->codes->shape[form->axis]);
    int64_t word_bits = (int64_t)gx_dtype_bits(form->words->type);
    int64_t number = 0;
    for (int64_t bit = 0; bit < form->group_bits; bit++) {
        int64_t place = group * form->group_bits + bit;
        int64_t word = position_in(form, form->words, row, place / word_bits);
        number |= (gx_ref_integer(form->words, word) >> place % word_bits & 1) << bit;
    }
    for (int64_t step = first; step < end; step++, number /= form->radix)
        gx_ref_set_integer(form->codes, position_in(form, form->codes, row, step),
                           number % form->radix);
}

static gx_status for_each_group(const gx_ref_call *call, stream form,
                                void (*visit)(const stream *form, int64_t row, int64_t group)) {
    int64_t rows = gx_ref_span(form.codes, 0, form.axis) * form.stride;
    int64_t groups = gx_ceil_div(form.codes->shape[form.axis], form.group_size);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t group = 0; group < groups; group++) {
            gx_ref_spend(call, form.group_bits);
            visit(&form, row, group);
        }
    }
    return GX_OK;
}

static gx_status run_pack(const gx_ref_call *call) {
    gx_ref_clear(call->outputs);
    return for_each_group(call, stream_of(call->node, call->inputs[0], call->outputs), pack_group);
}

static gx_status run_unpack(const gx_ref_call *call) {
    return for_each_group(call, stream_of(call->node, call->outputs, call->inputs[0]),
                          unpack_group);
}

static gx_status run_dequantize_packed(const gx_ref_call *call) {
    const gx_gguf_format *format = gx_gguf_format_named(gx_node_string(call->node, "format", ""));
    const uint8_t *blocks = call->inputs[0]->data;
    int64_t count = gx_tensor_count(call->outputs) / format->values;
    for (int64_t block = 0; block < count; block++) {
        gx_ref_spend(call, format->values);
        for (int index = 0; index < format->values; index++)
            gx_ref_set_real(call->outputs, block * format->values + index,
                            format->value_at(blocks + block * format->bytes, index));
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Pack", run_pack},
    {"Unpack", run_unpack},
    {"DequantizePacked", run_dequantize_packed},
};

const gx_ref_family gx_ref_packing = {"", ops, GX_COUNT(ops)};
