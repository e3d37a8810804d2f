#include "backends/cpu/geometry.h"

#include "backends/cpu/access.h"
#include "base/dtype.h"
#include "ir/analysis/reads.h"

/* The mask holds where constant + place * places[side] + taps . (the tap's digits) >= 0. */
typedef struct bound {
    const gx_cpu_node *constant;
    size_t side;
    int64_t place;
    int64_t taps[GX_CPU_SIDES];
} bound;

typedef struct digit {
    const gx_cpu_node *extent;
    const gx_cpu_node *stride;
} digit;

struct gx_cpu_image {
    size_t slot;
    int64_t element_bytes;
    const gx_cpu_node *origin;
    digit places[GX_CPU_SIDES];
    digit taps[GX_CPU_SIDES];
    GX_ARRAY(bound) bounds;
};

/* ---- Compiling ---- */

typedef struct analysis {
    gx_cpu_builder *build;
    gx_axis places[GX_CPU_SIDES];
    gx_axis taps[GX_CPU_SIDES];
    gx_axis channel;
    gx_cpu_image *image;
} analysis;

static const gx_expr *split_into_digits(gx_algebra *algebra, const gx_expr *element, gx_axis whole,
                                        gx_axis *digits) {
    for (size_t i = 0; i < GX_CPU_SIDES; i++) {
        const gx_dim *period = i + 1 < GX_CPU_SIDES ? gx_cpu_period(algebra, element, whole) : NULL;
        digits[i] = period ? gx_axis_new(algebra, period) : whole;
        gx_axis rest = gx_axis_new(algebra, period ? gx_dim_div(algebra, whole.extent, period)
                                                   : gx_dim_constant(algebra, 1));
        if (period)
            element = gx_expr_at(
                algebra, element, whole.index,
                gx_dim_add(algebra, gx_dim_mul(algebra, rest.index, period), digits[i].index));
        whole = rest;
    }
    return element;
}

static bool take_constant(gx_algebra *algebra, const gx_dim **dim, gx_axis axis, int64_t *out) {
    const gx_dim *stride = gx_dim_take_stride(algebra, dim, axis.index);
    return stride && gx_dim_is_constant(stride, out);
}

static const gx_cpu_node *node_of(const analysis *look, const gx_dim *dim) {
    return gx_cpu_index_node(look->build, dim, (gx_cpu_scope){0});
}

static bool add_bounds(const analysis *look, const gx_expr *mask) {
    gx_algebra *algebra = look->build->algebra;
    if (mask->op == GX_EXPR_AND)
        return add_bounds(look, mask->operands[0]) && add_bounds(look, mask->operands[1]);
    if (mask->op != GX_EXPR_NOT_NEGATIVE || gx_dim_uses(algebra, mask->dim, look->channel.index))
        return false;
    const gx_dim *rest = mask->dim;
    bound found = {.side = GX_CPU_SIDES - 1}; /* one on taps alone leaves out whole lines */
    for (size_t side = 0; side < GX_CPU_SIDES; side++) {
        int64_t factor = 0;
        if (!take_constant(algebra, &rest, look->places[side], &factor) ||
            !take_constant(algebra, &rest, look->taps[side], &found.taps[side]) ||
            (factor != 0 && found.place != 0))
            return false;
        found.side = factor != 0 ? side : found.side;
        found.place += factor;
    }
    found.constant = node_of(look, rest);
    GX_PUSH(look->build->arena, look->image->bounds, found);
    return true;
}

static bool take_digits(const analysis *look, const gx_dim **offset, const gx_axis *axes,
                        digit *out) {
    for (size_t i = 0; i < GX_CPU_SIDES; i++) {
        const gx_dim *stride = gx_dim_take_stride(look->build->algebra, offset, axes[i].index);
        if (!stride)
            return false;
        out[i] = (digit){node_of(look, axes[i].extent), node_of(look, stride)};
    }
    return true;
}

