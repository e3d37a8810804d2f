/* What gx generate's options say to continue, and how. */
#ifndef GX_CLI_PROMPTS_H
#define GX_CLI_PROMPTS_H

#include "cli/commands.h"

typedef GX_ARRAY(int64_t) cli_tokens;

typedef struct cli_prompt {
    cli_tokens tokens;
    gx_tensor source; /* for an encoder; its type is GX_NONE where none is given */
} cli_prompt;

typedef struct cli_prompts {
    size_t batch;
    cli_prompt *items;
    cli_tokens forced;
} cli_prompts;

gx_status cli_prompts_read(cli_context *context, cli_prompts *out, gx_error *error);

/* Starts each of the decoder's sequences afresh. */
gx_status cli_prompts_set(const cli_prompts *prompts, gx_decoder *decoder, gx_error *error);

/* The options' settings. The second gives the folder's for the rest. */
gx_status cli_generation_read(cli_context *context, gx_generation *out, gx_error *error);
gx_status cli_generation_fill(const gx_decoder *decoder, gx_generation *out, gx_error *error);

#endif
