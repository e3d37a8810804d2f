/* Slots as arrays of words. Code calls accessors such as `read3x4`, which are written last, when it
 * is known how wide the slot's array elements can be, whether they must be atomic, and how many
 * bindings the slot needs. */
#include "backends/webgpu/wgsl/writer.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    WORD_BITS = 32,
    MOST_WORDS = GX_WGSL_WIDEST_ACCESS / 4
};

static const char components[] = "xyzw";

static gx_dtype type_of(const gx_printer *printer, size_t slot) {
    return printer->kernel->slots[slot].buffer->type;
}

static const char *words_type(size_t words) {
    static const char *const names[] = {[1] = "u32", [2] = "vec2<u32>", [4] = "vec4<u32>"};
    return names[words];
}

/* `count` words of a value that has `total`, from word `first` on. */
static const char *words_of(gx_arena *arena, const char *value, size_t total, size_t first,
                            size_t count) {
    if (count == total)
        return value;
    return gx_arena_printf(arena, "%s.%.*s", value, (int)count, components + first);
}

size_t gx_wgsl_widest_access(gx_printer *printer, size_t slot) {
    return (size_t)MOST_WORDS * WORD_BITS / gx_dtype_bits(type_of(printer, slot));
}

/* ---- Accesses ---- */

/* Where `count` elements at an offset lie. */
typedef struct place {
    size_t words;      /* that are moved at once */
    const char *index; /* in units of that many words */
    const char *shift; /* within the word; NULL where the elements fill whole words */
} place;

static place locate(gx_printer *printer, size_t slot, const char *offset, size_t count) {
    size_t bits = gx_dtype_bits(type_of(printer, slot));
    size_t words = (bits * count + WORD_BITS - 1) / WORD_BITS;
    size_t elements = words * WORD_BITS / bits;
    place found = {words, gx_arena_printf(printer->arena, "u32(%s)", offset)};
    if (elements > count)
        found.shift = gx_print_constant(
            printer, GX_U32,
            gx_arena_printf(printer->arena, "(%s %% %zuu) * %zuu", found.index, elements, bits));
    if (elements > 1)
        found.index = gx_arena_printf(printer->arena, "%s / %zuu", found.index, elements);
    return found;
}

static uint32_t low_mask(size_t bits) {
    return (uint32_t)(((uint64_t)1 << bits) - 1);
}

static const char *element_of(gx_arena *arena, gx_dtype type, const char *value, size_t words,
                              size_t element) {
    size_t bits = gx_dtype_bits(type);
    size_t first_bit = element * bits;
    if (bits == 64)
        return words_of(arena, value, words, 2 * element, 2);
    const char *word = words_of(arena, value, words, first_bit / WORD_BITS, 1);
    if (bits < WORD_BITS)
        word = gx_arena_printf(arena, "((%s >> %zuu) & %#" PRIx32 "u)", word, first_bit % WORD_BITS,
                               low_mask(bits));
    return gx_wgsl_decode(arena, type, word);
}

void gx_wgsl_read(gx_printer *printer, size_t slot, const char *offset, size_t count,
                  const char **values) {
    place from = locate(printer, slot, offset, count);
    gx_wgsl_writer_of(printer)->uses[slot].read_widths |= (unsigned)from.words;
    const char *name = gx_printer_name(printer);
    gx_print_line(printer, "let %s = read%zux%zu(%s)%s%s;", name, slot, from.words, from.index,
                  from.shift ? " >> " : "", from.shift ? from.shift : "");
    for (size_t i = 0; i < count; i++)
        values[i] = element_of(printer->arena, type_of(printer, slot), name, from.words, i);
}

const char *gx_wgsl_read_vector(gx_printer *printer, size_t slot, const char *offset) {
    place from = locate(printer, slot, offset, gx_wgsl_widest_access(printer, slot));
    gx_wgsl_writer_of(printer)->uses[slot].read_widths |= MOST_WORDS;
    return gx_arena_printf(printer->arena, "read%zux%d(%s)", slot, MOST_WORDS, from.index);
}

