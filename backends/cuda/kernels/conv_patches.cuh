// A convolution with a stride of 1 fetches each pixel once, rather than once for each tap. A tile
// is a rectangle of the image, and a *patch* is the pixels under its windows, a line of channels
// for each. A tap's left operand is then just the patch, from a shifted line on.
//
// A product takes a block of 8 x 8 pixels, or of 64 in a row where the tile is one row high.

constexpr int TILE_HEIGHT = TILE_ROWS / TILE_WIDTH;
constexpr int BLOCK_WIDTH = TILE_HEIGHT == 1 ? 64 : 8;
constexpr int BLOCKS_ACROSS = TILE_WIDTH / BLOCK_WIDTH;
constexpr int PATCH_LINES = PATCH_HEIGHT * PATCH_WIDTH;
constexpr int PATCH_GROUP_BYTES = (TILE_HEIGHT == 1 ? 8 : PATCH_WIDTH) * LINE_BYTES;
constexpr int TAPS = TAPS_DOWN * TAPS_ACROSS;

// The depth is [planes, taps, channels]. With few channels, a k-tile has several taps. With many,
// each patch has one line's worth of them, and a k-tile for each tap.
constexpr int TAP_STEPS = CHANNELS / (2 * CHUNK);
constexpr bool HAS_FEW_CHANNELS = TAP_STEPS < K_TILE_STEPS;
constexpr int PLANE_PATCHES = (TAP_STEPS + K_TILE_STEPS - 1) / K_TILE_STEPS;
constexpr int PATCH_K_TILES =
    HAS_FEW_CHANNELS ? (TAPS * TAP_STEPS + K_TILE_STEPS - 1) / K_TILE_STEPS : TAPS;
constexpr int SHORT_STEPS = (HAS_FEW_CHANNELS ? TAPS * TAP_STEPS : TAP_STEPS) % K_TILE_STEPS;

INLINE index_t first_chunk_of(index_t k_tile) {
    const index_t patch = plain_div<index_t>(k_tile, PATCH_K_TILES);
    const int within = k_tile - patch * PATCH_K_TILES;
    const index_t plane = plain_div<index_t>(patch, PLANE_PATCHES);
    const int in_plane = HAS_FEW_CHANNELS
                             ? within * K_TILE_STEPS
                             : within * TAP_STEPS + (patch - plane * PLANE_PATCHES) * K_TILE_STEPS;
    return 2 * (plane * TAPS * TAP_STEPS + in_plane);
}

INLINE char *patch_at(int slot) {
    return tile_memory + PATCH_OFFSET + slot * PATCH_BYTES;
}

INLINE index_t count_row_tiles(const Kernel &kernel) {
    return kernel.images() * ceil_div(kernel.height(), TILE_HEIGHT) *
           ceil_div(kernel.width(), TILE_WIDTH);
}

// A tile's first pixel, from the `row` of its place.
INLINE Pixel corner_of(const Kernel &kernel, const Place &place) {
    const index_t tile = plain_div<index_t>(place.row, TILE_ROWS);
    const index_t across = ceil_div(kernel.width(), TILE_WIDTH);
    const index_t down = ceil_div(kernel.height(), TILE_HEIGHT);
    const index_t band = plain_div(tile, across);
    const index_t image = plain_div(band, down);
    return {image, (band - image * down) * TILE_HEIGHT, (tile - band * across) * TILE_WIDTH};
}

// Says whether row `row` of the tile's block `block` exists, and gives it or else one that does.
INLINE bool find_row(const Kernel &kernel, const Place &place, unsigned block, unsigned row,
                     index_t &found) {
    const Pixel corner = corner_of(kernel, place);
    const index_t y = corner.y + block / BLOCKS_ACROSS * 8 + row / BLOCK_WIDTH;
    const index_t x = corner.x + block % BLOCKS_ACROSS * BLOCK_WIDTH + row % BLOCK_WIDTH;
    const bool exists = corner.image < kernel.images() && y < kernel.height() && x < kernel.width();
    found = exists ? (corner.image * kernel.height() + y) * kernel.width() + x : 0;
    return exists;
}

