// Merges each WAYS neighbouring runs of a row. A thread takes one element, and finds by binary
// searches how many of the other runs' come before it. Ties go to the earlier run.

INLINE Key key_at(const Kernel &kernel, index_t row, index_t place) {
    Value values[1];
    kernel.values(row, place, values);
    return key_of(values[0]);
}

INLINE void place_element(const Kernel &kernel, index_t row, index_t place) {
    const index_t length = kernel.groups();
    const index_t run = kernel.run();
    const int own_way = (int)(plain_div(place, run) % WAYS);
    const index_t first = (plain_div(place, run) - own_way) * run;
    const Key key = key_at(kernel, row, place);
    index_t counts[WAYS - 1] = {};
    for (index_t step = run; step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < WAYS - 1; i++) {
            const int way = i + (i >= own_way);
            const index_t probed = first + way * run + counts[i] + step - 1;
            const Key other = key_at(kernel, row, min(probed, length - 1));
            const bool comes_before = way < own_way ? other <= key : other < key;
            counts[i] += comes_before && counts[i] < run && probed < length ? step : 0;
        }
    }
    index_t column = place - own_way * run;
#pragma unroll
    for (int i = 0; i < WAYS - 1; i++)
        column += counts[i];
    if (column < kernel.columns())
        kernel.finish(row, column, place);
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t row_blocks = ceil_div(kernel.groups(), THREADS);
    wait_for_inputs();
    for_each_block(kernel.rows() * row_blocks, [&](index_t block) {
        const index_t place = plain_mod(block, row_blocks) * THREADS + (index_t)threadIdx.x;
        if (place < kernel.groups())
            place_element(kernel, plain_div(block, row_blocks), place);
    });
}
