#include "backends/cpu/sort.h"

#include <math.h>
#include <string.h>

enum {
    MOST_INSERTED = 48,
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS
};

uint64_t gx_cpu_key_of_real(double number) {
    const uint64_t sign = UINT64_C(1) << 63;
    uint64_t bits = 0;
    memcpy(&bits, &number, sizeof bits);
    if (isnan(number))
        return UINT64_MAX;
    return bits & sign ? sign - (bits & ~sign) : sign + bits;
}

static void sort_by_insertion(gx_cpu_keyed *items, int64_t count) {
    for (int64_t next = 1; next < count; next++) {
        gx_cpu_keyed item = items[next];
        int64_t place = next;
        for (; place > 0 && items[place - 1].key > item.key; place--)
            items[place] = items[place - 1];
        items[place] = item;
    }
}

static void sort_by_digit(const gx_cpu_keyed *from, gx_cpu_keyed *to, int64_t count, int shift) {
    int64_t starts[DIGITS + 1] = {0};
    for (int64_t i = 0; i < count; i++)
        starts[(from[i].key >> shift) % DIGITS + 1]++;
    for (int digit = 1; digit < DIGITS; digit++)
        starts[digit] += starts[digit - 1];
    for (int64_t i = 0; i < count; i++)
        to[starts[(from[i].key >> shift) % DIGITS]++] = from[i];
}

/* A radix sort that passes over the bits which all keys share, once the least is taken off. */
gx_cpu_keyed *gx_cpu_sort(gx_cpu_keyed *items, gx_cpu_keyed *spare, int64_t count) {
    if (count <= MOST_INSERTED) {
        sort_by_insertion(items, count);
        return items;
    }
    uint64_t least = UINT64_MAX;
    for (int64_t i = 0; i < count; i++)
        least = items[i].key < least ? items[i].key : least;
    uint64_t unsorted = 0;
    for (int64_t i = 0; i < count; i++)
        unsorted |= items[i].key -= least;
    while (unsorted != 0) {
        int shift = __builtin_ctzll(unsorted);
        sort_by_digit(items, spare, count, shift);
        gx_cpu_keyed *sorted = spare;
        spare = items;
        items = sorted;
        unsorted &= ~((uint64_t)(DIGITS - 1) << shift);
    }
    for (int64_t i = 0; i < count; i++)
        items[i].key += least;
    return items;
}