const gx_cpu_image *gx_cpu_compile_image(gx_cpu_builder *build, const gx_expr *element, gx_axis row,
                                         gx_axis tap, gx_axis channel) {
    gx_algebra *algebra = build->algebra;
    analysis look = {build, .channel = channel, .image = GX_NEW(build->arena, gx_cpu_image)};
    int64_t taps = 0;
    if (!gx_dim_is_constant(tap.extent, &taps) || taps > GX_CPU_MOST_TAPS)
        return NULL;
    element = split_into_digits(algebra, element, tap, look.taps);
    element = split_into_digits(algebra, element, row, look.places);
    bool is_padded = element->op == GX_EXPR_BRANCH && element->operands[2]->op == GX_EXPR_CONSTANT;
    const gx_expr *read = is_padded ? element->operands[1] : element;
    if (read->op != GX_EXPR_READ || gx_dtype_bits(read->stored) < 8 ||
        gx_reads_of(algebra, element).count != 1)
        return NULL;
    const gx_dim *offset = read->dim;
    int64_t step = 0;
    if (!take_constant(algebra, &offset, channel, &step) || step != 1 ||
        !take_digits(&look, &offset, look.places, look.image->places) ||
        !take_digits(&look, &offset, look.taps, look.image->taps) ||
        (is_padded && !add_bounds(&look, element->operands[0])))
        return NULL;
    look.image->slot = read->slot;
    look.image->element_bytes = (int64_t)gx_dtype_bits(read->stored) / 8;
    look.image->origin = node_of(&look, offset);
    return look.image;
}

/* ---- For a task ---- */

/* Narrows a range to where constant + factor * value >= 0. */
static void narrow(gx_cpu_range *range, int64_t constant, int64_t factor) {
    if (factor > 0 && constant < 0)
        range->first = gx_max(range->first, gx_ceil_div(-constant, factor));
    else if (factor <= 0 && constant < 0)
        range->end = 0;
    else if (factor < 0)
        range->end = gx_min(range->end, constant / -factor + 1);
}

static void find_taps(gx_cpu_worker *worker, const gx_cpu_image *image, gx_cpu_geometry *out) {
    int64_t digits[GX_CPU_SIDES] = {0};
    for (gx_cpu_tap *tap = out->taps; tap < out->taps + out->tap_count; tap++) {
        tap->offset = 0;
        for (size_t i = 0; i < GX_CPU_SIDES; i++) {
            tap->offset += digits[i] * out->sides[i].tap_stride;
            tap->places[i] = (gx_cpu_range){0, out->sides[i].places};
        }
        for (size_t number = 0; number < image->bounds.count; number++) {
            const bound *own = &image->bounds.items[number];
            int64_t constant = gx_cpu_index(worker, own->constant);
            for (size_t i = 0; i < GX_CPU_SIDES; i++)
                constant += own->taps[i] * digits[i];
            narrow(&tap->places[own->side], constant, own->place);
        }
        for (size_t i = 0; i < GX_CPU_SIDES && ++digits[i] == out->sides[i].taps; i++)
            digits[i] = 0;
    }
}

static void find_pixels(gx_cpu_worker *worker, const gx_cpu_image *image, size_t number,
                        gx_cpu_image_side *side) {
    if (side->tap_stride <= 0 || side->stride <= 0 || side->stride % side->tap_stride != 0)
        return;
    int64_t step = side->stride / side->tap_stride;
    side->pixels = (gx_cpu_range){0, step * (side->places - 1) + side->taps};
    for (size_t i = 0; i < image->bounds.count; i++) {
        const bound *own = &image->bounds.items[i];
        int64_t place = own->side == number ? own->place : 0;
        int64_t tap = own->taps[number];
        if (place == 0 && tap == 0)
            continue;
        for (size_t other = 0; other < GX_CPU_SIDES; other++)
            if (other != number && own->taps[other] != 0)
                return;
        if (place != step * tap)
            return;
        narrow(&side->pixels, gx_cpu_index(worker, own->constant), tap);
    }
    side->step = step;
}

