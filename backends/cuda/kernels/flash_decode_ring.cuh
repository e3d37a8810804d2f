// A warp's own ring of STAGES slots, through which it streams keys and values. It takes them in
// spans of 32, of which each lane looks one up. A span's coded lines fill one slot, and its others
// one for each half. No warp waits for another.

constexpr int SPAN_STRIDE = WARP * KEY_WARPS * SPLIT_K;
static_assert(WARP_KEYS == WARP / 2 && STAGES >= 2);

struct SlotLabel {
    i64 first_key;
    u32 lines; // those that it holds, a bit for each; none once the keys are done
    u32 is_coded;
};

// A copy takes four bytes at least, so a scale comes with its neighbour.
struct alignas(16) SlotScales {
    u32 words[WARP];
    u32 are_high;

    INLINE void fetch(const F16 *scale) {
        const int lane = threadIdx.x % WARP;
#if GPU_ARCH >= 80
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(words + lane)),
            "l"((u64)scale & ~(u64)3), "r"(scale ? 4 : 0)
            : "memory");
#else
        words[lane] = scale ? *(const u32 *)((u64)scale & ~(u64)3) : 0;
#endif
        const u32 high = __ballot_sync(WHOLE_WARP, (u64)scale & 2);
        if (lane == 0)
            are_high = high;
    }

    INLINE float own() const {
        const int lane = threadIdx.x % WARP;
        return F16::decode(words[lane] >> 16 * (are_high >> lane & 1));
    }
};

struct Slot {
    char *start;

    INLINE Slot(int warp, int stage) {
        start = tile_memory + RING_OFFSET + (warp * STAGES + stage) * SLOT_BYTES;
    }

    INLINE SlotLabel &label() const {
        return *(SlotLabel *)start;
    }

    INLINE KeyTile keys() const {
        return KeyTile{start + sizeof(SlotLabel)};
    }

    INLINE ValueTile values() const {
        return ValueTile{keys().at(WARP_KEYS, 0)};
    }

#if CODE_BITS
    INLINE KeyCodes key_codes() const {
        return KeyCodes{start + sizeof(SlotLabel)};
    }

    INLINE ValueCodes value_codes() const {
        return ValueCodes{key_codes().at(WARP, 0)};
    }

    // Of the keys, and then of the values.
    INLINE SlotScales *scales() const {
        return (SlotScales *)value_codes().at(WARP, 0);
    }

    static_assert(sizeof(SlotLabel) + WARP * (KeyCodes::PITCH + ValueCodes::PITCH) +
                      2 * sizeof(SlotScales) <=
                  SLOT_BYTES);
#endif
    static_assert(sizeof(SlotLabel) + WARP_KEYS * (KeyTile::PITCH + ValueTile::PITCH) <=
                  SLOT_BYTES);
};

// Copies the lines of CHUNKS chunks that lanes `first_lane` and on have found, and zeros for null.
template <int LINES, int CHUNKS, class Tile>
INLINE void copy_lines(Tile tile, const void *own, int first_lane) {
    constexpr int ACROSS = Tile::CHUNKS > 4 ? 8 : Tile::CHUNKS > 2 ? 4 : 2; // lanes for a line
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int first_line = 0; first_line < LINES; first_line += WARP / ACROSS) {
        const int line = first_line + lane / ACROSS;
        const char *from = (const char *)__shfl_sync(WHOLE_WARP, (u64)own, first_lane + line);
#pragma unroll
        for (int first = 0; first < Tile::CHUNKS; first += ACROSS) {
            const int chunk = first + lane % ACROSS;
            if (first + ACROSS <= Tile::CHUNKS || chunk < Tile::CHUNKS)
                copy_chunk(tile.at(line, chunk), from + chunk * CHUNK_BYTES,
                           from && (first + ACROSS <= CHUNKS || chunk < CHUNKS));
        }
    }
}

// Copies a chunk in each of COUNT rounds. The L2 cache lets them go first, and so keeps the other
// kernels' code and activations.
template <int COUNT, int TO_STEP> INLINE void copy_chunks_once(char *to, const char *from) {
#if GPU_ARCH < 80
#pragma unroll
    for (int round = 0; round < COUNT; round++)
        copy_chunk(to + round * TO_STEP, from + round * WARP * CHUNK_BYTES, true);
#else
    // CUDA 13.0's assembler makes an illegal instruction of a policy beside an address that it has
    // split into a lane's part and a warp's. It cannot split what comes from a shuffle.
    const unsigned address = __shfl_sync(WHOLE_WARP, shared_address(to), threadIdx.x % WARP);
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll
    for (int round = 0; round < COUNT; round++)
        asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;"
                     :
                     : "r"(address + round * TO_STEP), "l"(from + round * WARP * CHUNK_BYTES),
                       "l"(policy)
                     : "memory");
#endif
}

