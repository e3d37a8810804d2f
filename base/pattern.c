#include "base/pattern.h"

static bool is_letter(int32_t character) {
    return (character | 0x20) >= 'a' && (character | 0x20) <= 'z';
}

bool gx_pattern_is_word(int32_t character) {
    return is_letter(character) || (character >= '0' && character <= '9') || character == '_';
}

static bool is_in_ranges(const gx_pattern *set, int32_t character) {
    for (size_t low = 0, high = set->ranges.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (character < set->ranges.items[middle].first)
            high = middle;
        else if (character > set->ranges.items[middle].last)
            low = middle + 1;
        else
            return true;
    }
    return false;
}

bool gx_pattern_has(const gx_pattern *set, int32_t character) {
    bool is_listed = is_in_ranges(set, character) || (set->ignores_case && is_letter(character) &&
                                                      is_in_ranges(set, character ^ 0x20));
    return is_listed != set->is_negated;
}
