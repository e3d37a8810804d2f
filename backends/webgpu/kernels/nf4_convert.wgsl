// NF4 and FP4; see backends/nf4_convert.h. The generator sets VALUE_TYPE, and `run_step` to call one
// of the steps below. A dispatch sees one piece of each array, but all of `nested_absmax`.

const GROUP_THREADS = 256u;
const THREAD_VALUES = 16u;

// As in blockwise.c.
struct Piece {
    count: u32,
    block_size: u32,
    block_count: u32,
    first_group: u32,
    group_count: u32, // of the whole tensor
    group_weight: f32, // in its mean
    is_nested: u32,
    zero: u32, // out of the compiler's sight
}

struct Books {
    entries: array<vec4<f32>, 4>,
    limits: array<vec4<f32>, 4>,
    ranked_codes: vec2<u32>, // 4 bits for each
    has_sign_bit: u32,
    nested: array<vec4<f32>, 64>,
}

@group(0) @binding(0) var<uniform> piece: Piece;
@group(0) @binding(1) var<uniform> books: Books;
@group(0) @binding(2) var<storage, read_write> values: array<u32>;
@group(0) @binding(3) var<storage, read_write> codes: array<u32>;
@group(0) @binding(4) var<storage, read_write> absmax: array<f32>;
@group(0) @binding(5) var<storage, read_write> absmax_codes: array<u32>;
@group(0) @binding(6) var<storage, read_write> nested_absmax: array<f32>;
@group(0) @binding(7) var<storage, read_write> nested_offset: f32;

var<workgroup> exchanged: array<u32, GROUP_THREADS>;

// Each of `team` neighbouring threads gets the greatest, or the sum, of their floats' bits.
fn fold_team(own: u32, thread: u32, team: u32, adds: bool) -> u32 {
    var folded = own;
    for (var distance = 1u; distance < team; distance *= 2u) {
        exchanged[thread] = folded;
        workgroupBarrier();
        let other = exchanged[thread ^ distance];
        folded = select(max(folded, other), bitcast<u32>(from_bits(folded) + from_bits(other)), adds);
        workgroupBarrier();
    }
    return folded;
}

fn size_bits(value: f32) -> u32 {
    return select(magnitude_bits(value), 0u, is_nan(value));
}

// Two factors whose product is the rounded reciprocal of `size`, or 0 where it has none. That of a
// huge number is subnormal, and as one factor might be taken as zero.
fn normalizer(size: u32) -> vec2<f32> {
    let is_huge = size > 0x7e000000u;
    let digits = (size & 0x7fffffu) | 0x800000u;
    let is_smaller = u32(digits > 0x800000u);
    let exponent = 253u + 2u * u32(is_huge) - (size >> 23u) - is_smaller;
    let bits = (exponent << 23u) + divide_digits(0x800000u << is_smaller, digits);
    let has_one = (size >= 0x800000u) & (size < INFINITY_BITS);
    return vec2(select(1.0, 0.25, is_huge), from_bits(select(0u, bits, has_one)));
}

fn normalized(value: f32, factors: vec2<f32>) -> f32 {
    let shrunk = from_bits(bitcast<u32>(value * factors.x) ^ piece.zero);
    return select(0.0, shrunk * factors.y, is_finite(value));
}

// The last word of an array keeps the bytes that lie past its end.
fn with_tail(word: u32, old: u32, bytes: u32) -> u32 {
    let kept = 0xffffffffu << (8u * bytes);
    return (word & ~kept) | (old & kept);
}

fn shift_of(element: u32) -> u32 {
    return 4u * (element ^ 1u);
}

// ---- Quantising ----

fn value_at(index: u32) -> f32 {
    if (index >= piece.count) {
        return 0.0;
    }
    if (VALUE_TYPE == VALUES_F32) {
        return from_bits(values[index]);
    }
    let bits = (values[index / 2u] >> (16u * (index % 2u))) & 0xffffu;
    return select(from_bits(bits << 16u), unpack2x16float(bits).x, VALUE_TYPE == VALUES_F16);
}

fn code_of(number: f32) -> u32 {
    let key = vec4(select(number, abs(number), books.has_sign_bit != 0u));
    let passed = vec4<u32>(key > books.limits[0]) + vec4<u32>(key > books.limits[1]) +
        vec4<u32>(key > books.limits[2]) + vec4<u32>(key > books.limits[3]);
    let rank = passed.x + passed.y + passed.z + passed.w;
    let ranked = select(books.ranked_codes.x, books.ranked_codes.y, rank >= 8u);
    return ((ranked >> (4u * (rank % 8u))) & 15u) + 8u * books.has_sign_bit * u32(number < 0.0);
}

