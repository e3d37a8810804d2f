/* The parts of gx quantize. It edits the file's own messages, which keep the fields that graphexec
 * does not read. All memory is in the command's arena. */
#ifndef GX_CLI_QUANTIZE_H
#define GX_CLI_QUANTIZE_H

#include "cli/commands.h"
#include "ir/onnx/tensors.h"

/* ---- formats.c ---- */

typedef enum cli_format_kind {
    CLI_FORMAT_INTEGER, /* MatMulNBits and GatherBlockQuantized */
    CLI_FORMAT_BOOK,    /* MatMulBnb4 */
    CLI_FORMAT_Q4_K     /* MatMulQ4K */
} cli_format_kind;

typedef struct cli_format {
    const char *name;
    cli_format_kind kind;
    int64_t block_size;
    int64_t bits;
    int book;
} cli_format;

/* A weight, seen as `rows` outputs that each sum over `depth` inputs. */
typedef struct cli_matrix {
    const char *name;
    gx_tensor values;
    bool is_transposed; /* `values` is [depth, rows] */
    bool is_filter; /* of a convolution: int8 codes in its own shape, and a scale for each row */
    int64_t rows;
    int64_t depth;
    const char *kept_because; /* NULL for one that is quantised */

    gx_tensor codes;
    gx_tensor scales; /* of type GX_NONE where the codes hold their own */
    double error;     /* relative L2 */
    double largest_error;
} cli_matrix;

/* A `block_size` of 0 is the format's usual one. */
gx_status cli_format_find(const char *name, size_t block_size, cli_format *out, gx_error *error);

/* Sets the codes, scales and errors, or else `kept_because`. */
gx_status cli_matrix_encode(gx_arena *arena, const cli_format *format, size_t threads,
                            cli_matrix *matrix, gx_error *error);
size_t cli_matrix_packed_bytes(const cli_matrix *matrix);

/* ---- search.c ---- */

typedef struct cli_scope {
    const struct cli_scope *outer;
    GxOnnx__Graph *graph;
    gx_table values; /* name -> cli_value */
} cli_scope;

typedef struct cli_value {
    const char *name;
    cli_scope *scope;
    size_t uses;
    bool holds_ids; /* it comes from a model's input, and is no position */
    bool is_dropped;

    /* A constant, or another value that this is the same as or the transpose of. */
    const GxOnnx__Tensor *constant;
    struct cli_value *viewed;
    bool transposes;
    bool is_copy;                  /* of `viewed`, whatever its rank */
    struct cli_weight *weights[2]; /* of a constant: as it lies, and transposed */
} cli_value;

typedef struct cli_weight {
    cli_matrix matrix;
    cli_value *constant;
    bool is_multiplied;
    const char *codes_name; /* once they are in the graph */
    const char *scales_name;
    const char *rows_name; /* of codes for look-ups alone */
} cli_weight;

/* A MatMul, Gemm, Gather or convolution that reads a weight through `operand`. */
typedef struct cli_use {
    GxOnnx__Node *node;
    cli_value *operand;
    cli_weight *weight;
    bool is_lookup;
    bool is_by_ids;
    const char *kept_because;
} cli_use;

typedef struct cli_quantizing {
    gx_arena *arena;
    cli_format format;
    const cli_words *kept; /* parts of the names of weights and nodes to leave alone */
    GxOnnx__Model *model;
    gx_tensor_reader reader;
    gx_table names; /* of all values */
    GX_ARRAY(cli_scope *) scopes;
    GX_ARRAY(cli_use *) uses;
    GX_ARRAY(cli_weight *) weights; /* those that some node is to read quantised */
} cli_quantizing;

gx_status cli_find_weights(cli_quantizing *work, gx_error *error);
cli_value *cli_scope_find(const cli_scope *scope, const char *name);

/* ---- rewrite.c ---- */

/* Makes the nodes read the weights that have been encoded, and drops what that leaves unused. */
void cli_rewrite_graphs(cli_quantizing *work);

/* ---- files.c ---- */

typedef struct cli_files {
    const char *input;        /* the model's file */
    const char *input_folder; /* NULL unless a whole folder is to be converted */
    const char *output;
    bool wants_data_file;
    cli_words read; /* the model's file and its data files */
    cli_words written;
    uint64_t read_bytes;
    uint64_t written_bytes;
} cli_files;

/* Makes the tensors in other files part of the message, without copying them. */
gx_status cli_gather_tensors(cli_quantizing *work, cli_files *files, gx_error *error);

/* Refuses an output that cannot be written, or that would replace something that is read. */
gx_status cli_check_output(gx_arena *arena, const cli_files *files, gx_error *error);

/* Either all appears, or nothing changes. */
gx_status cli_write_model(cli_quantizing *work, cli_files *files, gx_error *error);

#endif
