// The second dispatch of decode_attention.wgsl, with a workgroup for each block of queries.

fn put_result(place: i32, values: vec4<f32>) {
    scratch[place] = values;
}

fn result_scales(result: i32, query: i32) -> vec2<f32> {
    if (query >= BLOCK_ROWS) {
        return vec2<f32>();
    }
    return scratch[(4 * result + query) * QUERY_QUADS].xy;
}

fn result_channels(result: i32, query: i32, member: i32) -> Channels {
    if (query >= BLOCK_ROWS) {
        return Channels();
    }
    let place = (4 * result + query) * QUERY_QUADS + 1 + 2 * member;
    return Channels(scratch[place], scratch[place + 1]);
}

@compute @workgroup_size(THREADS)
fn join(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    load_symbols();
    let block = i32(place.x);
    let thread = i32(index);
    if (block * SPLITS >= group_count()) {
        return;
    }
    var running = Running(lowest_peak(), vec4<f32>(), array<Channels, 4>());
    if (thread < SPLITS * TEAM) {
        let result = block * SPLITS + quotient(thread, TEAM);
        let member = modulo(thread, TEAM);
        let scales = transpose(mat4x2(result_scales(result, 0), result_scales(result, 1),
                                      result_scales(result, 2), result_scales(result, 3)));
        running = Running(scales[0], scales[1],
                          array(result_channels(result, 0, member), result_channels(result, 1, member),
                                result_channels(result, 2, member), result_channels(result, 3, member)));
    }
    join_teams(block, running, -1, thread);
    finish();
}
