// Converts and multiplies what the host gives it: see runtime/probe.c.
enable f16;

@group(0) @binding(0) var<storage, read_write> cases: array<vec4<u32>>;

fn pair_of(word: u32) -> vec2<f16> {
    return vec2<f16>(unpack2x16float(word));
}

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) place: vec3<u32>) {
    let given = cases[place.x];
    let sum = fma(pair_of(given.y), pair_of(given.z), pair_of(given.w));
    cases[place.x] = vec4(pack2x16float(vec2(bitcast<f32>(given.x), -bitcast<f32>(given.x))),
                          pack2x16float(vec2<f32>(sum)), 0u, 0u);
}