void gx_cpu_find_geometry(gx_cpu_worker *worker, const gx_cpu_image *image, int64_t channel,
                          const void *padding, gx_cpu_geometry *out) {
    int64_t bytes = image->element_bytes;
    out->data = gx_cpu_span_bytes(worker->launch->spans[image->slot]);
    out->origin = (gx_cpu_index(worker, image->origin) + channel) * bytes;
    out->padding = padding;
    out->tap_count = 1;
    for (size_t i = 0; i < GX_CPU_SIDES; i++) {
        out->sides[i] = (gx_cpu_image_side){gx_cpu_index(worker, image->places[i].extent),
                                            gx_cpu_index(worker, image->places[i].stride) * bytes,
                                            gx_cpu_index(worker, image->taps[i].extent),
                                            gx_cpu_index(worker, image->taps[i].stride) * bytes};
        out->tap_count *= out->sides[i].taps;
        find_pixels(worker, image, i, &out->sides[i]);
    }
    find_taps(worker, image, out);
}

gx_cpu_line gx_cpu_line_at(const gx_cpu_geometry *geometry, gx_cpu_range rows) {
    gx_cpu_line line = {0};
    int64_t rest = rows.first;
    for (size_t i = 0; i < GX_CPU_SIDES && rest > 0; i++) {
        line.places[i] = rest % geometry->sides[i].places;
        rest /= geometry->sides[i].places;
    }
    line.count = gx_min(gx_cpu_count_of(rows), geometry->sides[0].places - line.places[0]);
    return line;
}

int64_t gx_cpu_line_offset(const gx_cpu_geometry *geometry, gx_cpu_line line, size_t skipped) {
    int64_t offset = geometry->origin;
    for (size_t i = skipped; i < GX_CPU_SIDES; i++)
        offset += line.places[i] * geometry->sides[i].stride;
    return offset;
}

bool gx_cpu_tap_meets(const gx_cpu_tap *tap, gx_cpu_line line) {
    bool meets = true;
    for (size_t i = 1; i < GX_CPU_SIDES; i++)
        meets &= line.places[i] >= tap->places[i].first && line.places[i] < tap->places[i].end;
    return meets;
}

void gx_cpu_point_along(const gx_cpu_geometry *geometry, int64_t offset, int64_t stride,
                        gx_cpu_range wanted, gx_cpu_range real, const void **starts) {
    const char *data = geometry->data;
    const void *padding = geometry->padding;
    int64_t at = wanted.first;
    for (int64_t end = gx_min(real.first, wanted.end); at < end; at++)
        *starts++ = padding;
    for (int64_t end = gx_min(real.end, wanted.end); at < end; at++)
        *starts++ = data + (offset + at * stride);
    for (; at < wanted.end; at++)
        *starts++ = padding;
}

void gx_cpu_point_at_taps(const gx_cpu_geometry *geometry, gx_cpu_range rows, gx_cpu_range taps,
                          const void **starts, int64_t pitch) {
    while (rows.first < rows.end) {
        gx_cpu_line line = gx_cpu_line_at(geometry, rows);
        gx_cpu_range wanted = {line.places[0], line.places[0] + line.count};
        int64_t offset = gx_cpu_line_offset(geometry, line, 1);
        for (int64_t number = taps.first; number < taps.end; number++) {
            const gx_cpu_tap *tap = &geometry->taps[number];
            gx_cpu_point_along(geometry, offset + tap->offset, geometry->sides[0].stride, wanted,
                               gx_cpu_tap_meets(tap, line) ? tap->places[0] : (gx_cpu_range){0},
                               starts + (number - taps.first) * pitch);
        }
        starts += line.count;
        rows.first += line.count;
    }
}
