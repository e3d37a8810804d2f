/* Between buffers and lanes. */
#include "backends/cpu/lanes.h"
#include "base/checked.h"
#include "base/dtype.h"

/* ---- Element by element, for types that no loop takes ---- */

static void load_row(const gx_cpu_place *from, void *lanes, int64_t row, int64_t length) {
    const gx_cpu_place own = *from;
    gx_dtype type = gx_computing_type(own.stored);
    if (own.stored == GX_U4 || own.stored == GX_I4) {
        int32_t sign = own.stored == GX_I4 ? 8 : 0;
        for (int64_t lane = 0; lane < length; lane++) {
            uint64_t offset = (uint64_t)gx_cpu_offset_at(&own, row, lane);
            int32_t code = ((uint8_t *)own.data)[offset / 2] >> (offset % 2 * 4) & 15;
            ((int32_t *)lanes)[lane] = (code ^ sign) - sign;
        }
    } else if (own.stored == GX_U32 && gx_cpu_is_strided(&own) && own.offsets.step == 1) {
        const uint32_t *restrict first = (uint32_t *)own.data + gx_cpu_offset_at(&own, row, 0);
        for (int64_t lane = 0; lane < length; lane++)
            ((int64_t *)lanes)[lane] = first[lane];
    } else if (own.stored == GX_U32) {
        for (int64_t lane = 0; lane < length; lane++)
            ((int64_t *)lanes)[lane] = ((uint32_t *)own.data)[gx_cpu_offset_at(&own, row, lane)];
    } else if (type == GX_F32) {
        for (int64_t lane = 0; lane < length; lane++)
            ((float *)lanes)[lane] =
                (float)gx_element_real(own.stored, own.data, gx_cpu_offset_at(&own, row, lane));
    } else {
        for (int64_t lane = 0; lane < length; lane++) {
            int64_t value =
                gx_element_integer(own.stored, own.data, gx_cpu_offset_at(&own, row, lane));
            gx_cpu_set_lane(type, lanes, lane, (gx_cpu_number){.integer = value});
        }
    }
}

static void put_row(const gx_cpu_place *to, gx_cpu_grid from, int64_t row, int64_t length) {
    const gx_cpu_place own = *to;
    gx_dtype type = gx_computing_type(own.stored);
    for (int64_t lane = 0; lane < length; lane++) {
        int64_t offset = gx_cpu_offset_at(&own, row, lane);
        int64_t position = gx_cpu_position(from, row, lane);
        if (type == GX_F32)
            gx_element_set_real(own.stored, own.data, offset, ((float *)from.data)[position]);
        else
            gx_element_set_integer(own.stored, own.data, offset,
                                   gx_cpu_lane(type, from.data, position).integer);
    }
}

/* ---- By the loops ---- */

static gx_cpu_place place_of(gx_cpu_grid lanes) {
    return (gx_cpu_place){lanes.data, .offsets = {NULL, lanes.step, lanes.pitch}};
}

static gx_cpu_grid grid_of(const gx_cpu_place *place, size_t bytes) {
    return (gx_cpu_grid){(char *)place->data + (size_t)place->first * bytes, place->offsets.step,
                         place->offsets.pitch};
}

static gx_cpu_loop loop_for(const gx_cpu_loop *table, gx_dtype stored) {
    return stored < GX_CPU_TYPE_COUNT ? table[stored] : NULL;
}

/* Narrow elements that are not neighbours are moved as they are, by way of a tile of their own. */
static bool is_staged(const gx_cpu_place *place, gx_cpu_shape shape) {
    bool is_apart = !gx_cpu_is_strided(place) ||
                    (place->offsets.step != 1 && shape.length * shape.height > GX_CPU_VECTOR);
    return is_apart && gx_cpu_whole_vectors(shape.length) * shape.height <= GX_CPU_TILE;
}

void gx_cpu_load(const gx_cpu_loops *loops, const gx_cpu_place *from, gx_cpu_grid to,
                 gx_cpu_shape shape) {
    to.step = 1;
    if (gx_cpu_holds_lanes(from->stored)) {
        gx_cpu_place lanes = place_of(to);
        loops->moves->copy[gx_cpu_lane_bytes(from->stored)](&lanes, from, shape);
        return;
    }
    gx_cpu_loop loop = loop_for(loops->load, from->stored);
    size_t bytes = gx_dtype_bits(from->stored) / 8;
    if (loop && is_staged(from, shape)) {
        uint16_t elements[GX_CPU_TILE];
        gx_cpu_grid staged = {elements, 1, shape.length};
        loops->moves->copy[bytes]((gx_cpu_place[]){place_of(staged)}, from, shape);
        bool is_joined = to.pitch == shape.length;
        loop(&(gx_cpu_work){is_joined ? shape.length * shape.height : shape.length,
                            is_joined ? 1 : shape.height,
                            to,
                            {staged}});
    } else if (loop && gx_cpu_is_strided(from)) {
        loop(&(gx_cpu_work){shape.length, shape.height, to, {grid_of(from, bytes)}});
    } else {
        size_t row_bytes = (size_t)to.pitch * gx_cpu_lane_bytes(from->stored);
        for (int64_t row = 0; row < shape.height; row++)
            load_row(from, (char *)to.data + (size_t)row * row_bytes, row, shape.length);
    }
}

