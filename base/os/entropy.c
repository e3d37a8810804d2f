#include "base/os/entropy.h"

#include "base/os/clock.h"

#include <unistd.h>

uint64_t gx_system_entropy(void) {
    uint64_t bits = 0;
    return getentropy(&bits, sizeof bits) == 0 ? bits : (uint64_t)(gx_now_ms() * 1e6);
}
