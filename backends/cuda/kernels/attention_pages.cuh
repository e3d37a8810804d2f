// Fetches keys and values from pages. A warp takes WARP_LINES neighbouring lines of a tile, and a
// lane looks one of them up for all. Exact lines are copied. Codes wait in registers while the tile
// before is multiplied, and are then unpacked.

constexpr int WARP_LINES = TILE_KEYS / (THREADS / WARP);
static_assert(WARP_LINES <= WARP);

// Lanes that have no line in this tile prefetch theirs in a later one.
constexpr int TILES_AHEAD = 2;

struct PagedLine {
    const char *start; // null for zeros
    const F16 *scale;  // null unless it holds codes
};

// Four codes, one in each byte, to which half of their range has been added.
template <int BITS> INLINE u32 unsigned_codes(const Words &codes, int quad) {
    if constexpr (BITS == 8)
        return codes.at[quad] ^ 0x80808080;
    const u32 nibbles = codes.at[0] ^ 0x88888888;
    return __byte_perm(nibbles, nibbles >> 4, quad == 0 ? 0x5140 : 0x7362) & 0x0f0f0f0f;
}

// A byte after 0x64 is the half 1024 + byte, and after 0x4b0000 the float 2^23 + byte.
template <int BITS> INLINE void unpack_chunk(char *to, const Words &codes, u32 scale) {
    constexpr u32 BIAS = 1 << (BITS - 1);
#if OPERAND == OPERAND_F16
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = __byte_perm(unsigned_codes<BITS>(codes, i / 2), 0x64, i % 2 ? 0x4342 : 0x4140);
        asm("sub.f16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"((0x6400 + BIAS) * 0x10001));
        asm("mul.f16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(scale * 0x10001));
    }
    *(uint4 *)to = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
#else
    float values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const u32 bits =
            __byte_perm(unsigned_codes<BITS>(codes, i / 4), 0x4b000000, 0x7440 + i % 4);
        values[i] = (bit_cast<float>(bits) - (8388608.0f + BIAS)) * F16::decode(scale);
    }
    store_chunk(to, values);
#endif
}

// A warp's lines of keys or of values, of LENGTH elements, on their way to a tile.
template <int BITS, int LENGTH, class Tile> struct PagedLines {
    static constexpr int CHUNKS = WARP_LINES * Tile::CHUNKS;
    static constexpr int ITEMS = (CHUNKS + WARP - 1) / WARP;
    static constexpr int CODE_BYTES = CHUNK * BITS / 8; // for a chunk

    Words codes[ITEMS];
    u32 coded_lines;
    u32 scale; // of this lane's line

    INLINE static void ask_early(const PagedLine &line) {
        const int bytes = LENGTH / CHUNK * (line.scale ? CODE_BYTES : CHUNK_BYTES);
#pragma unroll
        for (int offset = 0; offset < LENGTH / CHUNK * CHUNK_BYTES; offset += 64)
            if (line.start && offset < bytes)
                prefetch(line.start + offset);
        if (BITS > 0 && line.scale)
            prefetch(line.scale);
    }

    INLINE void start(const PagedLine &own, Tile tile) {
        const int lane = threadIdx.x % WARP;
        if constexpr (BITS > 0) {
            coded_lines = __ballot_sync(WHOLE_WARP, own.scale != nullptr);
            scale = own.scale && lane < WARP_LINES ? *(const u16 *)own.scale : 0;
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const int line = (unsigned)(WARP * i + lane) / Tile::CHUNKS;
            const int chunk = (unsigned)(WARP * i + lane) % Tile::CHUNKS;
            const char *from = (const char *)__shfl_sync(WHOLE_WARP, (u64)own.start, line);
            const bool exists = CHUNKS % WARP == 0 || line < WARP_LINES;
            const bool is_present = from && chunk * CHUNK < LENGTH;
            const bool is_coded = BITS > 0 && (coded_lines >> line & 1);
            if constexpr (BITS > 0) {
                codes[i] = {};
                if (exists && is_coded && is_present)
                    codes[i] = load_words<Path::EARLY, CODE_BYTES>(from + chunk * CODE_BYTES);
            }
            if (exists && !is_coded)
                copy_chunk(tile.at(line, chunk), from + chunk * CHUNK_BYTES, is_present);
        }
    }

    INLINE void finish(Tile tile) const {
        if constexpr (BITS > 0) {
#pragma unroll
            for (int i = 0; i < ITEMS; i++) {
                const int line = (unsigned)(WARP * i + threadIdx.x % WARP) / Tile::CHUNKS;
                const int chunk = (unsigned)(WARP * i + threadIdx.x % WARP) % Tile::CHUNKS;
                const u32 own_scale = __shfl_sync(WHOLE_WARP, scale, line);
                if ((CHUNKS % WARP == 0 || line < WARP_LINES) && (coded_lines >> line & 1))
                    unpack_chunk<BITS>(tile.at(line, chunk), codes[i], own_scale);
            }
        }
    }
};

// One tile of keys and values: look it up, start it once its stage is free, and finish it.
struct PagedFetch {
    PagedLines<KEY_CODE_BITS, DEPTH, KeyTile> keys;
    PagedLines<VALUE_CODE_BITS, WIDTH, ValueTile> values;
    PagedLine key = {};
    PagedLine value = {};
    bool is_wanted;

    INLINE static int first_line() {
        return threadIdx.x / WARP * WARP_LINES;
    }

    INLINE PagedFetch(const Kernel &kernel, const Work &work, index_t first_key) {
        const int turn = threadIdx.x % WARP / WARP_LINES;
        const index_t line =
            first_key + first_line() + threadIdx.x % WARP_LINES + turn * TILES_AHEAD * TILE_KEYS;
        is_wanted = first_key < work.end_key;
        if (line < work.end_key && turn <= READS_A_CACHE) {
            key.start = (const char *)kernel.key_line(work.batch, line, key.scale);
            value.start = (const char *)kernel.value_line(work.batch, line, value.scale);
        }
    }

    INLINE void start(int stage) {
        if (is_wanted) {
            keys.start(key, key_tile(stage).from(first_line()));
            values.start(value, value_tile(stage).from(first_line()));
        }
        commit_copies();
        if (READS_A_CACHE && threadIdx.x % WARP >= WARP_LINES) {
            keys.ask_early(key);
            values.ask_early(value);
        }
    }

    INLINE void finish(int stage) const {
        if (is_wanted) {
            keys.finish(key_tile(stage).from(first_line()));
            values.finish(value_tile(stage).from(first_line()));
        }
    }
};
