// Every shader's entry point. The generator supplies THREADS, load_symbols, group_count and finish,
// and the kernel's kind supplies run. A shader that shuffles gets a parameter and a first statement.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
        @builtin(local_invocation_index) thread: u32$0) {$1
    load_symbols();
    let group = dispatch_start() + place.y * grid.x + place.x;
    if (group < u32(group_count())) {
        run(i32(group), i32(thread));
        finish();
    }
}
