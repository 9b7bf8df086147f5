/* One HTTP/1 message, parsed by http-parser. Nothing is forwarded as it arrived: heads and framing
 * are written afresh. So the next hop cannot parse the message differently (request smuggling). */
#pragma once

#include <http_parser.h>
#include <stdbool.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

#define HTTP_FIELDS_MAX 256
#define HTTP_NO_LENGTH UINT64_MAX

struct http_message {
    http_parser parser;
    bool answers_head; /* set by the caller: it is the response to HEAD */

    struct buffer line;   /* a request's target, or a response's reason */
    struct buffer fields; /* names and values in turn, each ending in a NUL */
    size_t field_count;
    bool in_value;

    bool has_head;
    bool has_body;
    bool keeps_alive;
    bool chunked;     /* as the head said: a trailer can change the parser's own flags */
    uint64_t length;  /* as declared, or HTTP_NO_LENGTH */
    struct fifo body; /* what has been parsed, until the caller takes it */
    bool complete;
};

void http_begin(struct http_message *message, enum http_parser_type type);
void http_free(struct http_message *message);
#define SCOPED_HTTP SCOPED(http_free)

/* Consumes `in` up to the end of the message. `ended` says that no more input will come. Fails with
 * ERROR_BAD_HTTP, and an error text that quotes none of the input. */
MUST_CHECK int http_feed(struct http_message *message, struct fifo *in, bool ended,
                         struct error *err);

/* The value of the first field of that name, and how many there are. */
const char *http_field(const struct http_message *message, const char *name);
size_t http_count(const struct http_message *message, const char *name);
/* Whether it is HTTP/1.1, and not 1.0. */
bool http_is_1_1(const struct http_message *message);

/* Appends the end-to-end fields, except those in the NULL-terminated list `dropped`. */
void http_copy_fields(const struct http_message *message, const char *const *dropped,
                      struct buffer *head);
/* Appends Transfer-Encoding or Content-Length, if either applies, and the empty line. */
void http_end_head(struct buffer *head, bool chunked, uint64_t length);
/* Queues a piece of a body; `last` ends it. */
void http_put_body(struct fifo *out, bool chunked, const char *data, size_t size, bool last);
