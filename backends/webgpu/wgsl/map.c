/* Kernels with one thread for each column, or for each few: maps and scatters. */
#include "backends/webgpu/wgsl/writer.h"

#include "base/dtype.h"

enum {
    THREADS = 256,
    SOFTWARE_THREADS = 64,
    SMALL_MAP = 1 << 14 /* on a CPU, compiling more lanes would take longer than running it */
};

/* A thread fills whole words where it can: part of a word takes atomic operations. */
size_t gx_wgsl_lanes_wanted(gx_wgsl_writer *writer, gx_stores stores) {
    const gx_kernel *kernel = writer->kernel;
    size_t narrowest = 32;
    for (size_t i = 0; i < stores.count; i++) {
        size_t bits = gx_dtype_bits(kernel->slots[stores.items[i].slot].buffer->type);
        narrowest = bits < narrowest ? bits : narrowest;
    }
    size_t in_word = 32 / narrowest;
    if (!writer->target->favours_cpu)
        return narrowest == 32 ? 4 : 8;

    int64_t columns = 0;
    bool is_small = gx_dim_is_constant(kernel->column.extent, &columns) && columns <= SMALL_MAP;
    return is_small || in_word > 4 ? in_word : 4;
}

/* Opens `run` and a scope in which the axis has this thread's value. */
static void open_columns(gx_wgsl_writer *writer, gx_axis axis) {
    gx_printer *printer = writer->printer;
    int64_t threads = writer->target->favours_cpu ? SOFTWARE_THREADS : THREADS;
    gx_wgsl_set_grid(writer, threads, axis.extent, threads);
    gx_print_open(printer, "fn run(group: i32, thread: i32)");
    gx_print_line(printer, "let column = group * THREADS + thread;");
    gx_print_open(printer, "if (column < %s)", gx_print_dim(printer, axis.extent));
    gx_printer_bind_index(printer, axis.index, "column");
}

static void close_columns(gx_wgsl_writer *writer) {
    gx_print_close(writer->printer);
    gx_print_close(writer->printer);
}

static void write_lanes(gx_wgsl_writer *writer, size_t most) {
    const gx_kernel *kernel = writer->kernel;
    gx_vector_axis lanes = gx_vector_axis_split(writer->algebra, kernel->column, most);
    writer->shader->variant = gx_arena_printf(writer->arena, "%zu-wide", lanes.count);
    open_columns(writer, lanes.group);
    gx_print_stores(writer->printer, &lanes, kernel->stores);
    close_columns(writer);
}

void gx_wgsl_write_map(gx_wgsl_writer *writer) {
    write_lanes(writer, gx_wgsl_lanes_wanted(writer, writer->kernel->stores));
}

/* There are no 64-bit atomics, so one thread folds all the updates in order. */
static void write_serial_scatter(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_store store = kernel->stores.items[0];
    gx_dtype type = kernel->slots[store.slot].buffer->type;
    const gx_expr *old = gx_expr_read(algebra, type, store.slot, store.offset);
    store.value = gx_expr_binary(algebra, kernel->scatter.fold, old, store.value);

    writer->shader->variant = "serial";
    gx_wgsl_set_grid(writer, 1, gx_dim_constant(algebra, 1), 1);
    gx_wgsl_note_loop(writer, kernel->column.index, kernel->column.extent);
    gx_print_open(printer, "fn run(group: i32, thread: i32)");
    gx_print_open(printer, "for (var column = 0; column < %s; column++)",
                  gx_print_dim(printer, kernel->column.extent));
    gx_printer_bind_index(printer, kernel->column.index, "column");
    gx_vector_axis single = gx_vector_axis_split(algebra, kernel->column, 1);
    gx_print_stores(printer, &single, (gx_stores){&store, 1});
    close_columns(writer);
}

static void write_atomic_scatter(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_store *store = &writer->kernel->stores.items[0];
    writer->shader->variant = "atomic";

    /* Retries depend on the data; the note makes the shader check them. */
    gx_wgsl_note_loop(writer, NULL, gx_dim_constant(writer->algebra, 1));
    open_columns(writer, writer->kernel->column);
    gx_print_open(printer, "if (%s)",
                  store->condition ? gx_print_expr(printer, store->condition) : "true");
    const char *value = gx_print_expr(printer, store->value);
    gx_wgsl_write_contended(printer, store->slot, gx_print_dim(printer, store->offset), value);
    gx_print_close(printer);
    close_columns(writer);
}

void gx_wgsl_write_scatter(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    size_t bits = gx_dtype_bits(kernel->slots[kernel->stores.items[0].slot].buffer->type);
    if (bits >= 32 && !kernel->scatter.folds)
        write_lanes(writer, 1);
    else if (bits == 64)
        write_serial_scatter(writer);
    else
        write_atomic_scatter(writer);
}
