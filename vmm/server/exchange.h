/*
 * One HTTP request and its answer. Each has a thread of its own, on which these calls may block.
 * The body is read first and the answer sent afterwards: what is left unread is dropped.
 *
 * Errors have the code ERROR_CLIENT_GONE, ERROR_TOO_LARGE or ERROR_BAD_REQUEST.
 */
#pragma once

#include <poll.h>
#include <sys/types.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"
#include "vmm/base/json.h"

struct exchange;
struct account;

/* Memory that is charged to an account. All zeros is none. */
struct held_memory {
    struct account *account;
    uint64_t size;
};

/* These last as long as the exchange. The path and the query are percent-decoded once. */
const char *exchange_method(const struct exchange *x);
const char *exchange_path(const struct exchange *x);
const char *exchange_peer(const struct exchange *x);
/* The first of that name, or NULL. A header's name is matched in any case. */
const char *exchange_header(const struct exchange *x, const char *name);
const char *exchange_query(const struct exchange *x, const char *name);
/* Fails if a NUL has cut the path, the query or a header short. */
MUST_CHECK int exchange_check_head(const struct exchange *x, struct error *err);
/* Every header: an object of strings, by their names in lower case. Borrowed. */
json_object *exchange_headers(const struct exchange *x);
/* Every argument of the query: an object of arrays of strings. Borrowed. */
json_object *exchange_queries(const struct exchange *x);
/* Whether the body's Content-Type, without its parameters, is `type`. */
bool exchange_has_type(const struct exchange *x, const char *type);

/* Limits how much of the body may be read, after any gzip is decoded. The limit starts at 0. */
void exchange_limit_body(struct exchange *x, uint64_t limit);
/* Returns some bytes of the body, or 0 at its end. A body that is cut short is an error. */
MUST_CHECK ssize_t exchange_read(struct exchange *x, void *data, size_t size, struct error *err);
/* Counts bytes that the handler keeps in memory. Fails as share_take() does if the key's requests
 * together would hold too much. */
MUST_CHECK int exchange_hold(struct exchange *x, size_t size, struct error *err);
/* For memory that outlives the handler: takes over the bytes counted by exchange_hold() so far. The
 * caller must later pass them to exchange_return_held(). */
struct held_memory exchange_take_held(struct exchange *x);
void exchange_return_held(struct held_memory held);
/* Calls document_parse(), and counts the parsed values' memory with exchange_hold(). */
MUST_CHECK int exchange_parse_json(struct exchange *x, const struct buffer *text,
                                   json_object **value, struct error *err);
/* The body as a JSON object, by document_parse(). No body is an empty object. */
MUST_CHECK json_object *exchange_read_json(struct exchange *x, struct error *err);

/* Becomes readable when the client has gone, or the answer is complete. Borrowed. */
int exchange_gone(const struct exchange *x);

/* Call before answering. Both strings are copied. A value with a control character is left out. */
void exchange_set_header(struct exchange *x, const char *name, const char *value);

/* These send a whole answer. They copy it and do not wait, so a handler can go on to clean up. Only
 * the first answer counts. `type` may be NULL if `size` is 0. */
void exchange_reply(struct exchange *x, unsigned status, const char *type, const void *data,
                    size_t size);
/* Takes `value`. Bytes that are not UTF-8 become U+FFFD. */
void exchange_reply_json(struct exchange *x, unsigned status, json_object *value);

#define EXCHANGE_SIZE_UNKNOWN UINT64_MAX

/* Begins an answer that is sent piece by piece, and that ends when the handler returns. */
void exchange_stream(struct exchange *x, unsigned status, const char *type, uint64_t size);
/* Sends at once, and waits while the client is not reading; one that stalls is cut off. */
MUST_CHECK int exchange_write(struct exchange *x, const void *data, size_t size, struct error *err);
/* Breaks the connection, so that the client does not take part of a stream for the whole. */
void exchange_abort(struct exchange *x);

/* Charges the request to a key's account, before its body is read. Fails if the key has its share
 * of the connections or of the CPU time, unless the request is `urgent`. */
MUST_CHECK int exchange_charge(struct exchange *x, struct account *account, bool urgent,
                               struct error *err);

/* The next calls are for a handler that relays the request to another server. */

/* The target and the headers as they came, with nothing decoded or left out. */
const char *exchange_target(const struct exchange *x);
const struct buffer *exchange_fields(const struct exchange *x);
/* As declared, or EXCHANGE_SIZE_UNKNOWN for a chunked body. */
uint64_t exchange_body_size(const struct exchange *x);
/* Makes exchange_read() give the body as it came: of any size, and still compressed. */
void exchange_pass_body(struct exchange *x);
/* Adds a header to the answer, beside any of that name. The caller has checked its characters. */
void exchange_pass_header(struct exchange *x, const char *name, const char *value);
/* Leaves out the Cache-Control and X-Content-Type-Options that the API's answers have. */
void exchange_omit_api_headers(struct exchange *x);
/* Answers 101, and returns the client's socket, which lasts until the handler returns. What the
 * client has sent already is added to `early`. exchange_gone() is of no use afterwards. */
MUST_CHECK int exchange_upgrade(struct exchange *x, const char *protocol, struct fifo *early,
                                struct error *err);
/* What to poll to learn that the client has left. With TLS, that socket does not say. */
struct pollfd exchange_upgrade_end(const struct exchange *x);
/* Call between pieces of work on that socket: waits while the key is over its share of the CPUs. */
void exchange_pace(struct exchange *x);

/* The status of the answer; 0 until there is one. */
unsigned exchange_status(const struct exchange *x);
