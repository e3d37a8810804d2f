/* Runs chains. Each step is taken for a block of vectors at once, which pays for choosing it. */
#include "backends/cpu/simd/entries.h"

enum {
    BLOCK = REGISTERS == 32 ? 12 : 8,
    SHORT_BLOCK = 4,
    OUT = GX_CPU_CHAIN_INPUTS + GX_CPU_CHAIN_OPERATIONS
};

/* Vector i of the block at a lane lies at first + (lane & moves) + i * stride. */
typedef struct term {
    float *first;
    int64_t moves;
    int64_t stride;
} term;

typedef struct machine {
    const gx_cpu_chain *chain;
    gx_cpu_grid grids[GX_CPU_CHAIN_INPUTS];
    gx_cpu_grid out;
    term terms[OUT + 1];
    _Alignas(sizeof(vector)) vector rooms[OUT][BLOCK];
} machine;

/* A term's vectors in a block, one after the other. */
typedef struct cursor {
    float *next;
    int64_t stride;
} cursor;

GX_INLINE cursor start(const term *of, int64_t lane) {
    return (cursor){of->first + (lane & of->moves), of->stride};
}

/* Left to itself, the compiler works out all addresses first, and runs out of registers. */
GX_INLINE vector *take(cursor *at) {
    float *own = at->next;
    __asm__("" : "+r"(own));
    at->next = own + at->stride;
    return (vector *)own;
}

GX_INLINE vector hard_gate(gx_cpu_gate gate, vector value) {
    return gate.scale *
           lesser(splat(gate.most), greater(splat(0), gate.slope * value + gate.offset));
}

GX_INLINE vector erf_gate(gx_cpu_gate gate, vector value) {
    return gate.scale * (vector_coarse_erf(gate.slope * value) + gate.offset);
}

GX_INLINE vector weighted(vector weight, vector value) {
    return (vector)((integers)(weight * value) & (weight != 0));
}

#define TERM(number) (*take(&terms[number]))
#define STEP(kind, statement)                                                                      \
    case GX_CPU_STEP_##kind: {                                                                     \
        cursor terms[] = {start(&state->terms[step->terms[0]], lane),                              \
                          start(&state->terms[step->terms[1]], lane),                              \
                          start(&state->terms[step->terms[2]], lane)};                             \
        (void)terms;                                                                               \
        UNROLLED                                                                                   \
        for (int64_t i = 0; i < count; i++) {                                                      \
            (statement);                                                                           \
            KEEP_IN_REGISTER(value[i]);                                                            \
        }                                                                                          \
        break;                                                                                     \
    }

/* Stores the first `kept` lanes of each vector. A chain starts with a load. */
// NOLINTNEXTLINE(readability-function-cognitive-complexity): it is one flat table
GX_INLINE void run_block(int64_t count, const machine *state, int64_t lane, int64_t kept) {
    const gx_cpu_step *step = state->chain->steps;
    const gx_cpu_step *end = step + state->chain->step_count;
    vector value[BLOCK];
    cursor first = start(&state->terms[step->terms[0]], lane);
    UNROLLED
    for (int64_t i = 0; i < count; i++)
        value[i] = *take(&first);
    while (++step < end) {
        switch (step->kind) {
            STEP(LOAD, value[i] = TERM(0))
            STEP(SAVE, TERM(0) = value[i])
            STEP(ADD, value[i] += TERM(0))
            STEP(SUBTRACT, value[i] -= TERM(0))
            STEP(SUBTRACT_FROM, value[i] = TERM(0) - value[i])
            STEP(MULTIPLY, value[i] *= TERM(0))
            STEP(DIVIDE, value[i] /= TERM(0))
            STEP(DIVIDE_INTO, value[i] = TERM(0) / value[i])
            STEP(MIN, value[i] = least_of(value[i], TERM(0)))
            STEP(MAX, value[i] = greatest_of(value[i], TERM(0)))
            STEP(PLUS, value[i] += step->number)
            STEP(TIMES, value[i] *= step->number)
            STEP(OVER, value[i] /= step->number)
            STEP(AT_MOST, value[i] = lesser(splat(step->number), value[i]))
            STEP(AT_LEAST, value[i] = greater(splat(step->number), value[i]))
            STEP(KEEP_IF_LESS, value[i] = where_less(TERM(1), TERM(2), value[i], TERM(0)))
            STEP(WEIGH, value[i] = weighted(TERM(0), value[i]))
            STEP(NEGATE, value[i] = -value[i])
            STEP(ABS, value[i] = magnitude(value[i]))
            STEP(SQRT, value[i] = square_root(value[i]))
            STEP(FLOOR, value[i] = round_down(value[i]))
            STEP(ROUND, value[i] = round_to_even(value[i]))
            STEP(EXP, value[i] = vector_exp(value[i]))
            STEP(TANH, value[i] = vector_tanh(value[i]))
            STEP(ERF, value[i] = vector_erf(value[i]))
            STEP(COARSE_ERF, value[i] = vector_coarse_erf(value[i]))
            STEP(SIGMOID, value[i] = times_sigmoid(splat(1), value[i]))
            STEP(SILU, value[i] = times_sigmoid(value[i], value[i]))
            STEP(FROM_INTEGER, value[i] = to_floats((integers)value[i]))
            STEP(FROM_DIFFERENCE,
                 value[i] = to_floats((integers)((words)value[i] - (words)TERM(0))))
            STEP(HARD_GATE, value[i] *= hard_gate(step->gate, value[i]))
            STEP(ERF_GATE, value[i] *= erf_gate(step->gate, value[i]))
        default:
            __builtin_unreachable();
        }
    }
    cursor out = start(&state->terms[OUT], lane);
    UNROLLED
    for (int64_t i = 0; i < count; i++) {
        if (kept >= WIDTH)
            *take(&out) = value[i];
        else
            store_first((float *)take(&out), value[i], kept);
    }
}