INLINE void fetch_patch(const Kernel &kernel, const Place &place, index_t number, int slot) {
    constexpr int CHUNKS = TAP_STEPS == 1 ? 2 : TAP_STEPS == 2 ? 4 : LINE_CHUNKS;
    constexpr int TURN_LINES = PRODUCERS / CHUNKS;
    constexpr int UNROLLED = PATCH_LANES == DIRECT ? 4 : 2;
    const SwizzledTile tile = {patch_at(slot)};
    const Pixel corner = corner_of(kernel, place);
    const index_t plane = plain_div<index_t>(number, PLANE_PATCHES);
    const int chunk = producer() % CHUNKS;
    const int channel_chunk = (number - plane * PLANE_PATCHES) * LINE_CHUNKS + chunk;
    if (channel_chunk * CHUNK >= CHANNELS)
        return;
#pragma unroll UNROLLED
    for (unsigned line = producer() / CHUNKS; line < PATCH_LINES; line += TURN_LINES) {
        const Pixel pixel = {corner.image, corner.y + (int)(line / PATCH_WIDTH),
                             corner.x + (int)(line % PATCH_WIDTH), plane};
        const bool is_wanted = pixel.image < kernel.images() &&
                               pixel.y < kernel.height() + (PATCH_HEIGHT - TILE_HEIGHT) &&
                               pixel.x < kernel.width() + (PATCH_WIDTH - TILE_WIDTH);
        fetch_chunk<&Kernel::patch, PATCH_LANES>(kernel, tile.at(line, chunk), place.batch, pixel,
                                                 channel_chunk, CHANNELS, is_wanted);
    }
}

// A transposed convolution's taps go backward.
template <int COUNT, int DILATION> INLINE unsigned reach_of(unsigned tap) {
    return DILATION > 0 ? tap * DILATION : (COUNT - 1 - tap) * -DILATION;
}

// The chunk of a patch, counted from a block's first, at which a step of a k-tile starts.
INLINE unsigned step_start(unsigned k_tile, unsigned step) {
    const unsigned steps = k_tile * K_TILE_STEPS + step;
    const unsigned tap = HAS_FEW_CHANNELS ? steps / TAP_STEPS : k_tile;
    const unsigned line = reach_of<TAPS_DOWN, DILATION_DOWN>(tap / TAPS_ACROSS) * PATCH_WIDTH +
                          reach_of<TAPS_ACROSS, DILATION_ACROSS>(tap % TAPS_ACROSS);
    return line * LINE_CHUNKS + 2 * (HAS_FEW_CHANNELS ? steps % TAP_STEPS : step);
}

INLINE unsigned block_start(unsigned block) {
    return (block / BLOCKS_ACROSS * 8 * PATCH_WIDTH + block % BLOCKS_ACROSS * BLOCK_WIDTH) *
           LINE_CHUNKS;
}

// As multiply_k_tiles(), with the left operands from patches.
template <class Release, class Started>
INLINE void multiply_patches(const Place &place, Cursor<STAGES> &cursor,
                             Cursor<PATCH_STAGES> &patch, Fragments &sums, Release release,
                             Started when_started) {
    const int own_block = first_block();
    index_t number = plain_div<index_t>(place.first_k_tile, PATCH_K_TILES);
    int patches_left = (unsigned)place.k_tile_count / PATCH_K_TILES;
    int earlier_stage = -1;
    int earlier_patch = -1;
    RunningProduct running = {};
    const auto release_earlier = [&] {
        if (earlier_stage >= 0)
            release(earlier_stage);
        if (earlier_patch >= 0)
            barriers().patches.release(earlier_patch);
        earlier_stage = earlier_patch = -1;
    };
    const auto multiply = [&](unsigned k_tile, auto steps) {
        const unsigned start = chunk_number(patch_at(patch.slot));
        wait_for_k_tile(cursor);
        multiply_k_tile<PATCH_GROUP_BYTES, steps.VALUE>(
            [&](int block, int step) {
                return start + block_start(own_block + block) + step_start(k_tile, step);
            },
            cursor.slot, sums, running);
        release_earlier();
        earlier_stage = cursor.slot;
        if constexpr (!PRODUCTS_RUNNING)
            release_earlier();
        cursor.advance();
    };
    const auto multiply_all = [&](int count, auto steps) {
        constexpr int UNROLLED = TILE_COLUMNS <= 64 && !HAS_CORRECTIONS ? 3 : 1;
#pragma unroll UNROLLED
        for (int k_tile = 0; k_tile < count; k_tile++)
            multiply(k_tile, steps);
    };
    pin_fragments(sums);
#pragma unroll 1
    do {
        barriers().patches.wait_until_full(patch);
        if constexpr (SHORT_STEPS == 0) {
            multiply_all(PATCH_K_TILES, Number<K_TILE_STEPS>{});
        } else if constexpr (HAS_FEW_CHANNELS) {
            multiply_all(PATCH_K_TILES - 1, Number<K_TILE_STEPS>{});
            multiply(PATCH_K_TILES - 1, Number<SHORT_STEPS>{});
        } else if (plain_mod<index_t>(++number, PLANE_PATCHES) != 0) {
            multiply_all(PATCH_K_TILES, Number<K_TILE_STEPS>{});
        } else {
            multiply_all(PATCH_K_TILES, Number<SHORT_STEPS>{});
        }
        earlier_patch = patch.slot;
        if constexpr (!PRODUCTS_RUNNING)
            release_earlier();
        patch.advance();
    } while (--patches_left > 0);
    when_started();
    end_products(sums, running);
    release_earlier();
}
