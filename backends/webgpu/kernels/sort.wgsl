// A bitonic sort of each row's column numbers, in the output itself. Every comparison puts the lesser
// first, so places past the end act as the greatest and are passed over. Ties go by column.

fn order_pair(row: i32, low: i32, high: i32) {
    let first = stored_column(row, low);
    let second = stored_column(row, high);
    let first_key = key_at(row, first);
    let second_key = key_at(row, second);
    if (select(less_u64(second_key, first_key), second < first, all(first_key == second_key))) {
        store_at(row, low, wide_from_i32(second));
        store_at(row, high, wide_from_i32(first));
    }
}

// The first place of a pair whose places differ in the bit `gap`.
fn low_place(pair: u32, gap: u32) -> u32 {
    return pair + (pair & ~(gap - 1u));
}

fn run_row(row: i32, member: i32, thread: i32, is_stored: bool) {
    let end = select(0u, u32(column_count()), is_stored);
    for (var column = member; column < i32(end); column += TEAM) {
        store_at(row, column, wide_from_i32(column));
    }
    for (var sorted = 1u; sorted < u32(column_count()); sorted *= 2u) {
        for (var gap = sorted; gap > 0u; gap /= 2u) {
            storageBarrier();
            for (var pair = u32(member); low_place(pair, gap) < end; pair += u32(TEAM)) {
                let low = low_place(pair, gap);
                let high = low ^ select(gap, 2u * gap - 1u, gap == sorted);
                if (high < end) {
                    order_pair(row, i32(low), i32(high));
                }
            }
        }
    }
}