/* Blocks at every `step` lanes from `first` to `end`. */
#define DEFINE_BLOCKS(name, count)                                                                 \
    static void name(const machine *state, int64_t first, int64_t step, int64_t end) {             \
        for (int64_t lane = first; lane < end; lane += step)                                       \
            run_block(count, state, lane, end - lane);                                             \
    }

DEFINE_BLOCKS(run_whole, BLOCK)
DEFINE_BLOCKS(run_short, SHORT_BLOCK)
DEFINE_BLOCKS(run_singles, 1)

static void run_blocks(int64_t count, const machine *state, int64_t first, int64_t step,
                       int64_t end) {
    (count == BLOCK ? run_whole : count == 1 ? run_singles : run_short)(state, first, step, end);
}

/* The last block goes back over the one before it, which is harmless: no input is written. */
static int64_t next_block(int64_t total, int64_t *done) {
    int64_t rest = total - *done;
    int64_t count = rest > BLOCK - SHORT_BLOCK && total >= BLOCK ? BLOCK
                    : rest > 1 && total >= SHORT_BLOCK           ? SHORT_BLOCK
                                                                 : 1;
    *done = count < rest ? *done : total - count;
    return count;
}

/* Sets the terms for blocks that go down from a row, or with `rows` of 0, along it. */
static void aim(machine *state, int64_t row, int64_t rows) {
    for (size_t i = 0; i < state->chain->input_count; i++) {
        gx_cpu_grid grid = state->grids[i];
        bool differs = rows > 0 && grid.pitch != 0;
        if (grid.step != 0) {
            state->terms[i] = (term){(float *)row_of(grid, row), -1, rows > 0 ? grid.pitch : WIDTH};
            continue;
        }
        state->terms[i] = (term){(float *)state->rooms[i], 0, differs ? WIDTH : 0};
        for (int64_t own = 0; own < (differs ? rows : 1); own++)
            state->rooms[i][own] = (vector)splat_word(row_of(grid, row + own));
    }
    state->terms[OUT] =
        (term){(float *)row_of(state->out, row), -1, rows > 0 ? state->out.pitch : WIDTH};
}

static void run_along(machine *state, int64_t row, int64_t vectors) {
    int64_t done = vectors / BLOCK * BLOCK;
    aim(state, row, 0);
    run_whole(state, 0, BLOCK * WIDTH, done * WIDTH);
    for (int64_t count = 0; done < vectors; done += count) {
        count = next_block(vectors, &done);
        run_blocks(count, state, done * WIDTH, WIDTH, (done + 1) * WIDTH);
    }
}

static gx_cpu_grid at_corner(gx_cpu_grid grid, gx_cpu_sums sums) {
    grid.data = row_of(grid, sums.first_row);
    return grid;
}

void OF_THIS_PATH(gx_cpu_finish_block)(const gx_cpu_finish *finish, gx_cpu_sums sums) {
    machine state;
    state.chain = finish->chain;
    state.out = at_corner(finish->out, sums);
    for (size_t i = 0; i < state.chain->input_count; i++)
        state.grids[i] = finish->inputs[i].data ? at_corner(finish->inputs[i], sums) : sums.grid;
    for (size_t i = GX_CPU_CHAIN_INPUTS; i < GX_CPU_CHAIN_INPUTS + state.chain->saved_count; i++)
        state.terms[i] = (term){(float *)state.rooms[i], 0, WIDTH};
    int64_t vectors = sums.columns / WIDTH;
    bool goes_along = vectors > sums.rows || (vectors > 0 && vectors % BLOCK == 0);
    int64_t first = goes_along ? vectors * WIDTH : 0;
    for (int64_t row = 0; goes_along && row < sums.rows; row++)
        run_along(&state, row, vectors);
    for (int64_t row = 0, count = 0; first < sums.columns && row < sums.rows; row += count) {
        count = next_block(sums.rows, &row);
        aim(&state, row, count);
        run_blocks(count, &state, first, WIDTH, sums.columns);
    }
}
