/* Spells a node out as other nodes, from a short text:
 *
 *     left, right = Split<axis = -1, num_outputs = 2>(Add(x, bias));
 *     y = Mul(left, Gelu(right));
 *
 * | An operand        | Is                                                                     |
 * | x                 | a named value. A name with no value, such as _, is an input left out   |
 * | 3, [0, -1], 0.5   | a constant: of int64, or of float32 if it has a point                  |
 * | @name             | the node's attribute as a constant; left out if the node lacks it      |
 *
 * | An attribute      | Is                                                                     |
 * | axis = 1          | as written; so are lists and "strings"                                 |
 * | @name, a = @name  | the node's own, if it has that                                         |
 * | *                 | all the node's own                                                     |
 *
 * Operators are those of the newest opsets. Softmax/11 is that of opset 11, ms.Gelu is of
 * com.microsoft, and gx.Widen is of ir/ops/auxiliary.h. Naming a value again replaces it.
 * The text is ours alone: nothing that a file says may be printed into it but numbers. */
#ifndef GX_IR_COMPOSITES_SPELLING_H
#define GX_IR_COMPOSITES_SPELLING_H

#include "ir/rewrite/writer.h"

#include <inttypes.h>

typedef struct gx_spelling {
    gx_writer writer;
    const gx_node *node; /* that is spelt out */
    gx_arena *scratch;
    gx_error *error;
    gx_status status; /* of the first failure, which need not stop the spelling */
} gx_spelling;

void gx_spell(gx_spelling *spelling, const char *format, ...) GX_PRINTF(2, 3);

/* Fails the spelling, unless it has failed already. */
void gx_spell_refusal(gx_spelling *spelling, gx_status status, const char *format, ...)
    GX_PRINTF(3, 4);

bool gx_spelling_has(const gx_spelling *spelling, const char *name);

/* Names a float32 scalar. */
void gx_spell_real(gx_spelling *spelling, const char *name, float value);

/* Names a scalar after one of the node's attributes, which has that value or `otherwise`. */
void gx_spell_real_attribute(gx_spelling *spelling, const char *name, float otherwise);
void gx_spell_int_attribute(gx_spelling *spelling, const char *name, int64_t otherwise);

/* Refuses the node, once it is planned, unless a condition on sizes holds. Only what reads the
 * value `name` afterwards is held up by it. */
void gx_spell_requirement(gx_spelling *spelling, const char *name, const char *condition,
                          const char *complaint);

/* Makes the value `name` compute one that the model already has. */
void gx_spell_into(gx_spelling *spelling, const gx_value *value, const char *name);

/* What is spelt between these two is the body of a Loop, with `state` as its carried values. It
 * runs `turns` times, or until the value `goes_on` is false, and can read the value `turn`. `pile`,
 * unless NULL, is stacked over the turns. Other names that the body gives mean nothing after it. */
typedef struct gx_spelt_loop {
    const char *turns;
    const char *goes_on; /* or NULL */
    const char *state;   /* names, with spaces between */
    const char *pile;
    gx_writer outer;
    const gx_value **arguments;
} gx_spelt_loop;

void gx_spell_loop_begin(gx_spelling *spelling, gx_spelt_loop *loop);
void gx_spell_loop_end(gx_spelling *spelling, gx_spelt_loop *loop);

/* The next of some names with spaces between, in the scratch arena; NULL after the last. */
char *gx_spelling_next_name(const gx_spelling *spelling, const char **names);

#endif
