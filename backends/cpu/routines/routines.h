/* The nodes that the CPU backend runs whole, and what their routines share. */
#ifndef GX_BACKENDS_CPU_ROUTINES_ROUTINES_H
#define GX_BACKENDS_CPU_ROUTINES_ROUTINES_H

#include "backends/cpu/device.h"

typedef struct gx_cpu_routine {
    const char *name; /* of the operator */
    gx_routine routine;

    /* Optional. Whether this node is better run whole than lowered. It may record guards, and set
     * the variant of the tables. */
    bool (*takes)(const gx_inference *node, uint64_t *variant);
} gx_cpu_routine;

/* The routines of one file of this folder. */
typedef struct gx_cpu_routine_family {
    const char *domain;
    const gx_cpu_routine *routines;
    size_t count;
} gx_cpu_routine_family;

extern const gx_cpu_routine_family gx_cpu_linear_attention;
extern const gx_cpu_routine_family gx_cpu_microsoft_linear_attention;
extern const gx_cpu_routine_family gx_cpu_rankings;
extern const gx_cpu_routine_family gx_cpu_regions;
extern const gx_cpu_routine_family gx_cpu_running_folds;
extern const gx_cpu_routine_family gx_cpu_selections;
extern const gx_cpu_routine_family gx_cpu_suppressions;
extern const gx_cpu_routine_family gx_cpu_trees;
extern const gx_cpu_routine_family gx_cpu_linear_models;
extern const gx_cpu_routine_family gx_cpu_machines;
extern const gx_cpu_routine_family gx_cpu_encoders;
extern const gx_cpu_routine_family gx_cpu_tf_idf;
extern const gx_cpu_routine_family gx_cpu_tokens;
extern const gx_cpu_routine_family gx_cpu_tokenizer;
extern const gx_cpu_routine_family gx_cpu_strings;
extern const gx_cpu_routine_family gx_cpu_string_movement;
extern const gx_cpu_routine_family gx_cpu_extractor;
extern const gx_cpu_routine_family gx_cpu_features;
extern const gx_cpu_routine_family gx_cpu_random;

/* registry.c: NULL if the operator has none. */
const gx_cpu_routine *gx_cpu_routine_named(const char *domain, const char *name);

/* ---- support.c ---- */

/* About so many simple operations make a task that is worth a thread's while. */
#define GX_CPU_TASK_COST (INT64_C(1) << 16)

/* Items that do not depend on each other. Nothing may be allocated in `work`. */
typedef struct gx_cpu_items {
    int64_t count;
    int64_t per_task;  /* at least 1 */
    size_t room_bytes; /* that each thread gets to itself: aligned to a cache line, not cleared */
    void (*work)(void *context, gx_cpu_range items, void *room);
    void *context;
} gx_cpu_items;

/* Shares the items out among the threads. It fails only if the run is to end. */
gx_status gx_cpu_share(const gx_routine_call *call, gx_cpu_items items);

/* How many items of `cost` simple operations each make a task. */
int64_t gx_cpu_items_per_task(int64_t cost);

const gx_cpu_path *gx_cpu_path_of(const gx_routine_call *call);
const gx_watch *gx_cpu_watch_of(const gx_routine_call *call); /* for long work in a task */

/* GX_CANCELLED if the run is to end. */
gx_status gx_cpu_check_watch(const gx_routine_call *call);

/* Makes an output that the shape rule left open. Its data is not cleared. */
gx_status gx_cpu_make_output(const gx_routine_call *call, size_t output, gx_dtype type, size_t rank,
                             const int64_t *shape);

/* NULL for one that is left out, or past the node's last. */
const gx_tensor *gx_cpu_input(const gx_routine_call *call, size_t input);
gx_tensor *gx_cpu_output(const gx_routine_call *call, size_t output);

/* Scratch that is not cleared. */
void *gx_cpu_scratch(const gx_routine_call *call, int64_t count, size_t size);

/* A numeric tensor's elements as floats: its own data, or a copy in scratch. */
const float *gx_cpu_floats(const gx_routine_call *call, const gx_tensor *tensor);

/* Reads `count` elements of numeric data from `first` on, and writes them likewise. */
void gx_cpu_widen(const gx_tensor *from, int64_t first, int64_t count, double *to);
void gx_cpu_narrow(const double *from, const gx_tensor *to, int64_t first, int64_t count);

/* to[block, i] = from[block, chosen[i]] */
typedef struct gx_cpu_picking {
    void *to;
    const void *from;
    size_t size;    /* of an item, in bytes */
    int64_t length; /* of a block of `from` */
    const int64_t *chosen;
    int64_t count;
} gx_cpu_picking;

void gx_cpu_pick(const gx_cpu_picking *work, gx_cpu_range blocks);

/* For `takes`: whether the first input's elements are no narrower than a byte. */
bool gx_cpu_has_whole_bytes(const gx_inference *node, uint64_t *variant);

/* Returns GX_FAULT. */
gx_status gx_cpu_refuse_index(const gx_routine_call *call, int64_t index, int64_t size);

/* Moves the bytes of the first output's strings, if it has any, into its home. */
void gx_cpu_own_strings(const gx_routine_call *call);

#endif
