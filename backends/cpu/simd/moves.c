#include "backends/cpu/simd/moves.h"

#include "backends/cpu/simd/shuffles.h"

/* Rows of elements that are evenly spaced in each, or that lie at the offsets in a table. */
typedef struct walk {
    char *data;
    int64_t step;
    int64_t pitch;
    const int64_t *starts; /* of the rows, besides the pitch; may be NULL */
    int64_t starts_pitch;
    const int64_t *table; /* may be NULL */
    int64_t table_pitch;
    int64_t first;
} walk;

static walk walk_of(const gx_cpu_place *place) {
    gx_cpu_grid across = place->offsets;
    gx_cpu_grid down = place->down;
    return (walk){
        place->data,  across.step, (across.data ? 0 : across.pitch) + (down.data ? 0 : down.pitch),
        down.data,    down.pitch,  across.data,
        across.pitch, place->first};
}

/* With a table, the row's start may lie outside the buffer, so it stays a number. */
GX_INLINE int64_t start_of(const walk *way, int64_t row) {
    return way->first + row * way->pitch + (way->starts ? way->starts[row * way->starts_pitch] : 0);
}

GX_INLINE char *row_of(int64_t size, const walk *way, int64_t row) {
    return way->data + start_of(way, row) * size;
}

GX_INLINE int64_t place_in_row(const walk *way, int64_t row, int64_t lane) {
    return way->table ? way->table[row * way->table_pitch + lane * way->step] : lane * way->step;
}

/* ---- One at a time ---- */

GX_INLINE void move_each(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    for (int64_t row = 0; row < shape.height; row++) {
        int64_t to_start = start_of(&to, row);
        int64_t from_start = start_of(&from, row);
        UNROLLED_A_LITTLE
        for (int64_t lane = 0; lane < shape.length; lane++)
            memcpy(to.data + (to_start + place_in_row(&to, row, lane)) * size,
                   from.data + (from_start + place_in_row(&from, row, lane)) * size, (size_t)size);
    }
}

/* The table and the output's lanes both have a step of 1. */
GX_INLINE void gather(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    for (int64_t row = 0; row < shape.height; row++) {
        char *out = row_of(size, &to, row);
        const int64_t *table = from.table + row * from.table_pitch;
        int64_t start = start_of(&from, row);
        UNROLLED_A_LITTLE
        for (int64_t lane = 0; lane < shape.length; lane++)
            memcpy(out + lane * size, from.data + (start + table[lane]) * size, (size_t)size);
    }
}

/* ---- Rows ---- */

/* A row is at least one piece long. Its last piece overlaps the one before. */
GX_INLINE void copy_in_pieces(int64_t piece, int64_t size, walk to, walk from, gx_cpu_shape shape) {
    int64_t last = shape.length * size - piece;
    for (int64_t row = 0; row < shape.height; row++) {
        char *out = row_of(size, &to, row);
        const char *in = row_of(size, &from, row);
        for (int64_t done = 0; done < last; done += piece)
            move_piece(out + done, in + done, piece);
        move_piece(out + last, in + last, piece);
    }
}

static void copy_rows(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    enum {
        LONG_ROW = 2048
    };
    if (!to.starts && !from.starts && to.pitch == shape.length && from.pitch == shape.length)
        shape = (gx_cpu_shape){shape.length * shape.height, 1};
    int64_t bytes = shape.length * size;
    if (bytes >= LONG_ROW || bytes < 4)
        for (int64_t row = 0; row < shape.height; row++)
            memmove(row_of(size, &to, row), row_of(size, &from, row), (size_t)bytes);
    else if (bytes >= VECTOR_BYTES)
        copy_in_pieces(VECTOR_BYTES, size, to, from, shape);
    else if (bytes >= 16)
        copy_in_pieces(16, size, to, from, shape);
    else
        copy_in_pieces(4, size, to, from, shape);
}

