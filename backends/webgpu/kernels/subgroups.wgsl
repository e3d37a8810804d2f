// WGSL does not say which threads form a subgroup, or in what order. Teams may fold by shuffles only
// within aligned runs of neighbouring threads, so each workgroup finds out how long its runs are.

// A power of two, and the same in all threads. At 1, teams fold in shared memory alone.
var<private> shuffle_width = 1i;

// A bit for the run length of each subgroup.
var<workgroup> shuffle_widths: atomic<u32>;

fn find_shuffle_width(thread: u32, lane: u32) {
    let count = subgroupAdd(1u);
    let first = subgroupMin(thread);
    let strays = subgroupAdd(u32((lane >= count) | (thread != first + lane)));
    let is_run = (strays == 0u) & (((count | first) & (count - 1u)) == 0u);
    if (thread == first) {
        atomicOr(&shuffle_widths, select(1u, count, is_run));
    }
    workgroupBarrier();
    shuffle_width = 1i << firstTrailingBit(atomicLoad(&shuffle_widths));
}
