/* Time. */
#ifndef GX_BASE_OS_CLOCK_H
#define GX_BASE_OS_CLOCK_H

/* Milliseconds on a clock that never goes back. */
double gx_now_ms(void);

#endif