/* A row is at least a vector long. */
GX_INLINE void fill_rows(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    int64_t last = shape.length * size - VECTOR_BYTES;
    for (int64_t row = 0; row < shape.height; row++) {
        char *out = row_of(size, &to, row);
        words copies = splat_element(size, row_of(size, &from, row));
        for (int64_t done = 0; done < last; done += VECTOR_BYTES)
            *(words *)(out + done) = copies;
        *(words *)(out + last) = copies;
    }
}

/* ---- Transposes: the output's lanes are neighbours, and so are the input's rows ---- */

/* Compilers turn these two into shuffles, where `count` is a small constant. */
GX_INLINE void interleave(int64_t size, int64_t count, void *restrict to, const void *from,
                          int64_t step, int64_t height) {
    for (int64_t row = 0; row < height; row++) {
        UNROLLED
        for (int64_t lane = 0; lane < count; lane++) {
            if (size == 1)
                ((uint8_t *)to)[row * count + lane] = ((const uint8_t *)from)[lane * step + row];
            else
                ((uint32_t *)to)[row * count + lane] = ((const uint32_t *)from)[lane * step + row];
        }
    }
}

GX_INLINE void deinterleave(int64_t count, uint32_t *restrict first, int64_t pitch,
                            const uint32_t *restrict from, int64_t length) {
    INDEPENDENT_TURNS
    for (int64_t lane = 0; lane < length; lane++) {
        UNROLLED
        for (int64_t row = 0; row < count; row++)
            first[row * pitch + lane] = from[lane * count + row];
    }
}

static bool try_interleaving(walk to, walk from, gx_cpu_shape shape) {
    uint32_t *out = (uint32_t *)to.data + to.first;
    const uint32_t *in = (const uint32_t *)from.data + from.first;
    int64_t joined = to.pitch == shape.length ? shape.length : 0;
    int64_t parted = from.step == shape.height && to.pitch >= shape.length ? shape.height : 0;
    UNROLLED
    for (int64_t count = 2; count <= 4; count++) {
        if (joined == count)
            interleave(4, count, out, in, from.step, shape.height);
        else if (parted == count)
            deinterleave(count, out, to.pitch, in, shape.length);
        if (joined == count || parted == count)
            return true;
    }
    return false;
}

/* The last blocks each way overlap those before them. */
GX_INLINE void transpose_blocks(int64_t size, int64_t pieces, walk to, walk from,
                                gx_cpu_shape shape) {
    int64_t side = PIECE_BYTES / size;
    for (int64_t left = 0; left < shape.length; left += pieces * side) {
        int64_t lane = gx_min(left, shape.length - pieces * side);
        for (int64_t top = 0; top < shape.height; top += side) {
            int64_t row = gx_min(top, shape.height - side);
            transpose_block(
                size, pieces, to.data + (to.first + row * to.pitch + lane) * size, to.pitch * size,
                from.data + (from.first + lane * from.step + row) * size, from.step * size);
        }
    }
}

GX_INLINE bool try_transposing(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    if (size == 4 && try_interleaving(to, from, shape))
        return true;
    if (size == 1 && shape.length == 3 && to.pitch == 3) { /* the colours of a picture */
        interleave(1, 3, to.data + to.first, from.data + from.first, from.step, shape.height);
        return true;
    }
    if (!can_transpose(size) || from.step == 0 || to.pitch == 0 ||
        gx_min(shape.length, shape.height) * size < PIECE_BYTES)
        return false;
    if (shape.length * size >= VECTOR_BYTES)
        transpose_blocks(size, VECTOR_BYTES / PIECE_BYTES, to, from, shape);
    else
        transpose_blocks(size, 1, to, from, shape);
    return true;
}

/* ---- Gathers of 32-bit elements that lie near each other, alike in every row ---- */

#ifdef NATIVE
GX_INLINE void pick_down(const picking *plan, int64_t windows, const walk *to, const walk *from,
                         int64_t height) {
    const picking own = *plan;
    uint32_t *out = (uint32_t *)to->data + to->first;
    const walk in = *from;
    if (to->starts || in.starts) {
        for (int64_t row = 0; row < height; row++)
            pick(&own, windows, (uint32_t *)to->data + start_of(to, row),
                 (const uint32_t *)in.data + start_of(&in, row));
        return;
    }
    for (int64_t row = 0, pitch = to->pitch; row < height; row++)
        pick(&own, windows, out + row * pitch,
             (const uint32_t *)in.data + in.first + row * in.pitch);
}