static const char *pack_halves(gx_arena *arena, const char *const *values, size_t count) {
    gx_text words = {.arena = arena};
    for (size_t i = 0; i < count; i += 2)
        gx_text_printf(&words, "%spack2x16float(vec2(%s, %s))", i > 0 ? ", " : "", values[i],
                       values[i + 1]);
    return words.bytes;
}

/* The words that hold the values, between commas. */
static const char *pack(gx_arena *arena, gx_dtype type, const char *const *values, size_t count) {
    size_t bits = gx_dtype_bits(type);
    gx_text words = {.arena = arena};
    for (size_t i = 0; i < count; i++) {
        const char *code = bits == 64 ? values[i] : gx_wgsl_encode(arena, type, values[i]);
        size_t shift = i * bits % WORD_BITS;
        if (shift > 0)
            gx_text_printf(&words, " | (%s << %zuu)", code, shift);
        else
            gx_text_printf(&words, "%s%s", i > 0 ? ", " : "", code);
    }
    return words.bytes;
}

void gx_wgsl_write(gx_printer *printer, size_t slot, const char *offset, size_t count,
                   const char *const *values) {
    gx_wgsl_use *use = &gx_wgsl_writer_of(printer)->uses[slot];
    gx_dtype type = type_of(printer, slot);
    place to = locate(printer, slot, offset, count);
    bool is_native = type == GX_F16 && count > 1 && gx_wgsl_writer_of(printer)->target->has_halves;
    const char *words = is_native ? pack_halves(printer->arena, values, count)
                                  : pack(printer->arena, type, values, count);
    if (to.shift) {
        use->is_patched = true;
        gx_print_line(printer, "patch%zu(%s, %#" PRIx32 "u << %s, (%s) << %s);", slot, to.index,
                      low_mask(gx_dtype_bits(type) * count), to.shift, words, to.shift);
    } else {
        use->write_widths |= (unsigned)to.words;
        gx_print_line(printer, "write%zux%zu(%s, %s(%s));", slot, to.words, to.index,
                      words_type(to.words), words);
    }
}

void gx_wgsl_write_contended(gx_printer *printer, size_t slot, const char *offset,
                             const char *value) {
    gx_arena *arena = printer->arena;
    gx_wgsl_use *use = &gx_wgsl_writer_of(printer)->uses[slot];
    gx_dtype type = type_of(printer, slot);
    gx_dtype computing = gx_computing_type(type);
    place to = locate(printer, slot, offset, 1);
    const char *shift = to.shift ? to.shift : "0u";
    use->is_swapped = true;
    use->read_widths |= 1;

    gx_print_open(printer, "loop");
    gx_print_line(printer, "let word = read%zux1(%s);", slot, to.index);
    if (gx_kernel_folds_stores(printer->kernel)) {
        const char *shifted = gx_arena_printf(arena, "(word >> %s)", shift);
        const char *old =
            gx_print_constant(printer, computing, element_of(arena, type, shifted, 1, 0));
        value = gx_spell_fold(printer, printer->kernel->scatter.fold, computing, old, value);
    }
    gx_print_line(printer, "let kept = word & ~(%#" PRIx32 "u << %s);",
                  low_mask(gx_dtype_bits(type)), shift);
    gx_print_line(printer, "if (swap%zu(%s, word, kept | (%s << %s))) { break; }", slot, to.index,
                  gx_wgsl_encode(arena, type, value), shift);
    gx_print_close(printer);
}

/* ---- Binding ranges ---- */

static void refuse_size(gx_wgsl_writer *writer, const gx_buffer *buffer, const char *what,
                        uint64_t limit) {
    const gx_prim *prim = buffer->prim;
    gx_wgsl_refuse(writer,
                   "the tensor '%s', of %" PRId64 " %s elements, is too large for the WebGPU "
                   "device, whose %s at most %" PRIu64 " bytes",
                   prim && prim->value ? prim->value->name : "",
                   gx_dim_value(writer->algebra, buffer->count), gx_dtype_name(buffer->type), what,
                   limit);
}