fn quantize(group: u32, thread: u32) {
    let first = (group * GROUP_THREADS + thread) * THREAD_VALUES;
    var own: array<f32, THREAD_VALUES>;
    var size = 0u;
    for (var i = 0u; i < THREAD_VALUES; i++) {
        own[i] = value_at(first + i);
        size = max(size, magnitude_bits(own[i]));
    }
    size = fold_team(size, thread, piece.block_size / THREAD_VALUES, false);
    if ((first < piece.count) & (first % piece.block_size == 0u)) {
        absmax[first / piece.block_size] = from_bits(size);
    }
    let factors = normalizer(size);
    for (var start = 0u; start < THREAD_VALUES; start += 8u) {
        var word = 0u;
        for (var i = 0u; i < 8u; i++) {
            word |= code_of(normalized(own[start + i], factors)) << shift_of(i);
        }
        let at = first + start;
        if (at + 6u < piece.count) {
            codes[at / 8u] = word;
        } else if (at < piece.count) {
            codes[at / 8u] = with_tail(word, codes[at / 8u], (piece.count - at + 1u) / 2u);
        }
    }
}

// ---- Dequantising ----

fn nested_entry(code: u32) -> f32 {
    return books.nested[code / 4u][code % 4u];
}

// The product is rounded before the offset is added.
fn absmax_of(block: u32) -> f32 {
    if (piece.is_nested == 0u) {
        return absmax[block];
    }
    let code = (absmax_codes[block / 4u] >> (8u * (block % 4u))) & 255u;
    let centred = nested_entry(code) * nested_absmax[piece.first_group + block / GROUP_THREADS];
    return from_bits(bitcast<u32>(centred) ^ piece.zero) + nested_offset;
}

fn narrowed(value: f32) -> u32 {
    return select(encode_bfloat16(value), encode_float16(value), VALUE_TYPE == VALUES_F16);
}

// A thread takes two values at a time, so that neighbouring threads write neighbouring words.
fn dequantize(group: u32, thread: u32) {
    exchanged[thread] = bitcast<u32>(books.entries[thread % 16u / 4u][thread % 4u]);
    workgroupBarrier();
    for (var turn = 0u; turn < THREAD_VALUES; turn += 2u) {
        let at = (group * THREAD_VALUES + turn) * GROUP_THREADS + 2u * thread;
        if (at >= piece.count) {
            break;
        }
        let both = codes[at / 8u] >> (4u * (at % 8u));
        let scale = absmax_of(at / piece.block_size);
        let even = from_bits(exchanged[(both >> 4u) & 15u]) * scale;
        let odd = from_bits(exchanged[both & 15u]) * scale;
        let is_whole = at + 1u < piece.count;
        if (VALUE_TYPE == VALUES_F32) {
            values[at] = bitcast<u32>(even);
            if (is_whole) {
                values[at + 1u] = bitcast<u32>(odd);
            }
        } else if (is_whole) {
            values[at / 2u] = narrowed(even) | (narrowed(odd) << 16u);
        } else {
            values[at / 2u] = with_tail(narrowed(even), values[at / 2u], 2u);
        }
    }
}

// ---- Nested statistics. A group's share of the offset waits in `nested_absmax`. ----

fn sum_groups(group: u32, thread: u32) {
    let block = group * GROUP_THREADS + thread;
    let own = select(0.0, absmax[min(block, piece.block_count - 1u)], block < piece.block_count);
    let mean = fold_team(bitcast<u32>(own / f32(GROUP_THREADS)), thread, GROUP_THREADS, true);
    if (thread == 0u) {
        nested_absmax[piece.first_group + group] = from_bits(mean) * piece.group_weight;
    }
}

fn find_offset(group: u32, thread: u32) {
    var sum = 0.0;
    for (var other = thread; other < piece.group_count; other += GROUP_THREADS) {
        sum += nested_absmax[other];
    }
    let total = fold_team(bitcast<u32>(sum), thread, GROUP_THREADS, true);
    if (thread == 0u) {
        nested_offset = from_bits(total);
    }
}

fn nest_groups(group: u32, thread: u32) {
    let block = group * GROUP_THREADS + thread;
    let exists = block < piece.block_count;
    let centred = select(0.0, absmax[min(block, piece.block_count - 1u)] - nested_offset, exists);
    let widest = fold_team(size_bits(centred), thread, GROUP_THREADS, false);
    if (thread == 0u) {
        nested_absmax[piece.first_group + group] = from_bits(widest);
    }
    let number = normalized(centred, normalizer(widest));
    var code = 0u;
    for (var stride = 128u; stride > 0u; stride /= 2u) {
        let limit = (nested_entry(code + stride - 1u) + nested_entry(code + stride)) / 2.0;
        code += select(0u, stride, number > limit);
    }
    exchanged[thread] = code << (8u * (thread % 4u));
    workgroupBarrier();
    if (exists & (thread % 4u == 0u)) {
        var word = exchanged[thread] | exchanged[thread + 1u] | exchanged[thread + 2u] |
            exchanged[thread + 3u];
        if (block + 4u > piece.block_count) {
            word = with_tail(word, absmax_codes[block / 4u], piece.block_count - block);
        }
        absmax_codes[block / 4u] = word;
    }
}

@compute @workgroup_size(GROUP_THREADS)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    run_step(place.x, thread);
}
