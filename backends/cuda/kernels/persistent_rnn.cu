// A recurrent layer whose weights stay in registers. A team of BLOCKS blocks holds those of one
// group, each block for UNITS units, and takes SAMPLES samples through all turns. In each turn the
// blocks exchange their hidden values, multiply, and advance their own cells.

constexpr int CELLS = SAMPLES * UNITS;
constexpr int OWNED = (CELLS + THREADS - 1) / THREADS;

// One unit of one sample. One past the last of either repeats it, and posts zeros.
class Cell {
    index_t group;
    index_t sample;
    int unit;
    int place; // among the block's
    bool is_real;
    float state[STATES];
    float inputs[INPUTS];
    float next_inputs[INPUTS];

    INLINE bool exists() const {
        return CELLS % THREADS == 0 || place < CELLS;
    }

  public:
    INLINE void start(const Kernel &kernel, index_t own_group, index_t first, int own_place) {
        const int team_unit = blockIdx.x % BLOCKS * UNITS + own_place % UNITS;
        group = own_group;
        place = own_place;
        sample = min(first + place / UNITS, kernel.batch() - 1);
        unit = min(team_unit, WIDTH - 1);
        is_real = exists() && team_unit < WIDTH && first + place / UNITS < kernel.batch();
        kernel.start(group, sample, unit, state);
        kernel.read_inputs(group, sample, unit, 0, next_inputs);
    }

    INLINE void post(const Exchange &exchange) const {
        if (exists())
            exchange.post(place / UNITS, blockIdx.x % BLOCKS * UNITS + place % UNITS,
                          is_real ? state[0] : 0.0f);
    }

    INLINE void keep(const Kernel &kernel, index_t step) const {
        if (is_real)
            kernel.keep(group, sample, unit, step, state);
    }

    INLINE void read_ahead(const Kernel &kernel, index_t turn) {
#pragma unroll
        for (int i = 0; i < INPUTS; i++)
            inputs[i] = next_inputs[i];
        if (is_real && turn + 1 < kernel.turns())
            kernel.read_inputs(group, sample, unit, turn + 1, next_inputs);
    }

    INLINE void advance(const Kernel &kernel, index_t turn) {
        if (!is_real)
            return;
        float gates[GATES] = {};
#pragma unroll 8
        for (int part = 0; part < PARTS; part++) {
            const Sums4 sums = shared_memory().sums[part][place / UNITS][place % UNITS];
#pragma unroll
            for (int gate = 0; gate < GATES; gate++)
                gates[gate] += sums.at[gate];
        }
        kernel.advance(group, sample, unit, turn, inputs, gates, state);
    }
};

INLINE void run_samples(const Kernel &kernel, Exchange &exchange, index_t group, index_t first) {
    const Weights weights(kernel, group, blockIdx.x % BLOCKS * UNITS);
    const int samples = (int)min(kernel.batch() - first, (index_t)SAMPLES);
    Cell cells[OWNED];
    const auto for_each_cell = [&](auto work) {
#pragma unroll
        for (int i = 0; i < OWNED; i++)
            work(cells[i], i);
    };
    for_each_cell(
        [&](Cell &cell, int i) { cell.start(kernel, group, first, threadIdx.x + i * THREADS); });
#pragma unroll 1
    for (index_t turn = 0; turn < kernel.turns(); turn++) {
        for_each_cell([&](Cell &cell, int) { cell.post(exchange); });
        for_each_cell([&](Cell &cell, int) {
            cell.keep(kernel, turn);
            cell.read_ahead(kernel, turn);
        });
        exchange.collect();
        weights.multiply(samples);
        __syncthreads();
        for_each_cell([&](Cell &cell, int) { cell.advance(kernel, turn); });
    }
    for_each_cell([&](Cell &cell, int) { cell.keep(kernel, kernel.turns()); });
}

KERNEL_ENTRY(1)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    for (int i = threadIdx.x; i < sizeof(SharedMemory) / sizeof(uint4); i += THREADS)
        ((uint4 *)tile_memory)[i] = make_uint4(0, 0, 0, 0);
    wait_for_inputs();
    Exchange exchange(arguments);
    const index_t count = ceil_div(kernel.batch(), SAMPLES) * GROUPS;
#pragma unroll 1
    for (index_t work = blockIdx.x / BLOCKS; work < count; work += gridDim.x / BLOCKS)
        run_samples(kernel, exchange, work % GROUPS, work / GROUPS * SAMPLES);
}
