/* What the files that write a shader share. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_WRITER_H
#define GX_BACKENDS_WEBGPU_WGSL_WRITER_H

#include "backends/codegen/printer.h"
#include "backends/webgpu/wgsl/shader.h"

/* Indices are i32; the margin lets a loop or a grid step past the end. */
#define GX_WGSL_MAX_INDEX (INT32_MAX - (1 << 20))

extern const char gx_source_main_wgsl[];
extern const char gx_source_subgroups_wgsl[];
extern const char gx_source_team_wgsl[];
extern const char gx_source_team_fold_wgsl[];
extern const char gx_source_scan_wgsl[];
extern const char gx_source_team_shuffle_wgsl[];
extern const char gx_source_sort_wgsl[];
extern const char gx_source_recurrence_wgsl[];
extern const char gx_source_greedy_wgsl[];
extern const char gx_source_matmul_wgsl[];
extern const char gx_source_attention_wgsl[];

/* How the shader uses a slot, which decides how it is declared. Widths are sets of 1, 2, 4 words.
 */
typedef struct gx_wgsl_use {
    unsigned read_widths;
    unsigned write_widths;
    bool is_patched; /* parts of words are written */
    bool is_swapped; /* words are compared and exchanged */
} gx_wgsl_use;

/* A loop, and how often one thread runs its body. */
typedef struct gx_wgsl_loop {
    const gx_dim *index; /* NULL where no expression depends on it */
    const gx_dim *trips;
} gx_wgsl_loop;

typedef struct gx_wgsl_writer {
    gx_algebra *algebra;
    gx_arena *arena;
    const gx_wgsl_target *target;
    const gx_kernel *kernel;
    gx_wgsl_shader *shader;
    gx_printer *printer;
    gx_text text;
    gx_wgsl_use *uses; /* for each slot */
    GX_ARRAY(gx_wgsl_loop) loops;
    bool spreads_widely; /* over the most threads, to keep their loops short */
    bool shuffles;
    bool has_halves;  /* it names the type f16 */
    gx_table checked; /* indices that are known to fit */
    const char *refusal;
} gx_wgsl_writer;

static inline gx_wgsl_writer *gx_wgsl_writer_of(const gx_printer *printer) {
    return printer->context;
}

/* ---- shader.c ---- */

/* Keeps the first reason. */
void gx_wgsl_refuse(gx_wgsl_writer *writer, const char *format, ...) GX_PRINTF(2, 3);

/* `pattern` with each $0 to $9 replaced by that argument. */
const char *gx_wgsl_fill(gx_arena *arena, const char *pattern, const char *const *arguments);

/* Declare an i32 constant, and a function that gives a size. */
void gx_wgsl_define(gx_wgsl_writer *writer, const char *name, int64_t value);
void gx_wgsl_define_size(gx_wgsl_writer *writer, const char *name, const gx_dim *size);

/* Sets the grid: workgroups of `threads` threads, with `share` of the `items` for each. */
void gx_wgsl_set_grid(gx_wgsl_writer *writer, int64_t threads, const gx_dim *items, int64_t share);

/* `size` / `divisor`, rounded up. */
const gx_dim *gx_wgsl_divide_up(gx_wgsl_writer *writer, const gx_dim *size, int64_t divisor);

/* ---- dialect.c ---- */

extern const gx_dialect gx_wgsl_dialect;

const char *gx_wgsl_type(gx_dtype type);

/* ---- elements.c: between a value and its bits in memory, for types of up to 32 bits ---- */

const char *gx_wgsl_decode(gx_arena *arena, gx_dtype stored, const char *bits);
const char *gx_wgsl_encode(gx_arena *arena, gx_dtype stored, const char *value);

/* ---- storage.c ---- */

size_t gx_wgsl_widest_access(gx_printer *printer, size_t slot);
void gx_wgsl_read(gx_printer *printer, size_t slot, const char *offset, size_t count,
                  const char **values);
void gx_wgsl_write(gx_printer *printer, size_t slot, const char *offset, size_t count,
                   const char *const *values);

/* The words of a whole aligned access, as a vec4<u32>. */
const char *gx_wgsl_read_vector(gx_printer *printer, size_t slot, const char *offset);

/* Writes one element of up to 32 bits that other threads may be writing too, folding it into what
 * is there if the kernel says so. */
void gx_wgsl_write_contended(gx_printer *printer, size_t slot, const char *offset,
                             const char *value);

/* Whether every slot is one binding range, and they and the fault word leave a binding free. */
bool gx_wgsl_has_spare_binding(gx_wgsl_writer *writer);

/* Once all accesses are printed: cuts slots into binding ranges, and declares them and their
 * accessors. */
void gx_wgsl_declare_slots(gx_wgsl_writer *writer);

/* ---- library.c ---- */

/* Appends each declaration of the library that the text names, directly or through others. */
void gx_wgsl_link(gx_text *text);

/* ---- limits.c ---- */

/* A size that the magnitude of `dim` never passes. */
const gx_dim *gx_wgsl_bound(gx_wgsl_writer *writer, const gx_dim *dim);

/* Refuse a size, or a kernel with any type or index, that a shader cannot hold. */
void gx_wgsl_check_index(gx_wgsl_writer *writer, const gx_dim *dim);
void gx_wgsl_check_kernel(gx_wgsl_writer *writer);

/* Sets the shader's `work`. */
void gx_wgsl_estimate_work(gx_wgsl_writer *writer);

/* Notes a loop of the template. Folds with no such note are taken to be plain loops. */
void gx_wgsl_note_loop(gx_wgsl_writer *writer, const gx_dim *index, const gx_dim *trips);

/* Whether a thread's iterations stay within the target's limit. */
bool gx_wgsl_loops_fit(gx_wgsl_writer *writer);

/* ---- The kinds: each defines the grid and `run` ---- */

/* How many neighbouring columns a thread should take. */
size_t gx_wgsl_lanes_wanted(gx_wgsl_writer *writer, gx_stores stores);

/* Defines the grid and `run` for teams of `size` threads, which call `run_row`. */
void gx_wgsl_write_teams(gx_wgsl_writer *writer, const gx_dim *rows, int64_t size, int64_t threads,
                         bool rows_are_adjacent);

void gx_wgsl_write_map(gx_wgsl_writer *writer);
void gx_wgsl_write_scatter(gx_wgsl_writer *writer);
void gx_wgsl_write_row(gx_wgsl_writer *writer);
void gx_wgsl_write_scan(gx_wgsl_writer *writer);
void gx_wgsl_write_sort(gx_wgsl_writer *writer);
void gx_wgsl_write_recurrence(gx_wgsl_writer *writer);
void gx_wgsl_write_greedy(gx_wgsl_writer *writer);
void gx_wgsl_write_matmul(gx_wgsl_writer *writer);
void gx_wgsl_write_gemv(gx_wgsl_writer *writer);
void gx_wgsl_write_tiled_matmul(gx_wgsl_writer *writer, gx_dtype type);
void gx_wgsl_write_attention(gx_wgsl_writer *writer);

#endif