static void follow_plan(const picking *plan, const walk *to, const walk *from, int64_t height) {
    UNROLLED
    for (int64_t windows = 1; windows <= MOST_WINDOWS; windows++)
        if (plan->windows == windows)
            pick_down(plan, windows, to, from, height);
}

/* All whole vectors have one plan, and those of a long row go as if they were rows themselves. */
static void pick_evenly(walk to, walk from, gx_cpu_shape shape) {
    picking plan = {0};
    int64_t whole = shape.length / WIDTH;
    plan_picking(&plan, NULL, from.step, WIDTH);
    for (int64_t row = 0; whole > shape.height && row < shape.height; row++)
        follow_plan(&plan, &(walk){to.data, 1, WIDTH, .first = start_of(&to, row)},
                    &(walk){from.data, 1, WIDTH * from.step, .first = start_of(&from, row)}, whole);
    for (int64_t done = 0; done < whole; done++) {
        if (whole <= shape.height)
            follow_plan(&plan, &to, &from, shape.height);
        to.first += WIDTH;
        from.first += WIDTH * from.step;
    }
    if (shape.length % WIDTH != 0) {
        plan_picking(&plan, NULL, from.step, shape.length % WIDTH);
        follow_plan(&plan, &to, &from, shape.height);
    }
}

/* Picking goes down the rows, which is no order that the hardware fetches ahead in. */
static void prefetch_rows(const walk *from, gx_cpu_shape shape) {
    enum {
        LINE = 16
    };
    int64_t span = from->table[shape.length - 1] - from->table[0];
    for (int64_t row = 0; span <= MOST_WINDOWS * shape.length && row < shape.height; row++) {
        const uint32_t *first = (uint32_t *)from->data + (start_of(from, row) + from->table[0]);
        for (int64_t at = 0; at <= span; at += LINE)
            __builtin_prefetch(first + at);
    }
}

/* It gives up at the first vector whose elements lie far apart. */
static void pick_by_table(walk to, walk from, gx_cpu_shape shape) {
    picking plan = {0};
    prefetch_rows(&from, shape);
    for (; shape.length > 0; shape.length -= WIDTH, to.first += WIDTH, from.table += WIDTH) {
        plan_picking(&plan, from.table, 1, gx_min(WIDTH, shape.length));
        if (plan.windows > MOST_WINDOWS) {
            gather(4, to, from, shape);
            return;
        }
        walk first = from;
        first.first += from.table[0];
        follow_plan(&plan, &to, &first, shape.height);
    }
}

static bool try_picking(walk to, walk from, gx_cpu_shape shape) {
    bool is_worth_a_plan = from.table ? from.step == 1 && from.table_pitch == 0 && shape.height > 2
                                      : from.step >= -MOST_WINDOWS && from.step <= MOST_WINDOWS &&
                                            shape.length * shape.height >= 4 * WIDTH;
    if (is_worth_a_plan)
        (from.table ? pick_by_table : pick_evenly)(to, from, shape);
    return is_worth_a_plan;
}

/* Neighbours go to every other place, as half of each pair does. The rest is not touched. */
static bool try_spreading(walk to, walk from, gx_cpu_shape shape) {
    const int64_t half = WIDTH / 2;
    if (to.table || from.table || to.step != 2 || from.step != 1 || shape.length < half)
        return false;
    const integers lanes = lane_numbers();
    const picking plan = {.lanes = set_of((lanes & 1) == 0),
                          .takers = {set_of(lanes >= 0)},
                          .readable = {set_of(first_lanes(half))},
                          .places = lanes >> 1};
    for (int64_t row = 0; row < shape.height; row++) {
        uint32_t *out = (uint32_t *)row_of(4, &to, row);
        const uint32_t *in = (const uint32_t *)row_of(4, &from, row);
        for (int64_t done = 0; done < shape.length; done += half) {
            int64_t lane = gx_min(done, shape.length - half);
            pick(&plan, 1, out + 2 * lane, in + lane);
        }
    }
    return true;
}
#else
static bool try_spreading(walk to, walk from, gx_cpu_shape shape) {
    (void)to, (void)from, (void)shape;
    return false;
}

