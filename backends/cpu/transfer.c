/* Between buffers and lanes. */
#include "backends/cpu/lanes.h"
#include "base/dtype.h"

int64_t gx_cpu_offset_at(const gx_cpu_place *place, int64_t row, int64_t lane) {
    int64_t position = gx_cpu_position(place->offsets, row, lane);
    return place->offsets.data ? ((const int64_t *)place->offsets.data)[position]
                               : place->first + position;
}

static gx_cpu_loop loop_for(const gx_cpu_loop *table, const gx_cpu_place *place) {
    return place->stored < GX_CPU_TYPE_COUNT && !place->offsets.data ? table[place->stored] : NULL;
}

static gx_cpu_grid grid_of(const gx_cpu_place *place) {
    size_t bytes = place->stored == GX_F32 ? sizeof(float) : gx_dtype_bits(place->stored) / 8;
    return (gx_cpu_grid){(char *)place->data + (size_t)place->first * bytes, place->offsets.step,
                         place->offsets.pitch};
}

static void load_row(const gx_cpu_place *from, void *lanes, int64_t row, int64_t length) {
    const gx_cpu_place own = *from;
    gx_dtype type = gx_computing_type(own.stored);
    if (own.stored == GX_F32 || own.stored == GX_I32) {
        for (int64_t lane = 0; lane < length; lane++)
            ((int32_t *)lanes)[lane] = ((int32_t *)own.data)[gx_cpu_offset_at(&own, row, lane)];
    } else if (gx_cpu_holds_lanes(own.stored)) {
        for (int64_t lane = 0; lane < length; lane++)
            ((int64_t *)lanes)[lane] = ((int64_t *)own.data)[gx_cpu_offset_at(&own, row, lane)];
    } else if (own.stored == GX_U8) {
        for (int64_t lane = 0; lane < length; lane++)
            ((int32_t *)lanes)[lane] = ((uint8_t *)own.data)[gx_cpu_offset_at(&own, row, lane)];
    } else if (own.stored == GX_U4 || own.stored == GX_I4) {
        int32_t sign = own.stored == GX_I4 ? 8 : 0;
        for (int64_t lane = 0; lane < length; lane++) {
            int64_t offset = gx_cpu_offset_at(&own, row, lane);
            int32_t code = ((uint8_t *)own.data)[offset / 2] >> (offset % 2 * 4) & 15;
            ((int32_t *)lanes)[lane] = (code ^ sign) - sign;
        }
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

void gx_cpu_load(const gx_cpu_loops *loops, const gx_cpu_place *from, gx_cpu_grid to,
                 gx_cpu_shape shape) {
    gx_cpu_loop loop = loop_for(loops->load, from);
    if (loop) {
        loop(&(gx_cpu_work){shape.length, shape.height, {to.data, 1, to.pitch}, {grid_of(from)}});
        return;
    }
    size_t row_bytes = (size_t)to.pitch * gx_cpu_lane_bytes(from->stored);
    for (int64_t row = 0; row < shape.height; row++)
        load_row(from, (char *)to.data + (size_t)row * row_bytes, row, shape.length);
}

static void put_row(const gx_cpu_place *to, gx_cpu_grid from, int64_t row, int64_t length) {
    const gx_cpu_place own = *to;
    gx_dtype type = gx_computing_type(own.stored);
    for (int64_t lane = 0; lane < length; lane++) {
        int64_t offset = gx_cpu_offset_at(&own, row, lane);
        int64_t position = gx_cpu_position(from, row, lane);
        if (own.stored == GX_F32 || own.stored == GX_I32)
            ((int32_t *)own.data)[offset] = ((int32_t *)from.data)[position];
        else if (gx_cpu_holds_lanes(own.stored))
            ((int64_t *)own.data)[offset] = ((int64_t *)from.data)[position];
        else if (type == GX_F32)
            gx_element_set_real(own.stored, own.data, offset, ((float *)from.data)[position]);
        else
            gx_element_set_integer(own.stored, own.data, offset,
                                   gx_cpu_lane(type, from.data, position).integer);
    }
}

void gx_cpu_put(const gx_cpu_loops *loops, const gx_cpu_place *to, gx_cpu_grid from,
                gx_cpu_shape shape) {
    gx_cpu_loop loop = loop_for(loops->store, to);
    if (loop)
        loop(&(gx_cpu_work){shape.length, shape.height, grid_of(to), {from}});
    for (int64_t row = 0; !loop && row < shape.height; row++)
        put_row(to, from, row, shape.length);
}