// Copies lines that lie one after another, as inside a page.
template <int LINES, class Tile> INLINE void copy_run(Tile tile, const void *own, int first_lane) {
    constexpr int CHUNKS = Tile::CHUNKS;
    static_assert(LINES * CHUNKS % WARP == 0);
    const int lane = threadIdx.x % WARP;
    const char *from = (const char *)own + ((first_lane - lane) * CHUNKS + lane) * CHUNK_BYTES;
    if constexpr (WARP % CHUNKS == 0) {
        copy_chunks_once<LINES * CHUNKS / WARP, WARP / CHUNKS * Tile::PITCH>(
            tile.at(lane / CHUNKS, lane % CHUNKS), from);
    } else {
#pragma unroll
        for (int first = 0; first < LINES * CHUNKS; first += WARP)
            copy_chunk(tile.at((first + lane) / CHUNKS, (first + lane) % CHUNKS),
                       from + first * CHUNK_BYTES, true);
    }
}

INLINE bool follows_first_lane(const void *line, int bytes) {
    const u64 first = __shfl_sync(WHOLE_WARP, (u64)line, 0);
    return (u64)line == first + threadIdx.x % WARP * bytes;
}

// What a warp has yet to fetch of one span.
struct Span {
    index_t first_key;
    index_t end_key; // of all spans
    u32 coded_lines;
    u32 other_lines;
    bool is_run; // all its keys lie one after another, and so do its values
    const void *key;
    const void *value;
    const F16 *key_scale;
    const F16 *value_scale;

    INLINE Span(const Kernel &kernel, index_t batch, index_t first, index_t end) {
        const index_t own = first + threadIdx.x % WARP;
        const bool exists = own < end;
        first_key = first;
        end_key = end;
        key = value = key_scale = value_scale = nullptr;
        if (exists) {
            key = kernel.key_line(batch, own, key_scale);
            value = kernel.value_line(batch, own, value_scale);
        }
        coded_lines = CODE_BITS ? __ballot_sync(WHOLE_WARP, key_scale != nullptr) : 0;
        other_lines = __ballot_sync(WHOLE_WARP, exists) & ~coded_lines;
        const bool follows = follows_first_lane(key, line_bytes<DEPTH>()) &
                             follows_first_lane(value, line_bytes<WIDTH>());
        is_run = DEPTH == PADDED_DEPTH && WIDTH == PADDED_WIDTH &&
                 (coded_lines == 0 || other_lines == 0) && __all_sync(WHOLE_WARP, follows);
    }

    template <int LENGTH> INLINE int line_bytes() const {
        return coded_lines != 0 ? LENGTH * CODE_BITS / 8 : LENGTH / CHUNK * CHUNK_BYTES;
    }

    INLINE SlotLabel fetch_some(Slot slot) {
#if CODE_BITS
        if (coded_lines != 0) {
            const SlotLabel label = {first_key, coded_lines, true};
            if (is_run) {
                copy_run<WARP>(slot.key_codes(), key, 0);
                copy_run<WARP>(slot.value_codes(), value, 0);
            } else {
                copy_lines<WARP, KeyCodes::CHUNKS>(slot.key_codes(), key_scale ? key : nullptr, 0);
                copy_lines<WARP, ValueCodes::CHUNKS>(slot.value_codes(),
                                                     key_scale ? value : nullptr, 0);
            }
            slot.scales()[0].fetch(key_scale);
            slot.scales()[1].fetch(value_scale);
            coded_lines = 0;
            return label;
        }
#endif
        if (other_lines == 0)
            return SlotLabel{};
        const int first_lane = other_lines & 0xffff ? 0 : WARP_KEYS;
        const SlotLabel label = {first_key + first_lane, other_lines >> first_lane & 0xffff, false};
        const bool is_coded = CODE_BITS && key_scale;
        if (is_run) {
            copy_run<WARP_KEYS>(slot.keys(), key, first_lane);
            copy_run<WARP_KEYS>(slot.values(), value, first_lane);
        } else {
            copy_lines<WARP_KEYS, DEPTH / CHUNK>(slot.keys(), is_coded ? nullptr : key, first_lane);
            copy_lines<WARP_KEYS, WIDTH / CHUNK>(slot.values(), is_coded ? nullptr : value,
                                                 first_lane);
        }
        other_lines &= ~(0xffffu << first_lane);
        return label;
    }
};

// A span is looked up just before it is copied: a load that follows copies waits for them.
INLINE void fill_slot(const Kernel &kernel, index_t batch, Span &span, Slot slot) {
    if ((span.coded_lines | span.other_lines) == 0 && span.first_key < span.end_key)
        span = Span(kernel, batch, span.first_key + SPAN_STRIDE, span.end_key);
    const SlotLabel label = span.fetch_some(slot);
    commit_copies();
    if (threadIdx.x % WARP == 0)
        slot.label() = label;
}
