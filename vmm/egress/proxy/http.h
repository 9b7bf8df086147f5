/* One HTTP message of any version, and how HTTP/1 spells it. Nothing is forwarded as it arrived:
 * heads and framing are written afresh. So the next hop cannot parse the message differently
 * (request smuggling). */
#pragma once

#include <http_parser.h>
#include <stdbool.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

#define HTTP_FIELDS_MAX 256
#define HTTP_METHOD_MAX 32
#define HTTP_NO_LENGTH UINT64_MAX

/* A list of fields is a buffer of names and values in turn, each ending in a NUL. */
struct http_message {
    char method[HTTP_METHOD_MAX + 1]; /* empty in a response */
    unsigned status;
    struct buffer line; /* a request's target, or a response's reason */
    struct buffer fields;
    struct buffer trailers;
    struct fifo body; /* what has been read, until the caller takes it */
    uint64_t length;  /* as declared, or HTTP_NO_LENGTH */

    bool answers_head; /* set by the caller: it is the response to HEAD */
    bool has_head;
    bool has_body;
    bool complete;
    bool is_1_0;
    bool keeps_alive;

    /* The state of http_feed() */
    http_parser parser;
    size_t field_count;
    bool has_method;
    bool in_value;
};

void http_begin(struct http_message *message, enum http_parser_type type);
void http_free(struct http_message *message);
#define SCOPED_HTTP SCOPED(http_free)

bool http_is_method(const struct http_message *request, const char *method);
/* Whether a response's status, and the method that it answers, let it have a body. */
bool http_allows_body(const struct http_message *response);

/* Returns the name after `name` in a list: the first if `name` is NULL, and NULL after the last. */
const char *http_next(const struct buffer *fields, const char *name);
const char *http_value(const char *name);
/* The value of the first field of that name, and how many there are. */
const char *http_field(const struct http_message *message, const char *name);
size_t http_count(const struct http_message *message, const char *name);

void http_add(struct buffer *fields, const char *name, const char *value);
/* Removes every field of that name, in any case and with any punctuation. */
void http_remove(struct buffer *fields, const char *name);
/* Both in turn. `name` and `value` must not point into the list. */
void http_set(struct buffer *fields, const char *name, const char *value);
/* Appends the end-to-end fields of `from`. */
void http_copy_fields(const struct buffer *from, struct buffer *to);

/* HTTP/1 */

/* Consumes `in` up to the end of the message. `ended` says that no more input will come. Fails with
 * ERROR_BAD_HTTP, and an error text that quotes none of the input. */
MUST_CHECK int http_feed(struct http_message *message, struct fifo *in, bool ended,
                         struct error *err);
/* Queues a head, with Transfer-Encoding or Content-Length if either applies. */
void http_put_head(struct fifo *out, const struct http_message *head, bool chunked);
void http_put_chunk(struct fifo *out, const char *data, size_t size);
void http_put_last_chunk(struct fifo *out, const struct buffer *trailers);
