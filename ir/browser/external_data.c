/* External data in a browser, where files may be larger than all addresses together. A weight that
 * is still in its file has a ticket for its `data`: an address past the end of memory, which stands
 * for its record. Fetching it puts the real address there. */
#include "base/os/browser/page.h"
#include "ir/external_weights.h"

enum {
    RECORD_ALIGNMENT = 16 /* so that there is a ticket for every place that a record can have */
};

typedef struct weight_record {
    gx_data_file part; /* its view is the ticket and the weight's size */
    uint64_t offset;
    gx_tensor *tensor;
    gx_arena *arena;
    void *bytes; /* NULL until there is room for them */
    struct weight_record *next;
} weight_record;

typedef struct file_record {
    gx_data_file whole;
    weight_record *weights;
} file_record;

static void *ticket_of(const weight_record *record) {
    return (void *)(GX_PAGE_MEMORY_END + (uintptr_t)record / RECORD_ALIGNMENT);
}

/* NULL for a real address. */
static weight_record *record_of(const void *start) {
    if ((uintptr_t)start < GX_PAGE_MEMORY_END)
        return NULL;
    return (weight_record *)(((uintptr_t)start - GX_PAGE_MEMORY_END) * RECORD_ALIGNMENT);
}

gx_status gx_external_open(gx_external_data *data, gx_arena *arena, const char *path,
                           const gx_data_file **out, gx_error *error) {
    gx_data_file *made = &GX_NEW(arena, file_record)->whole;
    GX_PUSH(arena, *data, made);
    *out = made;
    return gx_file_open(gx_arena_printf(arena, "%s", path), &made->file, error);
}

void gx_external_close(gx_external_data *data) {
    (void)data;
}

/* Lowering looks into any tensor of indices. */
bool gx_weight_leave_in_file(gx_arena *arena, const gx_data_file *file, uint64_t offset,
                             gx_tensor *weight) {
    if (weight->type == GX_I32 || weight->type == GX_I64)
        return false;
    file_record *owner = (file_record *)file;
    char *room = gx_arena_alloc(arena, 1, sizeof(weight_record) + RECORD_ALIGNMENT);
    weight_record *record = (weight_record *)(room + -(uintptr_t)room % RECORD_ALIGNMENT);
    weight->data = ticket_of(record);
    *record = (weight_record){.part = {file->file, {weight->data, gx_tensor_bytes(weight)}},
                              .offset = offset,
                              .tensor = weight,
                              .arena = arena,
                              .next = owner->weights};
    owner->weights = record;
    return true;
}

const gx_data_file *gx_external_find(const gx_external_data *data, const void *start, size_t size) {
    (void)data, (void)size;
    const weight_record *record = record_of(start);
    return record ? &record->part : NULL;
}

static gx_status make_room(void *context, gx_error *error) {
    (void)error;
    weight_record *record = context;
    record->bytes = gx_arena_alloc_bulk(record->arena, record->part.view.size);
    return GX_OK;
}

static gx_status fetch(weight_record *record, gx_error *error) {
    if (!record || record->tensor->data == record->bytes)
        return GX_OK;
    if (!record->bytes)
        GX_TRY(gx_arena_guard(record->arena, make_room, record, error));
    GX_TRY(gx_file_read(&record->part.file, record->offset, record->part.view.size, record->bytes,
                        error));
    record->tensor->data = record->bytes;
    return GX_OK;
}

gx_status gx_external_fetch(const gx_external_data *data, const void *start, size_t size,
                            gx_error *error) {
    (void)data, (void)size;
    return fetch(record_of(start), error);
}

gx_status gx_external_fetch_all(const gx_external_data *data, gx_error *error) {
    for (size_t index = 0; index < data->count; index++)
        for (weight_record *record = ((const file_record *)data->items[index])->weights; record;
             record = record->next)
            GX_TRY(fetch(record, error));
    return GX_OK;
}

const void *gx_weight_contents(gx_arena *arena, const gx_tensor *weight) {
    weight_record *record = record_of(weight->data);
    if (fetch(record, NULL) != GX_OK)
        gx_arena_give_up(arena);
    return record ? record->bytes : weight->data;
}

gx_status gx_external_read(const gx_data_file *file, const void *start, size_t size, void *to,
                           gx_error *error) {
    uintptr_t within = (uintptr_t)start - (uintptr_t)file->view.bytes;
    return gx_file_read(&file->file, ((const weight_record *)file)->offset + within, size, to,
                        error);
}
