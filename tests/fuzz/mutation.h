/* Changing a model while it stays sound protobuf, so that most changes reach an operator. */
#ifndef GX_TESTS_FUZZ_MUTATION_H
#define GX_TESTS_FUZZ_MUTATION_H

#include "ir/onnx/wire.h"

typedef GX_ARRAY(ProtobufCMessage *) fuzz_messages;

typedef struct fuzz_mutation {
    gx_arena arena;
    uint64_t random;
    GxOnnx__Model *model;
    fuzz_messages messages; /* all that the model holds */
} fuzz_mutation;

/* libFuzzer's own change of bytes. */
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

/* ---- Choosing ---- */

size_t fuzz_below(fuzz_mutation *work, size_t count);

/* Near `old`, small, or at the edge of some type. */
int64_t fuzz_integer(fuzz_mutation *work, int64_t old);
double fuzz_real(fuzz_mutation *work, double old);

/* NULL where the model has no message of that type. */
void *fuzz_pick(fuzz_mutation *work, const ProtobufCMessageDescriptor *type);

/* ---- Messages of any type ---- */

void fuzz_list_messages(fuzz_mutation *work, ProtobufCMessage *message, fuzz_messages *out);
void *fuzz_new_message(fuzz_mutation *work, const ProtobufCMessageDescriptor *type);
void fuzz_change_field(fuzz_mutation *work, ProtobufCMessage *message);

/* Appends to a repeated field. */
#define FUZZ_APPEND(work, message, field, item)                                                    \
    do {                                                                                           \
        size_t room = (message)->n_##field;                                                        \
        (message)->field = gx_arena_grow(&(work)->arena, (message)->field, room, &room,            \
                                         sizeof *(message)->field);                                \
        (message)->field[(message)->n_##field++] = (item);                                         \
    } while (0)

#endif