static bool fits_in(gx_wgsl_writer *writer, const gx_buffer *buffer, uint64_t bytes) {
    int64_t elements =
        gx_min((int64_t)bytes, INT64_MAX / 8) * 8 / (int64_t)gx_dtype_bits(buffer->type);
    return gx_dim_at_most(writer->algebra, buffer->count, elements);
}

/* A slot larger than a binding is cut at multiples of this, which any alignment divides. */
static uint64_t range_size(const gx_wgsl_target *target) {
    return target->binding_limit & ~(uint64_t)0xffff;
}

static size_t count_ranges(gx_wgsl_writer *writer, const gx_buffer *buffer, size_t most) {
    const gx_wgsl_target *target = writer->target;
    if (!fits_in(writer, buffer, target->buffer_limit)) {
        refuse_size(writer, buffer, "buffers hold", target->buffer_limit);
        return 1;
    }
    for (size_t count = 1; count <= most; count++)
        if (fits_in(writer, buffer, count * range_size(target)))
            return count;
    refuse_size(writer, buffer, "bindings hold", target->binding_limit);
    return 1;
}

bool gx_wgsl_has_spare_binding(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    for (size_t slot = 0; slot < kernel->slot_count; slot++)
        if (!fits_in(writer, kernel->slots[slot].buffer, range_size(writer->target)))
            return false;
    return kernel->slot_count + 1 < writer->target->storage_bindings;
}

/* ---- Declarations ---- */

typedef struct slot_layout {
    size_t slot;
    size_t range_count;
    size_t unit;          /* words in an element of its arrays */
    uint64_t range_units; /* elements in each array but the last */
    bool is_atomic;
} slot_layout;

/* A function whose body runs `statement` on the binding range that holds `index`, named $0. */
static void print_accessor(gx_wgsl_writer *writer, const slot_layout *layout, const char *name,
                           const char *signature, const char *statement) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer, "fn %s%zu%s", name, layout->slot, signature);
    for (size_t range = 0; range < layout->range_count; range++) {
        uint64_t start = range * layout->range_units;
        const char *element = gx_arena_printf(writer->arena, "slot%zu_%zu[index - %" PRIu64 "u]",
                                              layout->slot, range, start);
        const char *line = gx_wgsl_fill(writer->arena, statement, &element);
        if (range + 1 < layout->range_count)
            gx_print_line(printer, "if (index < %" PRIu64 "u) { %s }", start + layout->range_units,
                          line);
        else
            gx_print_line(printer, "%s", line);
    }
    gx_print_close(printer);
}

static void print_reader(gx_wgsl_writer *writer, const slot_layout *layout, size_t words) {
    size_t units = words / layout->unit;
    gx_text parts = {.arena = writer->arena};
    for (size_t i = 0; i < units; i++)
        gx_text_printf(&parts, "%sfetch%zu(index * %zuu + %zuu)", i > 0 ? ", " : "", layout->slot,
                       units, i);
    gx_print_open(writer->printer, "fn read%zux%zu(index: u32) -> %s", layout->slot, words,
                  words_type(words));
    gx_print_line(writer->printer, "return %s(%s);", words_type(words), parts.bytes);
    gx_print_close(writer->printer);
}

static void print_writer(gx_wgsl_writer *writer, const slot_layout *layout, size_t words) {
    size_t units = words / layout->unit;
    gx_print_open(writer->printer, "fn write%zux%zu(index: u32, words: %s)", layout->slot, words,
                  words_type(words));
    for (size_t i = 0; i < units; i++)
        gx_print_line(writer->printer, "put%zu(index * %zuu + %zuu, %s);", layout->slot, units, i,
                      words_of(writer->arena, "words", words, i * layout->unit, layout->unit));
    gx_print_close(writer->printer);
}

