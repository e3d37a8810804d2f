// Linear attention, token by token:  S = decay S;  S += k (rate (v - S' k))';  o = S' q.
//
// Each column of a head's state evolves alone. A team of 8 *workers* keeps a few in registers from
// the first token to the last. The block's other threads, its *loaders*, fetch the next tile of
// tokens meanwhile, and store the outputs of the one before.

constexpr int TEAM = 8;
constexpr int WORKERS = TEAM * TILE_COLUMNS / TEAM_COLUMNS;
constexpr int LOADERS = THREADS - WORKERS;
constexpr int QUADS = PADDED_DEPTH / (4 * TEAM); // of a worker, in each column
constexpr int WORKER_ELEMENTS = 4 * QUADS * TEAM_COLUMNS;

struct Stage {
    float keys[TILE_TOKENS][PADDED_DEPTH];
    float queries[TILE_TOKENS][PADDED_DEPTH];
    float values[TILE_TOKENS][TILE_COLUMNS];
    float decays[TILE_TOKENS];
    float rates[TILE_TOKENS];
};

// The state passes through here, so that memory is read and written in whole sectors.
struct Shared {
    Stage even;
    union {
        Stage odd;
        float state[TILE_COLUMNS][PADDED_DEPTH + 4];
    };
    float outputs[2][TILE_TOKENS][TILE_COLUMNS];
};

extern __shared__ __align__(16) char block_memory[];

INLINE Shared &shared() {
    return *(Shared *)block_memory;
}

INLINE Stage &stage_of(index_t tile) {
    return tile % 2 ? shared().odd : shared().even;
}

struct Place {
    index_t batch;
    index_t column;
};

INLINE int tokens_in(const Kernel &kernel, index_t tile) {
    return min(kernel.tokens() - tile * TILE_TOKENS, (index_t)TILE_TOKENS);
}

// ---- Loaders ----

// Calls `work` with each of the loader's turns and the item, below COUNT, that it has in it.
template <int COUNT, class Work> INLINE void for_each_item(Work work) {
#pragma unroll
    for (int turn = 0; turn * LOADERS < COUNT; turn++) {
        const unsigned item = turn * LOADERS + threadIdx.x - WORKERS;
        if (COUNT % LOADERS == 0 || item < COUNT)
            work(turn, item);
    }
}

// All loads come before the first store, so they are in flight together. A surplus token or column
// repeats the last.
INLINE void load_tile(const Kernel &kernel, const Place &place, index_t tile) {
    constexpr int LINE_QUADS = PADDED_DEPTH / 4;
    constexpr int LINE_ITEMS = TILE_TOKENS * LINE_QUADS;
    constexpr int VALUE_ITEMS = TILE_TOKENS * TILE_COLUMNS;
    const auto token_at = [&](int row) {
        return min(tile * TILE_TOKENS + row, kernel.tokens() - 1);
    };
    float keys[(LINE_ITEMS + LOADERS - 1) / LOADERS][4] = {};
    float queries[(LINE_ITEMS + LOADERS - 1) / LOADERS][4] = {};
    float values[(VALUE_ITEMS + LOADERS - 1) / LOADERS];
    for_each_item<LINE_ITEMS>([&](int turn, unsigned item) {
        const index_t token = token_at(item / LINE_QUADS);
#pragma unroll
        for (int i = 0; i < 4; i += LANES) {
            const int group = (item % LINE_QUADS * 4 + i) / LANES;
            if (DEPTH == PADDED_DEPTH || group < DEPTH / LANES) {
                kernel.key(place.batch, token, group, keys[turn] + i);
                kernel.query(place.batch, token, group, queries[turn] + i);
            }
        }
    });
    for_each_item<VALUE_ITEMS>([&](int turn, unsigned item) {
        values[turn] =
            kernel.value(place.batch, token_at(item / TILE_COLUMNS),
                         min(place.column + (int)(item % TILE_COLUMNS), kernel.columns() - 1));
    });
    const int row = threadIdx.x % TILE_TOKENS;
    const float decay = kernel.decay(place.batch, token_at(row));
    const float rate = kernel.rate(place.batch, token_at(row));

    Stage &stage = stage_of(tile);
    const auto quad = [](const float(&at)[4]) { return make_float4(at[0], at[1], at[2], at[3]); };
    for_each_item<LINE_ITEMS>([&](int turn, unsigned item) {
        ((float4 *)stage.keys)[item] = quad(keys[turn]);
        ((float4 *)stage.queries)[item] = quad(queries[turn]);
    });
    for_each_item<VALUE_ITEMS>(
        [&](int turn, unsigned item) { ((float *)stage.values)[item] = values[turn]; });
    if (threadIdx.x - WORKERS < TILE_TOKENS) {
        stage.decays[row] = decay;
        stage.rates[row] = rate;
    }
}