static bool try_picking(walk to, walk from, gx_cpu_shape shape) {
    (void)to, (void)from, (void)shape;
    return false;
}
#endif

/* ---- Choosing ---- */

static walk turned(walk way) {
    return (walk){way.data, way.pitch, way.step, .first = way.first};
}

static bool is_strided(const walk *way) {
    return !way->table && !way->starts;
}

GX_INLINE void move(int64_t size, walk to, walk from, gx_cpu_shape shape) {
    bool can_turn = is_strided(&to) && is_strided(&from) && shape.height > 1;
    if (can_turn && to.pitch == 1 && (to.step != 1 || shape.length == 1)) {
        to = turned(to);
        from = turned(from);
        shape = (gx_cpu_shape){shape.height, shape.length};
    }
    if (!to.table && to.step == 1) {
        if (!from.table && from.step == 1 && shape.length > 1) {
            copy_rows(size, to, from, shape);
            return;
        }
        if (can_turn && from.pitch == 1 && try_transposing(size, to, from, shape))
            return;
        if (!from.table && from.step == 0 && shape.length * size >= VECTOR_BYTES) {
            fill_rows(size, to, from, shape);
            return;
        }
        if (size == 4 && shape.length > 3 && try_picking(to, from, shape))
            return;
        if (from.table && from.step == 1) {
            gather(size, to, from, shape);
            return;
        }
    }
    if (size == 4 && try_spreading(to, from, shape))
        return;
    if (can_turn && shape.length < gx_min(shape.height, 4) && to.pitch != 0) {
        to = turned(to);
        from = turned(from);
        shape = (gx_cpu_shape){shape.height, shape.length};
    }
    move_each(size, to, from, shape);
}

#define DEFINE_COPY(size)                                                                          \
    static void copy_##size(const gx_cpu_place *to, const gx_cpu_place *from,                      \
                            gx_cpu_shape shape) {                                                  \
        move(size, walk_of(to), walk_of(from), shape);                                             \
    }

DEFINE_COPY(1)
DEFINE_COPY(2)
DEFINE_COPY(4)
DEFINE_COPY(8)

/* ---- Scatters that fold ---- */

/* `formula` has `held` and `update`. */
#define DEFINE_FOLD(name, type, formula)                                                           \
    GX_INLINE type name##_one(type held, type update) {                                            \
        return (formula);                                                                          \
    }                                                                                              \
    static void name(const gx_cpu_place *target, const gx_cpu_place *source, gx_cpu_shape shape) { \
        typedef type element;                                                                      \
        const walk to = walk_of(target);                                                           \
        const walk from = walk_of(source);                                                         \
        element *out = target->data;                                                               \
        for (int64_t row = 0; row < shape.height; row++) {                                         \
            const element *restrict in = (const element *)from.data + start_of(&from, row);        \
            int64_t start = start_of(&to, row);                                                    \
            bool is_dense = !to.table && to.step == 1 && from.step == 1;                           \
            for (int64_t lane = 0; is_dense && lane < shape.length; lane++)                        \
                out[start + lane] = name##_one(out[start + lane], in[lane]);                       \
            for (int64_t lane = 0; !is_dense && lane < shape.length; lane++) {                     \
                element *own = out + (start + place_in_row(&to, row, lane));                       \
                *own = name##_one(*own, in[lane * from.step]);                                     \
            }                                                                                      \
        }                                                                                          \
    }

#define LESSER (update < held ? update : held)
#define GREATER (update > held ? update : held)

