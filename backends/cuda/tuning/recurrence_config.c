/* Chooses how a recurrence runs: with a block for each row, or as kernels/persistent_rnn.cu. */
#include "backends/cuda/tuning/choices.h"

#include <math.h>

enum {
    ROW_THREADS = 512,

    MOST_SAMPLES = 32,
    MOST_OWNED = 4, /* cells of a thread, whose states and inputs are in registers */
    SUMS_BYTES = 16,
    LETTER_BYTES = 4,
    TYPICAL_TURNS = 64
};

/* In clocks of an SM, and bytes or multiply-adds in one. */
#define CLOCKS_PER_MICROSECOND 1700.0
#define BARRIER_CLOCKS 150.0
#define CELL_CLOCKS 500.0
#define PART_CLOCKS 10.0
#define CLUSTER_CLOCKS 600.0
#define GRID_CLOCKS 1000.0
#define GRID_START_CLOCKS 6000.0
#define L2_BYTES 32.0
#define PLAIN_PRODUCTS 96.0
#define MMA_PRODUCTS 768.0

typedef struct layer {
    const gx_cuda_problem *problem;
    int64_t groups;
    int64_t batch;
    int64_t turns;
    int64_t width;
    int64_t gates;
    bool uses_mma;
    int64_t operand_bytes;
} layer;

static int64_t round_up(int64_t value, int64_t step) {
    return gx_ceil_div(value, step) * step;
}

/* An open batch has few classes, since each is a kernel of its own. */
static int64_t batch_class(gx_algebra *algebra, const gx_dim *batch) {
    int64_t count = 0;
    if (gx_dim_is_constant(batch, &count))
        return count;
    if (gx_dim_is_small(algebra, batch, 8))
        return 8;
    return gx_dim_is_small(algebra, batch, 32) ? 32 : 128;
}

/* Shares a group's weights among about so many blocks and threads. It may give no threads. */
static gx_cuda_config divide_weights(const layer *net, int64_t blocks, int64_t threads) {
    int64_t span = net->uses_mma ? 32 : 4; /* of the depth, in one chunk of each lane */
    int64_t unit_threads = net->uses_mma ? 2 : 1;
    gx_cuda_rnn_config team = {
        .units = round_up(gx_ceil_div(net->width, blocks), net->uses_mma ? 16 : 4)};
    team.blocks = gx_ceil_div(net->width, team.units);
    int64_t most_parts = threads / (team.units * unit_threads);
    if (most_parts == 0)
        return (gx_cuda_config){0};
    team.chunks = gx_ceil_div(net->width, most_parts * span);
    team.parts = gx_ceil_div(net->width, team.chunks * span);
    threads = round_up(team.parts * team.units * unit_threads, GX_CUDA_WARP);
    int64_t registers = threads <= 256 ? 144 : 64;
    int64_t chunk_registers = 4 * net->gates * unit_threads;
    team.held =
        team.chunks * chunk_registers <= registers ? team.chunks : registers / 2 / chunk_registers;
    /* Two samples' lines start in different banks. */
    int64_t used = gx_max(team.blocks * team.units, team.parts * team.chunks * span);
    team.line = round_up(used, 64) + 32;
    gx_cuda_arithmetic arithmetic =
        net->uses_mma ? gx_cuda_arithmetic_for(net->problem,
                                               net->problem->kernel->recurrence.cell->operand_type)
                      : GX_CUDA_PLAIN_F32;
    return (gx_cuda_config){GX_CUDA_PERSISTENT_RNN, threads, .arithmetic = arithmetic, .rnn = team};
}

/* Of both boxes. */
static int64_t mail_bytes(const gx_cuda_rnn_config *team) {
    return team->blocks > 1 ? team->samples * team->blocks * team->units * LETTER_BYTES * 2 : 0;
}

static int64_t shared_bytes(const layer *net, const gx_cuda_rnn_config *team) {
    return team->samples *
               (team->line * net->operand_bytes + team->parts * (team->units + 1) * SUMS_BYTES) +
           (team->cluster ? mail_bytes(team) : 0);
}

static bool fits(const layer *net, const gx_cuda_config *config) {
    const gx_cuda_gpu *gpu = net->problem->gpu;
    const gx_cuda_rnn_config *team = &config->rnn;
    return config->shared_bytes <= gpu->shared_bytes &&
           team->samples * team->units <= MOST_OWNED * config->threads &&
           (team->cluster || team->teams * mail_bytes(team) <=
                                 gx_cuda_scratch_bytes(gpu) - gx_cuda_counter_bytes(gpu));
}

