/* One line on a terminal that says what is taking long, and for how long. It shows only once a task
 * has lasted half a second, and never where stderr is no terminal. */
#ifndef GX_CLI_PROGRESS_H
#define GX_CLI_PROGRESS_H

/* `task` must last until the next call. Beginning one ends the one before. */
void cli_progress_begin(const char *task);

/* Clears the line; call it before printing anything. */
void cli_progress_end(void);

#endif