DEFINE_FOLD(add_floats, float, held + update)
DEFINE_FOLD(multiply_floats, float, (held * update))
DEFINE_FOLD(least_float, float, isnan(update) ? update : LESSER)
DEFINE_FOLD(greatest_float, float, isnan(update) ? update : GREATER)
DEFINE_FOLD(add_doubles, double, held + update)
DEFINE_FOLD(add_integers, uint32_t, held + update)
DEFINE_FOLD(add_longs, uint64_t, held + update)
DEFINE_FOLD(least_long, int64_t, LESSER)
DEFINE_FOLD(greatest_long, int64_t, GREATER)

/* ---- Running folds ---- */

/* An exclusive fold is an inclusive one that is written one step later. */
#define DEFINE_SCAN(name, type, total_type, identity, operator)                                    \
    static void name(const gx_cpu_scan *scan) {                                                    \
        typedef type element;                                                                      \
        typedef total_type total;                                                                  \
        const gx_cpu_scan own = *scan;                                                             \
        total totals[GX_CPU_WIDEST_SCAN];                                                          \
        int64_t width = scan->width, steps = own.steps - own.is_exclusive;                         \
        for (int64_t block = 0; block < own.count; block++) {                                      \
            const element *from = (const element *)own.from + block * own.gap;                     \
            element *restrict to = (element *)own.to + block * own.gap;                            \
            int64_t later = own.is_exclusive ? own.pitch : 0;                                      \
            for (int64_t lane = 0; lane < width; lane++)                                           \
                totals[lane] = to[lane] = identity;                                                \
            total one = identity;                                                                  \
            for (int64_t step = 0; width == 1 && step < steps; step++)                             \
                to[step * own.pitch + later] =                                                     \
                    (element)(one = one operator from[step * own.pitch]);                          \
            for (int64_t step = 0; width > 1 && step < steps; step++)                              \
                for (int64_t lane = 0, at = step * own.pitch; lane < width; lane++)                \
                    to[at + later + lane] =                                                        \
                        (element)(totals[lane] = totals[lane] operator from[at + lane]);           \
        }                                                                                          \
    }

DEFINE_SCAN(running_sum_of_floats, float, double, 0, +)
DEFINE_SCAN(running_product_of_floats, float, double, 1, *)
DEFINE_SCAN(running_sum_of_doubles, double, double, 0, +)
DEFINE_SCAN(running_product_of_doubles, double, double, 1, *)
DEFINE_SCAN(running_sum_of_integers, uint32_t, uint32_t, 0, +)
DEFINE_SCAN(running_product_of_integers, uint32_t, uint32_t, 1, *)
DEFINE_SCAN(running_sum_of_longs, uint64_t, uint64_t, 0, +)
DEFINE_SCAN(running_product_of_longs, uint64_t, uint64_t, 1, *)

extern const gx_cpu_moves OF_THIS_PATH(gx_cpu_moves);
const gx_cpu_moves OF_THIS_PATH(gx_cpu_moves) = {
    .copy = {[1] = copy_1, [2] = copy_2, [4] = copy_4, [8] = copy_8},
    .fold_into = {[GX_F32] = {[GX_EXPR_ADD] = add_floats,
                              [GX_EXPR_MUL] = multiply_floats,
                              [GX_EXPR_MIN] = least_float,
                              [GX_EXPR_MAX] = greatest_float},
                  [GX_F64] = {[GX_EXPR_ADD] = add_doubles},
                  [GX_I32] = {[GX_EXPR_ADD] = add_integers},
                  [GX_I64] = {[GX_EXPR_ADD] = add_longs,
                              [GX_EXPR_MIN] = least_long,
                              [GX_EXPR_MAX] = greatest_long}},
    .scans = {[GX_F32] = {running_sum_of_floats, running_product_of_floats},
              [GX_F64] = {running_sum_of_doubles, running_product_of_doubles},
              [GX_I32] = {running_sum_of_integers, running_product_of_integers},
              [GX_I64] = {running_sum_of_longs, running_product_of_longs}},
};