void gx_cpu_put(const gx_cpu_loops *loops, const gx_cpu_place *to, gx_cpu_grid from,
                gx_cpu_shape shape) {
    if (gx_cpu_holds_lanes(to->stored)) {
        gx_cpu_place lanes = place_of(from);
        loops->moves->copy[gx_cpu_lane_bytes(to->stored)](to, &lanes, shape);
        return;
    }
    gx_cpu_loop loop = loop_for(loops->store, to->stored);
    size_t bytes = gx_dtype_bits(to->stored) / 8;
    if (loop && (is_staged(to, shape) || (from.step == 0 && from.pitch == 0))) {
        uint16_t elements[GX_CPU_TILE];
        gx_cpu_shape distinct = {from.step ? shape.length : 1, from.pitch ? shape.height : 1};
        gx_cpu_grid staged = {elements, from.step != 0, from.pitch ? distinct.length : 0};
        loop(&(gx_cpu_work){distinct.length, distinct.height, staged, {from}});
        loops->moves->copy[bytes](to, (gx_cpu_place[]){place_of(staged)}, shape);
    } else if (loop && gx_cpu_is_strided(to)) {
        loop(&(gx_cpu_work){shape.length, shape.height, grid_of(to, bytes), {from}});
    } else if (to->stored == GX_U32) { /* the low half of each lane comes first */
        gx_cpu_place halves = {from.data, .offsets = {NULL, 2 * from.step, 2 * from.pitch}};
        loops->moves->copy[bytes](to, &halves, shape);
    } else {
        for (int64_t row = 0; row < shape.height; row++)
            put_row(to, from, row, shape.length);
    }
}

/* ---- Loads that may reach outside ---- */

static gx_cpu_place rows_from(gx_cpu_place place, int64_t row) {
    gx_cpu_grid *grids[] = {&place.offsets, &place.down};
    for (size_t i = 0; i < GX_COUNT(grids); i++)
        if (grids[i]->data)
            grids[i]->data = (int64_t *)grids[i]->data + row * grids[i]->pitch;
        else
            place.first += row * grids[i]->pitch;
    return place;
}

typedef struct reach {
    int64_t least;
    int64_t most;
} reach;

/* Of a row's share in `offsets`. */
static reach reach_of(const gx_cpu_loops *loops, gx_cpu_grid offsets, int64_t row, int64_t length) {
    reach found = {gx_cpu_share_of_offset(offsets, row, 0),
                   gx_cpu_share_of_offset(offsets, row, length - 1)};
    if (!offsets.data || offsets.step == 0)
        return (reach){gx_min(found.least, found.most), gx_max(found.least, found.most)};
    gx_cpu_grid table = {(int64_t *)offsets.data + row * offsets.pitch, 1};
    loops->wide->fold_longs[GX_EXPR_MIN](&(gx_cpu_work){length, 1, {&found.least}, {table}});
    loops->wide->fold_longs[GX_EXPR_MAX](&(gx_cpu_work){length, 1, {&found.most}, {table}});
    return found;
}

static void load_clamped(const gx_cpu_loops *loops, const gx_cpu_place *from, int64_t count,
                         gx_cpu_grid to, int64_t length) {
    int64_t offsets[GX_CPU_TILE];
    for (int64_t lane = 0; lane < length; lane++)
        offsets[lane] = gx_min(gx_max(gx_cpu_offset_at(from, 0, lane), 0), count - 1);
    gx_cpu_load(loops, &(gx_cpu_place){from->data, from->stored, 0, {offsets, 1}}, to,
                (gx_cpu_shape){length, 1});
}

void gx_cpu_load_within(const gx_cpu_loops *loops, const gx_cpu_place *from, int64_t count,
                        gx_cpu_grid to, gx_cpu_shape shape) {
    size_t row_bytes = (size_t)to.pitch * gx_cpu_lane_bytes(from->stored);
    char *lanes = to.data;
    reach across = {0};
    int64_t waiting = 0; /* the first of the rows so far that lie inside */
    for (int64_t row = 0; row <= shape.height; row++) {
        if (row < shape.height) {
            if (row == 0 || from->offsets.pitch != 0)
                across = reach_of(loops, from->offsets, row, shape.length);
            int64_t start = from->first + gx_cpu_share_of_offset(from->down, row, 0);
            if (start + across.least >= 0 && start + across.most < count)
                continue;
            to.data = lanes + (size_t)row * row_bytes;
            load_clamped(loops, (gx_cpu_place[]){rows_from(*from, row)}, count, to, shape.length);
        }
        to.data = lanes + (size_t)waiting * row_bytes;
        if (row > waiting)
            gx_cpu_load(loops, (gx_cpu_place[]){rows_from(*from, waiting)}, to,
                        (gx_cpu_shape){shape.length, row - waiting});
        waiting = row + 1;
    }
}

/* ---- Scatters that fold ---- */

void gx_cpu_fold_into(const gx_cpu_loops *loops, gx_expr_op fold, const gx_cpu_place *to,
                      gx_cpu_grid from, gx_cpu_shape shape) {
    gx_dtype type = gx_computing_type(to->stored);
    if (to->stored <= GX_F64 && fold <= GX_EXPR_MAX && loops->moves->fold_into[to->stored][fold]) {
        loops->moves->fold_into[to->stored][fold](to, (gx_cpu_place[]){place_of(from)}, shape);
        return;
    }
    for (int64_t row = 0; row < shape.height; row++) {
        for (int64_t lane = 0; lane < shape.length; lane++) {
            gx_cpu_place one = {to->data, to->stored, gx_cpu_offset_at(to, row, lane), {NULL, 1}};
            gx_cpu_number room = {0};
            gx_cpu_load(loops, &one, (gx_cpu_grid){&room}, (gx_cpu_shape){1, 1});
            gx_cpu_number update = gx_cpu_lane(type, from.data, gx_cpu_position(from, row, lane));
            gx_cpu_set_lane(type, &room, 0,
                            gx_cpu_combine(fold, type, gx_cpu_lane(type, &room, 0), update));
            gx_cpu_put(loops, &one, (gx_cpu_grid){&room, 1}, (gx_cpu_shape){1, 1});
        }
    }
}
