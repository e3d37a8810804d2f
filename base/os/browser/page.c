#include "base/os/browser/page.h"

enum {
    PENDING = -1
};

GX_FROM_PAGE(calls, suspend) int32_t page_suspend(void);

/* Emscripten's runtime has these, in assembly. */
uintptr_t stack_pointer(void) __asm__("emscripten_stack_get_current");
void set_stack_pointer(uintptr_t top) __asm__("_emscripten_stack_restore");

/* Calls that overlap have a stack each, but there is only one stack pointer. */
int32_t gx_page_await(int32_t result) {
    if (result != PENDING)
        return result;
    uintptr_t own = stack_pointer();
    result = page_suspend();
    set_stack_pointer(own);
    return result;
}
