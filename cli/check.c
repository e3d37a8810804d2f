/* gx check */
#include "cli/commands.h"

gx_status cli_check(cli_context *context, gx_error *error) {
    (void)context;
    return gx_fail(error, GX_UNSUPPORTED, "this build has no gx check");
}
