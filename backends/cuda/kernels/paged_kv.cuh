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

// Past the first-level cache, which the tables are to stay in.
template <int BYTES> INLINE Words load_codes(const void *from) {
    Words words = {};
    if constexpr (BYTES == 8)
        asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words.at[0]), "=r"(words.at[1])
                     : "l"(from));
    else if constexpr (BYTES == 4)
        asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(words.at[0]) : "l"(from));
    else
        asm volatile("ld.global.cg.u16 %0, [%1];" : "=r"(words.at[0]) : "l"(from));
    return words;
}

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
    static constexpr bool IS_DENSE = CHUNKS % WARP == 0 && Tile::CHUNKS * CHUNK == LENGTH;

    Words codes[ITEMS];
    u32 coded_lines; // whose codes are waiting
    u32 scale;       // of this lane's line

    INLINE static void ask_early(const PagedLine &line) {
        const int bytes = LENGTH / CHUNK * (line.scale ? CODE_BYTES : CHUNK_BYTES);
#pragma unroll
        for (int offset = 0; offset < LENGTH / CHUNK * CHUNK_BYTES; offset += 64)
            if (line.start && offset < bytes)
                prefetch(line.start + offset);
        if (BITS > 0 && line.scale)
            prefetch(line.scale);
    }

    INLINE static int line_of(int item) {
        return (WARP * item + threadIdx.x % WARP) / Tile::CHUNKS;
    }

    INLINE static int chunk_of(int item) {
        return (WARP * item + threadIdx.x % WARP) % Tile::CHUNKS;
    }

    // All lines lie one after another, as inside a page, so their chunks need no looking up.
    INLINE void start_run(const char *first, Tile tile) {
        const int lane = threadIdx.x % WARP;
        if constexpr (BITS > 0) {
            if (coded_lines != 0) {
#pragma unroll
                for (int i = 0; i < ITEMS; i++)
                    codes[i] =
                        load_codes<CODE_BYTES>(first + lane * CODE_BYTES + i * WARP * CODE_BYTES);
                return;
            }
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            copy_chunk(tile.at(line_of(i), chunk_of(i)),
                       first + lane * CHUNK_BYTES + i * WARP * CHUNK_BYTES, true);
    }

    // This is rare, so codes are unpacked at once.
    INLINE void fetch_apart(const PagedLine &own, Tile tile) {
#pragma unroll 2
        for (int i = 0; i < ITEMS; i++) {
            const int line = line_of(i);
            const int chunk = chunk_of(i);
            const char *from = (const char *)__shfl_sync(WHOLE_WARP, (u64)own.start, line);
            const u32 own_scale = BITS > 0 ? __shfl_sync(WHOLE_WARP, scale, line) : 0;
            const bool is_present = from && chunk * CHUNK < LENGTH;
            if (line >= WARP_LINES)
                continue;
            if (!is_present || !(coded_lines >> line & 1))
                copy_chunk(tile.at(line, chunk), from + chunk * CHUNK_BYTES, is_present);
            else if constexpr (BITS > 0)
                unpack_chunk<BITS>(tile.at(line, chunk),
                                   load_codes<CODE_BYTES>(from + chunk * CODE_BYTES), own_scale);
        }
        coded_lines = 0;
    }

    INLINE void start(const PagedLine &own, Tile tile) {
        const int lane = threadIdx.x % WARP;
        const bool is_coded = BITS > 0 && lane < WARP_LINES && own.scale;
        coded_lines = BITS > 0 ? __ballot_sync(WHOLE_WARP, is_coded) : 0;
        scale = is_coded ? *(const u16 *)own.scale : 0;
        const char *first = (const char *)__shfl_sync(WHOLE_WARP, (u64)own.start, 0);
        const int pitch = Tile::CHUNKS * (is_coded ? CODE_BYTES : CHUNK_BYTES);
        const bool follows =
            first && own.start == first + lane * pitch && is_coded == (coded_lines & 1);
        if (IS_DENSE && __all_sync(WHOLE_WARP, follows || lane >= WARP_LINES))
            start_run(first, tile);
        else
            fetch_apart(own, tile);
    }

    INLINE void finish(Tile tile) const {
        if constexpr (BITS > 0) {
            if (coded_lines == 0)
                return;
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                unpack_chunk<BITS>(tile.at(line_of(i), chunk_of(i)), codes[i],
                                   __shfl_sync(WHOLE_WARP, scale, line_of(i)));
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
