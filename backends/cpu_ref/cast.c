/* Changing the type of elements. */
#include "backends/cpu_ref/support.h"
#include "base/os/locale.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct conversion {
    const gx_ref_call *call;
    const gx_tensor *output;
    bool saturates;
    const char *round_mode;
} conversion;

static double nearby_power_of_two(const conversion *how, double value) {
    double magnitude = fabsf((float)value);
    if (isnan(magnitude) || (!how->saturates && (magnitude < 0x1p-127 || magnitude > 0x1p127)))
        return NAN;
    magnitude = fmin(fmax(magnitude, 0x1p-127), 0x1p127);
    double below = ldexp(1, ilogb(magnitude));
    if (strcmp(how->round_mode, "down") == 0 || magnitude == below)
        return below;
    return strcmp(how->round_mode, "up") == 0 || magnitude >= 1.5 * below ? 2 * below : below;
}

static bool is_float8(gx_dtype type) {
    return gx_dtype_is_float(type) && gx_dtype_bits(type) == 8;
}

static void put_real(const conversion *how, int64_t position, double value) {
    gx_dtype type = how->output->type;
    if (gx_dtype_is_integer(type)) {
        int64_t whole = gx_element_integer(GX_F64, &value, 0);
        if (type == GX_U64 && value >= 0x1p63)
            whole = value < 0x1p64 ? (int64_t)(uint64_t)value : -1;
        gx_ref_set_integer(how->output, position, whole);
        return;
    }
    if (type == GX_F8E8M0)
        value = nearby_power_of_two(how, value);
    else if (is_float8(type) && how->saturates && fabs(value) > gx_dtype_highest(type))
        value = copysign(gx_dtype_highest(type), value);
    gx_ref_set_real(how->output, position, value);
}

static void put_number(const conversion *how, const gx_tensor *input, int64_t position) {
    gx_dtype type = how->output->type;
    if (gx_dtype_is_float(input->type) || is_float8(type) ||
        (input->type == GX_U64 && gx_dtype_is_float(type)))
        put_real(how, position, gx_ref_real(input, position));
    else
        gx_ref_set_integer(how->output, position, gx_ref_integer(input, position));
}

static const char *spell(gx_arena *arena, const gx_tensor *input, int64_t position) {
    if (input->type == GX_U64)
        return gx_arena_printf(arena, "%" PRIu64, (uint64_t)gx_ref_integer(input, position));
    if (!gx_dtype_is_float(input->type))
        return gx_arena_printf(arena, "%" PRId64, gx_ref_integer(input, position));
    double value = gx_ref_real(input, position);
    if (isnan(value))
        return "NaN";
    if (isinf(value))
        return value < 0 ? "-INF" : "INF";
    char *text = gx_arena_printf(arena, "%.8g", value);
    char *comma = strchr(text, ',');
    if (comma)
        *comma = '.'; /* the application's locale must not show */
    return text;
}

static gx_status put_text(const conversion *how, gx_string string, int64_t position) {
    char *text = gx_arena_alloc(how->call->arena, string.size + 1, 1);
    if (string.size > 0)
        memcpy(text, string.bytes, string.size);
    if (gx_dtype_is_integer(how->output->type)) {
        char *end = NULL;
        errno = 0;
        int64_t whole = how->output->type == GX_U64 ? (int64_t)strtoull(text, &end, 10)
                                                    : strtoll(text, &end, 10);
        gx_ref_set_integer(how->output, position, whole);
        if (errno == 0 && end != text && *end == '\0')
            return GX_OK;
    }
    double value = 0;
    if (!gx_parse_real(text, &value))
        return gx_fail(how->call->error, GX_FAULT, "the string '%.60s' is not a number", text);
    put_real(how, position, value);
    return GX_OK;
}

static gx_status run_cast(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    conversion how = {call, call->outputs, gx_node_int(call->node, "saturate", 1) != 0,
                      gx_node_string(call->node, "round_mode", "up")};
    int64_t count = gx_tensor_count(input);
    if (input->type == how.output->type) {
        gx_ref_copy(how.output, 0, input, 0, count);
        return GX_OK;
    }
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        if (input->type == GX_STRING) {
            GX_TRY(put_text(&how, ((const gx_string *)input->data)[i], i));
        } else if (how.output->type == GX_STRING) {
            const char *text = spell(call->arena, input, i);
            ((gx_string *)how.output->data)[i] = (gx_string){text, strlen(text)};
        } else {
            put_number(&how, input, i);
        }
    }
    return GX_OK;
}

static gx_status run_bitcast(const gx_ref_call *call) {
    const gx_tensor *output = call->outputs;
    memcpy(output->data, call->inputs[0]->data, gx_tensor_bytes(output));
    int64_t bools = output->type == GX_BOOL ? gx_tensor_count(output) : 0;
    for (int64_t i = 0; i < bools; i = gx_ref_next(call, i))
        gx_ref_set_integer(output, i, gx_ref_integer(output, i));
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Cast", run_cast},
    {"CastLike", run_cast},
    {"BitCast", run_bitcast},
};

const gx_ref_family gx_ref_cast = {"", ops, GX_COUNT(ops)};