static double estimate(const layer *net, const gx_cuda_config *config) {
    const gx_cuda_rnn_config *team = &config->rnn;
    double weights = (double)(net->gates * team->units * net->width);
    double load = weights * (double)net->operand_bytes / L2_BYTES;
    double passes = (double)gx_ceil_div(team->samples, 8);
    double product = net->uses_mma ? weights * 8 * passes / MMA_PRODUCTS
                                   : weights * (double)team->samples / PLAIN_PRODUCTS;
    product += passes * load * (double)(team->chunks - team->held) / (double)team->chunks;
    double owned = (double)gx_ceil_div(team->samples * team->units, config->threads);
    double turn =
        BARRIER_CLOCKS + product + owned * (CELL_CLOCKS + PART_CLOCKS * (double)team->parts);
    if (team->blocks > 1)
        turn += (team->cluster ? CLUSTER_CLOCKS : GRID_CLOCKS) +
                (double)mail_bytes(team) / 2 / L2_BYTES;
    int64_t rounds = gx_ceil_div(net->groups * gx_ceil_div(net->batch, team->samples), team->teams);
    double start = team->blocks > 1 && !team->cluster ? GRID_START_CLOCKS : 0;
    return (start + (double)rounds * (load + (double)net->turns * turn)) / CLOCKS_PER_MICROSECOND;
}

/* With the best number of samples. */
static void offer_team(const layer *net, gx_cuda_config config, gx_cuda_configs *list) {
    const gx_cuda_gpu *gpu = net->problem->gpu;
    gx_cuda_rnn_config *team = &config.rnn;
    team->teams = gx_cuda_usable_sms(gpu, team->cluster ? team->blocks : 1, 1) / team->blocks;
    gx_cuda_config best = {.microseconds = INFINITY};
    for (team->samples = 1; team->teams > 0 && team->samples <= MOST_SAMPLES; team->samples *= 2) {
        config.shared_bytes = shared_bytes(net, team);
        config.microseconds = estimate(net, &config);
        if (fits(net, &config) && config.microseconds < best.microseconds)
            best = config;
    }
    if (best.threads > 0)
        gx_cuda_offer(net->problem, list, best);
}

static void offer_teams(const layer *net, int64_t threads, gx_cuda_configs *list) {
    const gx_cuda_gpu *gpu = net->problem->gpu;
    int64_t last_blocks = 0;
    for (int64_t wanted = 1; wanted < 2 * (int64_t)gpu->sm_count; wanted *= 2) {
        gx_cuda_config config = divide_weights(net, gx_min(wanted, gpu->sm_count), threads);
        if (config.threads <= threads / 2 && threads > 256)
            continue;
        if (config.threads == 0 || config.rnn.blocks == last_blocks)
            continue;
        last_blocks = config.rnn.blocks;
        offer_team(net, config, list);
        config.rnn.cluster = true;
        if (gpu->has_clusters && last_blocks > 1 && last_blocks <= GX_CUDA_LARGEST_CLUSTER)
            offer_team(net, config, list);
    }
}

static void offer_persistent(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_cell *cell = problem->kernel->recurrence.cell;
    layer net = {problem, cell->group.extent->constant,
                 batch_class(problem->algebra, cell->sample.extent),
                 .width = cell->unit.extent->constant, .gates = (int64_t)cell->gate_count};
    if (!gx_dim_is_constant(cell->turn.extent, &net.turns))
        net.turns = TYPICAL_TURNS;
    net.uses_mma =
        cell->operand_type == GX_F16 || (cell->operand_type == GX_BF16 && !problem->gpu->is_turing);
    net.operand_bytes = net.uses_mma ? 2 : 4;
    offer_teams(&net, 256, list);
    offer_teams(&net, 512, list);
}

void gx_cuda_offer_recurrence(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    if (problem->kernel->recurrence.cell)
        offer_persistent(problem, list);
    if (list->count > 0)
        return;
    int64_t columns = 0;
    if (!gx_dim_is_constant(problem->kernel->column.extent, &columns) || columns > ROW_THREADS)
        columns = ROW_THREADS;
    gx_cuda_offer(problem, list,
                  (gx_cuda_config){GX_CUDA_RECURRENCE, round_up(gx_max(columns, 1), GX_CUDA_WARP)});
}
