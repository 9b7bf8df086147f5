/*
 * Finds a NUL in a request's head. libmicrohttpd hands over the path, the query and the headers as
 * C strings, so without this "/v1/tools/a%00b" would be read as "/v1/tools/a".
 *
 * These are called on the connection's own thread, in this order, for each request.
 */
#pragma once

#include <microhttpd.h>
#include <stdbool.h>

/* For MHD_OPTION_URI_LOG_CALLBACK, which sees the target before it is decoded. Returns NULL. */
void *head_note_target(void *unused, const char *target, struct MHD_Connection *client);

/* Returns a copy of that target, which the caller frees. */
char *head_take_target(void);

/* False if a NUL, raw or encoded, has cut any part of the head short, or a header is folded.
 * `method` and `version` are the library's own pointers. */
bool head_is_whole(struct MHD_Connection *client, const char *method, const char *version);
