/* How a model's folder says to generate, and how that meets what a caller says. */
#ifndef GX_CORE_GENERATE_SETTINGS_H
#define GX_CORE_GENERATE_SETTINGS_H

#include "core/generate/json.h"

/* Zeroed, it says nothing. */
typedef struct gx_settings {
    gx_generation generation; /* `given` has the settings that the folder names */
    bool samples;             /* else the temperature and the cuts wait for a caller who does */
    gx_error refusal;         /* of a setting that is invalid or cannot be honoured */
} gx_settings;

/* An object that holds settings, which may be NULL, and its file's name. */
typedef struct gx_settings_source {
    json_object *object;
    const char *file;
} gx_settings_source;

/* The first source that has a setting gives it. `arena` is guarded. */
void gx_settings_read(gx_arena *arena, const gx_settings_source *sources, size_t count,
                      gx_settings *out);

gx_status gx_settings_fill(const gx_settings *settings, gx_generation *asked, gx_error *error);

#endif
