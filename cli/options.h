/* The command line, parsed. */
#ifndef GX_CLI_OPTIONS_H
#define GX_CLI_OPTIONS_H

#include "cli/sources.h"
#include "core/tools.h"

typedef enum cli_command {
    CLI_EXEC,
    CLI_PLAN,
    CLI_CHECK,
    CLI_BENCH,
    CLI_TUNE,
    CLI_TEST,
    CLI_GENERATE,
    CLI_QUANTIZE,
    CLI_COMPILE,
    CLI_DEVICES,
    CLI_HELP,
    CLI_VERSION
} cli_command;

typedef GX_ARRAY(const char *) cli_words;

typedef struct cli_decoding {
    cli_words prompts;
    cli_words sources;
    cli_words stops;
    cli_words biases; /* ID=X */
    const char *forced;
    const char *suppressed;
    size_t batch;
    gx_decoder_options decoder;
    gx_generation generation;
} cli_decoding;

typedef struct cli_quantize_options {
    const char *format;
    size_t block_size; /* 0: the format's usual one */
    cli_words kept;
    bool has_external_data;
} cli_quantize_options;

typedef struct cli_options {
    cli_command command;
    cli_words paths;
    cli_words inputs;       /* NAME=FILE */
    cli_words dims;         /* NAME=N */
    cli_words wanted;       /* outputs */
    cli_words plugins;      /* ending in NULL */
    cli_sources test_files; /* of all the folders that gx test found */
    const char *output_folder;
    const char *page_file;
    const char *trace_file;
    gx_options run;
    gx_tool_options tools;
    cli_decoding decoding;
    cli_quantize_options quantizing;
    size_t seed;
    size_t runs; /* 0: as many as fit a second */
    size_t jobs;
    size_t timeout_s; /* 0: none */
    double rtol;
    double atol;
    bool is_json;
    bool is_decoder;
    bool uses_oracle;
    bool has_host_io;
    bool has_profile;
} cli_options;

/* `is_json` is set even when this fails. */
gx_status cli_options_parse(gx_arena *arena, int count, char **words, cli_options *out,
                            gx_error *error);

/* Reads a whole number in decimal, with nothing round it. */
bool cli_read_count(const char *text, size_t *out);

void cli_print_help(void);

#endif
