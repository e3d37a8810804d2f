// Every shader's entry point. The generator supplies THREADS, load_symbols, group_count and finish,
// and the kernel's kind supplies run. A shader that shuffles gets more parameters, and numbers its
// threads by them. The remainder tells a compiler the number's range, which spares it many clamps.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
        @builtin(local_invocation_index) index: u32$0) {
    let thread = $1 % u32(THREADS);
    load_symbols();
    let group = dispatch_start() + place.y * grid.x + place.x;
    if (group < u32(group_count())) {
        run(i32(group), i32(thread));
        finish();
    }
}
