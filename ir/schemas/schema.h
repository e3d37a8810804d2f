/* The attributes that each operator takes. tests/python/test_schemas.py holds these tables against
 * the schemas of ONNX and ONNX Runtime. Whatever is declared here and can change a result must be
 * honoured or refused by the operator's shape rule. */
#ifndef GX_IR_SCHEMAS_SCHEMA_H
#define GX_IR_SCHEMAS_SCHEMA_H

#include "ir/graph.h"

/* `attributes` is a list of words, `name:type`. A `!` after the type makes the attribute required,
 * and `@7-12` limits the word to those opsets, with either end optional. The word `*` lets any
 * other name pass, as the operator's own schema does. */
typedef struct gx_schema {
    const char *op_type;
    const char *attributes;
} gx_schema;

/* Sorted by strcmp(). An operator with no row takes no attributes. */
typedef struct gx_schema_table {
    const char *domain;
    const gx_schema *schemas;
    size_t count;
} gx_schema_table;

extern const gx_schema_table gx_schemas_standard;
extern const gx_schema_table gx_schemas_ml;
extern const gx_schema_table gx_schemas_microsoft;

/* An attribute that is not declared is GX_UNSUPPORTED. One that is missing, repeated or of another
 * type is GX_INVALID_MODEL. The caller blames the node. */
gx_status gx_schema_check(const gx_node *node, gx_error *error);

#endif
