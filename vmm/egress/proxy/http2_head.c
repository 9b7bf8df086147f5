/* Converts between HTTP/2's header blocks and messages. nghttp2 has already checked the names, the
 * pseudo-fields and content-length, and refused HTTP/1's connection fields (RFC 9113, 8.2). */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/proxy/http2.h"

static bool has_control(const char *text)
{
    while (*text && (!iscntrl((unsigned char)*text) || *text == '\t'))
        text++;
    return *text;
}

static void take_pseudo_field(struct http2_stream *stream, const char *name, const char *value)
{
    struct http_message *message = &stream->received;

    if (!strcmp(name, ":status")) {
        message->status = (unsigned)strtoul(value, NULL, 10);
    } else if (!strcmp(name, ":authority")) {
        http_add(&message->fields, "host", value);
    } else if (!strcmp(name, ":path") && !strchr(value, ' ')) {
        buffer_printf(&message->line, "%s", value);
    } else if (!strcmp(name, ":method") && strlen(value) <= HTTP_METHOD_MAX) {
        snprintf(message->method, sizeof(message->method), "%s", value);
    } else if (strcmp(name, ":scheme") != 0) {
        stream->fault = "its method is too long, or its path has a space";
    }
}

/* HTTP/2 may split the cookies over many fields, which HTTP/1 may not. */
static void join_cookie(struct http_message *message, const char *earlier, const char *value)
{
    SCOPED_FREE char *joined = text_format("%s; %s", earlier, value);

    http_set(&message->fields, "cookie", joined);
}

void http2_take_field(struct http2_stream *stream, const char *name, const char *value)
{
    struct http_message *message = &stream->received;

    stream->received_size += strlen(name) + strlen(value) + strlen(": \r\n");
    message->field_count += *name != ':';
    if (stream->received_size > HTTP_MAX_HEADER_SIZE || message->field_count > HTTP_FIELDS_MAX)
        stream->fault = "its headers are too large, or too many";
    else if (has_control(value))
        stream->fault = "it has a bad character";
    if (stream->fault)
        return;
    value += strspn(value, " \t");
    size_t size = strlen(value);
    while (size > 0 && isblank((unsigned char)value[size - 1]))
        size--;
    SCOPED_FREE char *trimmed = text_copy_n(value, size);
    const char *earlier = http_field(message, name);
    if (message->has_head)
        http_add(&message->trailers, name, trimmed);
    else if (*name == ':')
        take_pseudo_field(stream, name, trimmed);
    else if (earlier && !strcmp(name, "cookie"))
        join_cookie(message, earlier, trimmed);
    else if (!earlier || strcmp(name, "host") != 0 || strcasecmp(earlier, trimmed) != 0)
        http_add(&message->fields, name, trimmed);
}

void http2_end_head(struct http2_stream *stream, bool last)
{
    struct http_message *message = &stream->received;
    const char *length = http_field(message, "content-length");

    /* Of the interim responses, only 100 is passed on. */
    if (!stream->connection->is_server && message->status < 200 && !stream->fault) {
        stream->continues |= message->status == 100;
        http_free(message);
        http_begin(message, HTTP_RESPONSE);
        return;
    }
    message->length = length ? strtoull(length, NULL, 10) : HTTP_NO_LENGTH;
    message->has_body = !last || length;
    message->has_head = message->keeps_alive = true;
}

void http2_list_head(const struct http_message *head, bool secure, struct buffer *fields)
{
    char number[24];

    if (*head->method) {
        http_add(fields, ":method", head->method);
        http_add(fields, ":scheme", secure ? "https" : "http");
        http_add(fields, ":authority", http_field(head, "Host"));
        http_add(fields, ":path", head->line.data);
    } else {
        snprintf(number, sizeof(number), "%u", head->status);
        http_add(fields, ":status", number);
    }
    http_copy_fields(&head->fields, fields);
    if (http_field(head, "TE"))
        http_add(fields, "te", "trailers");
    snprintf(number, sizeof(number), "%" PRIu64, head->length);
    if (head->length != HTTP_NO_LENGTH)
        http_add(fields, "content-length", number);
}

/* No field enters HPACK's table. One of them holds the secret, and the size of a later request
 * would otherwise show whether the guest had guessed it (RFC 7541, 7.1). */
nghttp2_nv *http2_index_fields(const struct buffer *fields, size_t *count)
{
    nghttp2_nv *pairs = NULL;

    *count = 0;
    for (const char *name = NULL; (name = http_next(fields, name));) {
        pairs = memory_resize(pairs, *count + 1, sizeof(*pairs));
        pairs[(*count)++] =
            (nghttp2_nv){(uint8_t *)name, (uint8_t *)http_value(name), strlen(name),
                         strlen(http_value(name)), *name == ':' ? 0 : NGHTTP2_NV_FLAG_NO_INDEX};
    }
    return pairs;
}
