// What a launch gives a shader. Like all library files, it holds declarations between blank lines,
// and a shader gets only those that it names.

struct Launch {
    first_site: u32,
    probe_iterations: u32,
    zeros: vec2<u32>,
    symbol_numbers: array<vec4<u32>, SYMBOL_QUADS>,
}

@group(0) @binding(0) var<uniform> launch: Launch;

@group(0) @binding(1) var<uniform> symbol_pairs: array<vec4<i32>, SYMBOL_PAIRS>;

// Symbols are int64, and the host has checked that those we read fit in the low word.
fn symbol_at(position: u32) -> i32 {
    let number = launch.symbol_numbers[position / 4u][position % 4u];
    let pair = symbol_pairs[number / 2u];
    return select(pair.x, pair.z, number % 2u == 1u);
}

// The number of its first workgroup: 0 unless a long dispatch was split.
fn dispatch_start() -> u32 {
    return u32(symbol_pairs[SYMBOL_PAIRS - 1].x);
}

// The same value, but not to the compiler, which would simplify x * 0, x - x, sqrt(x) * sqrt(x) and
// the like as for real numbers. There are two, so that the terms of (x + c) - c differ.
fn hidden_constant(value: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(value) ^ launch.zeros.x);
}

fn hidden(value: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(value) ^ launch.zeros.y);
}

struct FaultWord {
    flags: atomic<u32>,
    site: u32,
    value: wide,
}

fn latch_fault(site: u32, value: wide) {
    if ((atomicOr(&fault_word.flags, 1u) & 1u) == 0u) {
        fault_word.site = launch.first_site + site;
        fault_word.value = value;
    }
}

// Once a driver has used up a thread's iterations, it runs each later loop only once.
fn report_cut_loops() {
    var iterations = 0u;
    while (iterations < launch.probe_iterations) {
        iterations += 1u;
    }
    if (iterations != launch.probe_iterations) {
        atomicOr(&fault_word.flags, 0x10000u);
    }
}

var<workgroup> shared_range: vec2<i32>;

// The first thread's range, which a compiler then knows to be uniform.
fn broadcast_range(range: vec2<i32>, thread: i32) -> vec2<i32> {
    if (thread == 0) {
        shared_range = range;
    }
    return workgroupUniformLoad(&shared_range);
}

var<workgroup> shared_f32: array<f32, THREADS>;

alias quad_f32 = vec4<f32>;

var<workgroup> shared_quad_f32: array<quad_f32, THREADS>;

var<workgroup> shared_i32: array<i32, THREADS>;

var<workgroup> shared_u32: array<u32, THREADS>;

var<workgroup> shared_bool: array<bool, THREADS>;

var<workgroup> shared_wide: array<wide, THREADS>;
