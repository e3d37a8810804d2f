// WGSL does not say which threads form a subgroup, or in what order. Teams may fold by shuffles only
// within aligned runs of neighbouring threads, so threads are numbered by their subgroups.

// A power of two, and the same in all threads. At 1, teams fold in shared memory alone.
var<private> shuffle_width = 1i;

// A workgroup whose subgroups are not all full keeps its own numbers.
fn number_thread(index: u32, lane: u32, subgroup: u32, size: u32, count: u32) -> u32 {
    if (size * count != u32(THREADS)) {
        return index;
    }
    shuffle_width = i32(size);
    return subgroup * size + lane;
}
