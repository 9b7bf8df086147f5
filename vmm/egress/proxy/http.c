#include "vmm/egress/proxy/http.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* What on_headers_complete returns for a response that has no body, whatever it declares. */
#define SKIP_BODY 1

const char *http_value(const char *name)
{
    return name + strlen(name) + 1;
}

const char *http_next(const struct buffer *fields, const char *name)
{
    const char *next = name ? http_value(http_value(name)) : fields->data;

    return next && next < fields->data + fields->size ? next : NULL;
}

const char *http_field(const struct http_message *message, const char *name)
{
    for (const char *each = NULL; (each = http_next(&message->fields, each));) {
        if (!strcasecmp(each, name))
            return http_value(each);
    }
    return NULL;
}

size_t http_count(const struct http_message *message, const char *name)
{
    size_t count = 0;

    for (const char *each = NULL; (each = http_next(&message->fields, each));)
        count += !strcasecmp(each, name);
    return count;
}

bool http_is_method(const struct http_message *request, const char *method)
{
    return !strcmp(request->method, method);
}

bool http_allows_body(const struct http_message *response)
{
    const unsigned status = response->status;

    return !response->answers_head && status >= 200 && status != 204 && status != 304;
}

/* RFC 9110, 5.6.2 */
static bool is_token_byte(char byte)
{
    return isalnum((unsigned char)byte) || (byte && strchr("!#$%&'*+-.^_`|~", byte));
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

static void end_text(struct buffer *text)
{
    while (text->size > 0 && isblank((unsigned char)text->data[text->size - 1]))
        text->size--;
    buffer_append(text, "", 1);
}

static int on_line(http_parser *parser, const char *data, size_t size)
{
    return append_text(&((struct http_message *)parser->data)->line, data, size);
}

static struct buffer *current_fields(struct http_message *message)
{
    return message->has_head ? &message->trailers : &message->fields;
}

static int on_name(http_parser *parser, const char *data, size_t size)
{
    struct http_message *message = parser->data;

    for (size_t i = 0; i < size; i++) {
        if (!is_token_byte(data[i]))
            return -1;
    }
    if (message->in_value)
        end_text(current_fields(message));
    message->in_value = false;
    return append_text(current_fields(message), data, size);
}

static int on_value(http_parser *parser, const char *data, size_t size)
{
    struct http_message *message = parser->data;

    if (!message->in_value) {
        if (++message->field_count > HTTP_FIELDS_MAX)
            return -1;
        end_text(current_fields(message));
    }
    message->in_value = true;
    return append_text(current_fields(message), data, size);
}

/* Returns false if the last field has no value. */
static bool end_fields(struct http_message *message)
{
    const bool had_value = message->in_value;

    if (had_value)
        end_text(current_fields(message));
    message->in_value = false;
    return had_value || current_fields(message)->size == 0;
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
        return !strcasecmp(coding, "chunked") && !message->is_1_0;
    return !length || (*length && !length[strspn(length, "0123456789")]);
}

static int on_head(http_parser *parser)
{
    struct http_message *message = parser->data;

    message->is_1_0 = parser->http_minor == 0;
    if (!end_fields(message) || parser->http_major != 1 || !has_strict_framing(message))
        return -1;
    message->has_head = true;
    message->length = parser->flags & F_CONTENTLENGTH ? parser->content_length : HTTP_NO_LENGTH;
    if (parser->type == HTTP_REQUEST) {
        message->has_body = parser->flags & (F_CHUNKED | F_CONTENTLENGTH);
        message->keeps_alive = http_should_keep_alive(parser);
        return 0;
    }
    message->status = parser->status_code;
    message->has_body = http_allows_body(message);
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

    if (!end_fields(message))
        return -1;
    message->complete = true;
    message->keeps_alive = http_should_keep_alive(parser);
    http_parser_pause(parser, 1);
    return 0;
}

void http_begin(struct http_message *message, enum http_parser_type type)
{
    *message = (struct http_message){.length = HTTP_NO_LENGTH, .has_method = type == HTTP_RESPONSE};
    http_parser_init(&message->parser, type);
}

void http_free(struct http_message *message)
{
    buffer_free(&message->line);
    buffer_free(&message->fields);
    buffer_free(&message->trailers);
    fifo_free(&message->body);
}

static const http_parser_settings settings = {.on_url = on_line,
                                              .on_status = on_line,
                                              .on_header_field = on_name,
                                              .on_header_value = on_value,
                                              .on_headers_complete = on_head,
                                              .on_body = on_body,
                                              .on_message_complete = on_end};

/* http-parser knows a fixed list of methods, but any token is one. So the method is read here, and
 * the parser is given one that has the same syntax. */
static int read_method(struct http_message *message, struct fifo *in, struct error *err)
{
    size_t length = strlen(message->method);

    for (; !message->has_method && fifo_size(in) > 0; fifo_drop(in, 1)) {
        const char byte = *fifo_front(in);
        if (length > 0 && byte == ' ') {
            const char *known = http_is_method(message, "CONNECT") ? "CONNECT " : "GET ";
            http_parser_execute(&message->parser, &settings, known, strlen(known));
            message->has_method = true;
        } else if (is_token_byte(byte) && length < HTTP_METHOD_MAX) {
            message->method[length++] = byte;
        } else if (length > 0 || (byte != '\r' && byte != '\n')) {
            return fail(err, ERROR_BAD_HTTP, "its method is not a word of up to %d characters",
                        HTTP_METHOD_MAX);
        }
    }
    return 0;
}

int http_feed(struct http_message *message, struct fifo *in, bool ended, struct error *err)
{
    http_parser *parser = &message->parser;

    parser->data = message;
    if (read_method(message, in, err) < 0)
        return -1;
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

void http_add(struct buffer *fields, const char *name, const char *value)
{
    buffer_append(fields, name, strlen(name) + 1);
    buffer_append(fields, value, strlen(value) + 1);
}

void http_remove(struct buffer *fields, const char *name)
{
    size_t kept = 0;

    for (size_t at = 0, size; at < fields->size; at += size) {
        const char *each = fields->data + at;
        size = (size_t)(http_value(http_value(each)) - each);
        if (!is_same_name(each, name)) {
            memmove(fields->data + kept, each, size);
            kept += size;
        }
    }
    fields->size = kept;
}

void http_set(struct buffer *fields, const char *name, const char *value)
{
    http_remove(fields, name);
    http_add(fields, name, value);
}

/* The guest's Connection field is never passed on, so the guest cannot use it to have the next hop
 * remove a field that we added. */
void http_copy_fields(const struct buffer *from, struct buffer *to)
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

    for (const char *name = NULL; (name = http_next(from, name));) {
        if (!is_listed(own, name))
            http_add(to, name, http_value(name));
    }
}

static void put_text(struct fifo *out, const char *text)
{
    fifo_append(out, text, strlen(text));
}

static void put_fields(struct fifo *out, const struct buffer *fields)
{
    for (const char *name = NULL; (name = http_next(fields, name));) {
        put_text(out, name);
        put_text(out, ": ");
        put_text(out, http_value(name));
        put_text(out, "\r\n");
    }
}

void http_put_head(struct fifo *out, const struct http_message *head, bool chunked)
{
    SCOPED_BUFFER struct buffer start = {0};
    const char *line = head->line.data ? head->line.data : "";
    char length[48];

    if (*head->method)
        buffer_printf(&start, "%s %s HTTP/1.1\r\n", head->method, line);
    else
        buffer_printf(&start, "HTTP/1.1 %u %s\r\n", head->status, line);
    put_text(out, start.data);
    put_fields(out, &head->fields);
    snprintf(length, sizeof(length), "Content-Length: %" PRIu64 "\r\n", head->length);
    if (chunked || head->length != HTTP_NO_LENGTH)
        put_text(out, chunked ? "Transfer-Encoding: chunked\r\n" : length);
    put_text(out, "\r\n");
}

void http_put_chunk(struct fifo *out, const char *data, size_t size)
{
    char line[24];

    if (size == 0)
        return;
    snprintf(line, sizeof(line), "%zx\r\n", size);
    put_text(out, line);
    fifo_append(out, data, size);
    put_text(out, "\r\n");
}

void http_put_last_chunk(struct fifo *out, const struct buffer *trailers)
{
    put_text(out, "0\r\n");
    put_fields(out, trailers);
    put_text(out, "\r\n");
}
