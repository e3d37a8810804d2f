/* Threads that work while the application does something else. */
#ifndef GX_BASE_OS_BACKGROUND_H
#define GX_BASE_OS_BACKGROUND_H

#include <stdbool.h>

#ifdef __EMSCRIPTEN__
#define GX_HAS_THREADS false
#else
#define GX_HAS_THREADS true
#endif

/* A thread brackets its work with these. exit() waits for the second, since it tears down the
 * libraries that the work is in; so the work must end soon once gx_is_exiting(). */
void gx_background_enter(void);
void gx_background_leave(void);

/* exit() calls its handlers in reverse, so this follows a call in which a library may add some. */
void gx_background_renew_handler(void);

bool gx_is_exiting(void);

#endif
