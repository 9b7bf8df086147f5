#include "vmm/egress/proxy/http.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* What on_headers_complete returns for a response that has no body, whatever it declares. */
#define SKIP_BODY 1

static const char *value_of(const char *name)
{
    return name + strlen(name) + 1;
}

/* Returns the field name after `name`: the first if `name` is NULL, and NULL after the last. */
static const char *next_name(const struct http_message *message, const char *name)
{
    const char *next = name ? value_of(value_of(name)) : message->fields.data;

    return next && next < message->fields.data + message->fields.size ? next : NULL;
}

const char *http_field(const struct http_message *message, const char *name)
{
    for (const char *each = NULL; (each = next_name(message, each));) {
        if (!strcasecmp(each, name))
            return value_of(each);
    }
    return NULL;
}

size_t http_count(const struct http_message *message, const char *name)
{
    size_t count = 0;

    for (const char *each = NULL; (each = next_name(message, each));)
        count += !strcasecmp(each, name);
    return count;
}

bool http_is_1_1(const struct http_message *message)
{
    return message->parser.http_minor > 0;
}

static int append_text(struct buffer *text, const char *data, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (iscntrl((unsigned char)data[i]) && data[i] != '\t')
            return -1;
    }
    buffer_append(text, data, size);
    return 0;
}

static int end_text(struct buffer *text)
{
    while (text->size > 0 && isblank((unsigned char)text->data[text->size - 1]))
        text->size--;
    buffer_append(text, "", 1);
    return 0;
}

static int on_line(http_parser *parser, const char *data, size_t size)
{
    return append_text(&((struct http_message *)parser->data)->line, data, size);
}

/* Trailers are dropped. */
static int on_name(http_parser *parser, const char *data, size_t size)
{
    struct http_message *message = parser->data;

    if (message->has_head)
        return 0;
    for (size_t i = 0; i < size; i++) {
        if (!isalnum((unsigned char)data[i]) && !strchr("!#$%&'*+-.^_`|~", data[i]))
            return -1;
    }
    if (message->in_value && end_text(&message->fields) < 0)
        return -1;
    message->in_value = false;
    return append_text(&message->fields, data, size);
}

static int on_value(http_parser *parser, const char *data, size_t size)
{
    struct http_message *message = parser->data;

    if (message->has_head)
        return 0;
    if (!message->in_value &&
        (++message->field_count > HTTP_FIELDS_MAX || end_text(&message->fields) < 0))
        return -1;
    message->in_value = true;
    return append_text(&message->fields, data, size);
}

/* RFC 9112, 6.3, with no leniency: one length, or plain chunking, or neither. */
static bool has_strict_framing(const struct http_message *message)
{
    const char *coding = http_field(message, "Transfer-Encoding");
    const char *length = http_field(message, "Content-Length");
    const unsigned flags = message->parser.flags;

    if (http_count(message, "Transfer-Encoding") + http_count(message, "Content-Length") > 1 ||
        !coding != !(flags & F_CHUNKED) || !length != !(flags & F_CONTENTLENGTH))
        return false;
    if (coding)
        return !strcasecmp(coding, "chunked") && http_is_1_1(message);
    return !length || (*length && !length[strspn(length, "0123456789")]);
}

static int on_head(http_parser *parser)
{
    struct http_message *message = parser->data;
    const unsigned status = parser->status_code;

    if ((message->fields.size > 0 && (!message->in_value || end_text(&message->fields) < 0)) ||
        parser->http_major != 1 || !has_strict_framing(message))
        return -1;
    message->has_head = true;
    message->chunked = parser->flags & F_CHUNKED;
    message->length = parser->flags & F_CONTENTLENGTH ? parser->content_length : HTTP_NO_LENGTH;
    if (parser->type == HTTP_REQUEST) {
        message->has_body = parser->flags & (F_CHUNKED | F_CONTENTLENGTH);
        message->keeps_alive = http_should_keep_alive(parser);
        return 0;
    }
    message->has_body = !message->answers_head && status >= 200 && status != 204 && status != 304;
    return message->has_body ? 0 : SKIP_BODY;
}

static int on_body(http_parser *parser, const char *data, size_t size)
{
    fifo_append(&((struct http_message *)parser->data)->body, data, size);
    return 0;
}