static void print_accessors(gx_wgsl_writer *writer, const slot_layout *layout) {
    const gx_wgsl_use *use = &writer->uses[layout->slot];
    const char *unit = words_type(layout->unit);
    if (use->read_widths)
        print_accessor(writer, layout, "fetch",
                       gx_wgsl_fill(writer->arena, "(index: u32) -> $0", &unit),
                       layout->is_atomic ? "return atomicLoad(&$0);" : "return $0;");
    if (use->write_widths)
        print_accessor(
            writer, layout, "put", gx_wgsl_fill(writer->arena, "(index: u32, words: $0)", &unit),
            layout->is_atomic ? "atomicStore(&$0, words); return;" : "$0 = words; return;");
    if (use->is_patched)
        print_accessor(writer, layout, "patch", "(index: u32, mask: u32, bits: u32)",
                       "atomicAnd(&$0, ~mask); atomicOr(&$0, bits); return;");
    if (use->is_swapped)
        print_accessor(writer, layout, "swap", "(index: u32, expected: u32, word: u32) -> bool",
                       "return atomicCompareExchangeWeak(&$0, expected, word).exchanged;");
    for (size_t words = 1; words <= MOST_WORDS; words *= 2) {
        if (use->read_widths & words)
            print_reader(writer, layout, words);
        if (use->write_widths & words)
            print_writer(writer, layout, words);
    }
}

static void print_binding(gx_wgsl_writer *writer, size_t number, const char *name,
                          const char *type) {
    gx_print_line(writer->printer, "@group(0) @binding(%zu) var<storage, read_write> %s: %s;",
                  GX_WGSL_FIRST_RANGE_BINDING + number, name, type);
}

/* Elements are as wide as the narrowest access: a write to part of a vector may rewrite it all. */
static void declare_slot(gx_wgsl_writer *writer, size_t slot, size_t range_count) {
    const gx_wgsl_use *use = &writer->uses[slot];
    slot_layout layout = {slot, range_count, .unit = 1,
                          .is_atomic = use->is_patched || use->is_swapped};
    unsigned widths = use->read_widths | use->write_widths;
    while (!layout.is_atomic && widths != 0 && !(widths & layout.unit))
        layout.unit *= 2;
    uint64_t size = range_size(writer->target);
    layout.range_units = size / (layout.unit * sizeof(uint32_t));

    gx_wgsl_shader *shader = writer->shader;
    const char *element = layout.is_atomic ? "atomic<u32>" : words_type(layout.unit);
    for (size_t range = 0; range < range_count; range++) {
        print_binding(writer, shader->range_count,
                      gx_arena_printf(writer->arena, "slot%zu_%zu", slot, range),
                      gx_arena_printf(writer->arena, "array<%s>", element));
        shader->ranges[shader->range_count++] = (gx_wgsl_binding_range){slot, range * size, size};
    }
    print_accessors(writer, &layout);
}

void gx_wgsl_declare_slots(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    const gx_wgsl_shader *shader = writer->shader;
    size_t needed = kernel->slot_count + shader->has_fault_word + (shader->joining_groups != NULL);
    if (needed > writer->target->storage_bindings) {
        gx_wgsl_refuse(writer, "its kernel needs %zu storage buffers, and the WebGPU device has %u",
                       needed, writer->target->storage_bindings);
        return;
    }
    size_t spare = writer->target->storage_bindings - needed;
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        size_t range_count = count_ranges(writer, kernel->slots[slot].buffer, 1 + spare);
        spare -= range_count - 1;
        declare_slot(writer, slot, range_count);
    }
    if (shader->has_fault_word)
        print_binding(writer, shader->range_count, "fault_word", "FaultWord");
    if (shader->joining_groups)
        print_binding(writer, shader->range_count + shader->has_fault_word, "scratch",
                      "array<vec4<f32>>");
}
