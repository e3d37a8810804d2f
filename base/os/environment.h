/* Environment variables. */
#ifndef GX_BASE_OS_ENVIRONMENT_H
#define GX_BASE_OS_ENVIRONMENT_H

/* NULL where it is not set, and in a program that has more rights than its user. */
const char *gx_env_or_empty(const char *name);

/* The same, but an empty value counts as not set. */
const char *gx_env(const char *name);

#endif