INLINE void store_outputs(const Kernel &kernel, const Place &place, index_t tile) {
    for_each_item<TILE_TOKENS * TILE_COLUMNS>([&](int, unsigned item) {
        const int row = item / TILE_COLUMNS;
        const int column = item % TILE_COLUMNS;
        if (STORES_OUTPUTS && row < tokens_in(kernel, tile) &&
            place.column + column < kernel.columns())
            kernel.store_output(place.batch, tile * TILE_TOKENS + row, place.column + column,
                                shared().outputs[tile % 2][row][column]);
    });
}

// ---- Workers ----

// A worker's share of a line: every eighth group of four.
struct Line {
    float4 quads[QUADS];
};

INLINE Line read_line(const float *from) {
    Line line;
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        line.quads[i] = ((const float4 *)from)[i * TEAM + threadIdx.x % TEAM];
    return line;
}

// The worker's part of a dot product.
INLINE float dot(const Line &left, const Line &right) {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        even = fmaf(left.quads[i].x, right.quads[i].x, even);
        odd = fmaf(left.quads[i].y, right.quads[i].y, odd);
        even = fmaf(left.quads[i].z, right.quads[i].z, even);
        odd = fmaf(left.quads[i].w, right.quads[i].w, odd);
    }
    return even + odd;
}

template <int COUNT> INLINE void add_across_team(float (&parts)[COUNT]) {
#pragma unroll
    for (int distance = TEAM / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            parts[i] += __shfl_xor_sync(WHOLE_WARP, parts[i], distance);
    }
}

// Member i of the team gets the sum of all members' `parts[i]`. Each shuffle halves what is left.
INLINE float add_and_deal(float (&parts)[TEAM]) {
#pragma unroll
    for (int half = TEAM / 2; half > 0; half /= 2) {
        const bool is_upper = threadIdx.x & half;
#pragma unroll
        for (int i = 0; i < half; i++)
            parts[i] = (is_upper ? parts[half + i] : parts[i]) +
                       __shfl_xor_sync(WHOLE_WARP, is_upper ? parts[i] : parts[half + i], half);
    }
    return parts[0];
}

typedef Line State[TEAM_COLUMNS];

INLINE int team_column() {
    return threadIdx.x % WORKERS / TEAM * TEAM_COLUMNS;
}

// Leaves the worker's part of each output. Only the sums for the next state wait for shuffles.
INLINE void take_token(const Stage &stage, int row, State &state, float (&parts)[TEAM_COLUMNS]) {
    const Line key = read_line(stage.keys[row]);
    const Line query = read_line(stage.queries[row]);
    const float decay = stage.decays[row];
    float recalled[TEAM_COLUMNS];
    if constexpr (HAS_RATE) {
#pragma unroll
        for (int column = 0; column < TEAM_COLUMNS; column++)
            recalled[column] = dot(state[column], key);
        add_across_team(recalled);
    }
#pragma unroll
    for (int column = 0; column < TEAM_COLUMNS; column++) {
        float written = stage.values[row][team_column() + column];
        if constexpr (HAS_RATE)
            written = stage.rates[row] * fmaf(-decay, recalled[column], written);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float4 &own = state[column].quads[i];
            own.x = fmaf(key.quads[i].x, written, decay * own.x);
            own.y = fmaf(key.quads[i].y, written, decay * own.y);
            own.z = fmaf(key.quads[i].z, written, decay * own.z);
            own.w = fmaf(key.quads[i].w, written, decay * own.w);
        }
        parts[column] = dot(state[column], query);
    }
}