static int on_end(http_parser *parser)
{
    struct http_message *message = parser->data;

    message->complete = true;
    message->keeps_alive = http_should_keep_alive(parser);
    http_parser_pause(parser, 1);
    return 0;
}

void http_begin(struct http_message *message, enum http_parser_type type)
{
    *message = (struct http_message){0};
    http_parser_init(&message->parser, type);
    message->parser.data = message;
}

void http_free(struct http_message *message)
{
    buffer_free(&message->line);
    buffer_free(&message->fields);
    fifo_free(&message->body);
}

int http_feed(struct http_message *message, struct fifo *in, bool ended, struct error *err)
{
    static const http_parser_settings settings = {.on_url = on_line,
                                                  .on_status = on_line,
                                                  .on_header_field = on_name,
                                                  .on_header_value = on_value,
                                                  .on_headers_complete = on_head,
                                                  .on_body = on_body,
                                                  .on_message_complete = on_end};
    http_parser *parser = &message->parser;

    if (!message->complete && fifo_size(in) > 0)
        fifo_drop(in, http_parser_execute(parser, &settings, fifo_front(in), fifo_size(in)));
    if (!message->complete && ended && HTTP_PARSER_ERRNO(parser) == HPE_OK) {
        http_parser_execute(parser, &settings, NULL, 0);
        if (!message->complete)
            return fail(err, ERROR_BAD_HTTP, "it was cut short");
    }
    const enum http_errno fault = HTTP_PARSER_ERRNO(parser);
    if (fault == HPE_OK || fault == HPE_PAUSED)
        return 0;
    if (fault == HPE_CB_headers_complete)
        return fail(err, ERROR_BAD_HTTP, "its version is not HTTP/1, or its length is ambiguous");
    if (fault <= HPE_CB_chunk_complete)
        return fail(err, ERROR_BAD_HTTP, "it has a bad character, or over %d headers",
                    HTTP_FIELDS_MAX);
    return fail(err, ERROR_BAD_HTTP, "%s", http_errno_description(fault));
}

/* CGI and similar interfaces map names that differ only in punctuation to the same variable. */
static bool is_same_name(const char *a, const char *b)
{
    for (; *a && *b; a++, b++) {
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b) &&
            (isalnum((unsigned char)*a) || isalnum((unsigned char)*b)))
            return false;
    }
    return *a == *b;
}

static bool is_listed(const char *const *list, const char *name)
{
    while (*list && !is_same_name(*list, name))
        list++;
    return *list;
}

/* The guest's Connection field is never passed on, so the guest cannot use it to have the next hop
 * remove a field that we added. */
void http_copy_fields(const struct http_message *message, const char *const *dropped,
                      struct buffer *head)
{
    static const char *const own[] = {"Connection",
                                      "Content-Length",
                                      "Host",
                                      "HTTP2-Settings",
                                      "Keep-Alive",
                                      "Proxy-Authenticate",
                                      "Proxy-Authorization",
                                      "Proxy-Connection",
                                      "TE",
                                      "Trailer",
                                      "Transfer-Encoding",
                                      "Upgrade",
                                      NULL};

    for (const char *name = NULL; (name = next_name(message, name));) {
        if (!is_listed(own, name) && !is_listed(dropped, name))
            buffer_printf(head, "%s: %s\r\n", name, value_of(name));
    }
}

void http_end_head(struct buffer *head, bool chunked, uint64_t length)
{
    if (chunked)
        buffer_printf(head, "Transfer-Encoding: chunked\r\n");
    else if (length != HTTP_NO_LENGTH)
        buffer_printf(head, "Content-Length: %" PRIu64 "\r\n", length);
    buffer_printf(head, "\r\n");
}

void http_put_body(struct fifo *out, bool chunked, const char *data, size_t size, bool last)
{
    char line[24];

    if (!chunked) {
        fifo_append(out, data, size);
        return;
    }
    const int length = snprintf(line, sizeof(line), "%zx\r\n", size);
    if (size > 0) {
        fifo_append(out, line, (size_t)length);
        fifo_append(out, data, size);
        fifo_append(out, "\r\n", 2);
    }
    if (last)
        fifo_append(out, "0\r\n\r\n", 5);
}
