/* Passing options in from the page, and reports out to it, so that it need know no struct but
 * gx_tensor. web/src/exchange.mjs is the other side. */
#ifndef GX_WEB_NATIVE_EXCHANGE_H
#define GX_WEB_NATIVE_EXCHANGE_H

#include "base/os/browser/page.h"

#include <graphexec.h>

/* The options of the present call. Read them before anything that may suspend it. An absent one is
 * 0 or NULL, and an address lasts for the call. */
GX_FROM_PAGE(exchange, has) bool web_has(const char *name);
GX_FROM_PAGE(exchange, real) double web_real(const char *name);
GX_FROM_PAGE(exchange, integer) uint64_t web_integer(const char *name);
GX_FROM_PAGE(exchange, address) void *web_address(const char *name);

/* Each adds a member to the innermost open object, or with no name an item to a list. */
GX_FROM_PAGE(exchange, open) void web_open(const char *name, bool is_list);
GX_FROM_PAGE(exchange, close) void web_close(void);
GX_FROM_PAGE(exchange, putText) void web_put_text(const char *name, const char *text);
GX_FROM_PAGE(exchange, putNumber) void web_put_number(const char *name, double number);
GX_FROM_PAGE(exchange, putFlag) void web_put_flag(const char *name, bool flag);

/* From the options of the present call. */
gx_options web_run_options(void);

/* Puts the list of an executor's backends. */
void web_describe_backends(const gx_executor *executor);

#endif