// Outputs are added up for 8 tokens at a time, and then for each that is left.
INLINE void take_tile(const Kernel &kernel, index_t tile, State &state) {
    const Stage &stage = stage_of(tile);
    auto &outputs = shared().outputs[tile % 2];
    const int count = tokens_in(kernel, tile);
    int row = 0;
#pragma unroll 1
    for (; row + TEAM <= count; row += TEAM) {
        float parts[TEAM][TEAM_COLUMNS];
#pragma unroll
        for (int i = 0; i < TEAM; i++)
            take_token(stage, row + i, state, parts[i]);
#pragma unroll
        for (int column = 0; column < TEAM_COLUMNS && STORES_OUTPUTS; column++) {
            float own[TEAM];
#pragma unroll
            for (int i = 0; i < TEAM; i++)
                own[i] = parts[i][column];
            outputs[row + threadIdx.x % TEAM][team_column() + column] = add_and_deal(own);
        }
    }
#pragma unroll 1
    for (; row < count; row++) {
        float parts[TEAM_COLUMNS];
        take_token(stage, row, state, parts);
        add_across_team(parts);
#pragma unroll
        for (int column = 0; column < TEAM_COLUMNS && threadIdx.x % TEAM == 0; column++)
            outputs[row][team_column() + column] = parts[column];
    }
}

// Calls `work` with each of the worker's turns, its place in the state, and whether that exists.
template <class Work>
INLINE void for_each_element(const Kernel &kernel, const Place &place, Work work) {
#pragma unroll
    for (int turn = 0; turn < WORKER_ELEMENTS; turn++) {
        const unsigned item = turn * WORKERS + threadIdx.x;
        const int channel = STATE_LIES_ALONG_DEPTH ? item % PADDED_DEPTH : item / TILE_COLUMNS;
        const int column = STATE_LIES_ALONG_DEPTH ? item / PADDED_DEPTH : item % TILE_COLUMNS;
        work(turn, channel, column,
             (DEPTH == PADDED_DEPTH || channel < DEPTH) &&
                 place.column + column < kernel.columns());
    }
}

INLINE void load_state(const Kernel &kernel, const Place &place) {
    float held[WORKER_ELEMENTS];
    for_each_element(kernel, place, [&](int turn, int channel, int column, bool exists) {
        held[turn] = exists ? kernel.past(place.batch, channel, place.column + column) : 0;
    });
    for_each_element(kernel, place, [&](int turn, int channel, int column, bool) {
        shared().state[column][channel] = held[turn];
    });
}

INLINE void store_state(const Kernel &kernel, const Place &place) {
    for_each_element(kernel, place, [&](int, int channel, int column, bool exists) {
        if (exists)
            kernel.store_state(place.batch, channel, place.column + column,
                               shared().state[column][channel]);
    });
}

INLINE void run_block(const Kernel &kernel, const Place &place) {
    const index_t tiles = (kernel.tokens() + TILE_TOKENS - 1) / TILE_TOKENS;
    const bool is_worker = threadIdx.x < WORKERS;
    const auto own_columns = shared().state + team_column();
    if (is_worker)
        load_state(kernel, place);
    else if (tiles > 0)
        load_tile(kernel, place, 0);
    __syncthreads();
    State state;
#pragma unroll
    for (int column = 0; column < TEAM_COLUMNS; column++)
        state[column] = read_line(own_columns[column]);
    __syncthreads();
#pragma unroll 1
    for (index_t tile = 0; tile < tiles; tile++) {
        if (is_worker) {
            take_tile(kernel, tile, state);
        } else {
            if (tile > 0)
                store_outputs(kernel, place, tile - 1);
            if (tile + 1 < tiles)
                load_tile(kernel, place, tile + 1);
        }
        __syncthreads();
    }
    if (is_worker) {
#pragma unroll
        for (int i = 0; i < TEAM_COLUMNS * QUADS; i++)
            ((float4 *)own_columns[i / QUADS])[i % QUADS * TEAM + threadIdx.x % TEAM] =
                state[i / QUADS].quads[i % QUADS];
    } else if (tiles > 0) {
        store_outputs(kernel, place, tiles - 1);
    }
    __syncthreads();
    if (STORES_STATE && is_worker)
        store_state(kernel, place);
}

KERNEL_ENTRY(1)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t across = (kernel.columns() + TILE_COLUMNS - 1) / TILE_COLUMNS;
    wait_for_inputs();
    for_each_block(kernel.batches() * across, [&](index_t block) {
        run_block(kernel, {block / across, block % across * TILE_COLUMNS});
        __syncthreads();
    });
}
