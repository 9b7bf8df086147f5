/*
 * The broker's readers. A message reads the same however it is cut up, and again once the broker
 * has rewritten it. A host or a path in its checked form stays as it is when checked again.
 */
#include "tests/fuzz/fuzz.h"
#include "vmm/egress/host.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/egress/url_path.h"

/* Returns whether a whole message was read, and sets *left to how many bytes follow it. */
static bool read_message(struct http_message *message, enum http_parser_type type,
                         struct input bytes, size_t piece, size_t *left)
{
    SCOPED(fifo_free) struct fifo in = {0};
    struct error err = {0};

    http_begin(message, type);
    while (!message->complete) {
        struct input part = take_bytes(&bytes, piece);

        fifo_append(&in, part.data, part.size);
        if (http_feed(message, &in, part.size == 0, &err) < 0)
            return refused(&err, ERROR_BAD_HTTP);
    }
    *left = fifo_size(&in) + bytes.size;
    return true;
}

static bool same_text(const struct buffer *a, const struct buffer *b)
{
    return a->size == b->size && (a->size == 0 || memcmp(a->data, b->data, a->size) == 0);
}

static bool same_body(const struct http_message *a, const struct http_message *b)
{
    return fifo_size(&a->body) == fifo_size(&b->body) &&
           memcmp(fifo_front(&a->body), fifo_front(&b->body), fifo_size(&a->body)) == 0;
}

static void check_rewritten(const struct http_message *request)
{
    SCOPED_HTTP struct http_message head = {.length = request->length};
    SCOPED(fifo_free) struct fifo text = {0};
    SCOPED_HTTP struct http_message again;
    const bool chunked = request->has_body && request->length == HTTP_NO_LENGTH;
    size_t left = 0;

    memcpy(head.method, request->method, sizeof(head.method));
    buffer_printf(&head.line, "/");
    http_copy_fields(&request->fields, &head.fields);
    http_put_head(&text, &head, chunked);
    if (chunked) {
        http_put_chunk(&text, fifo_front(&request->body), fifo_size(&request->body));
        http_put_last_chunk(&text, &head.trailers);
    } else {
        fifo_append(&text, fifo_front(&request->body), fifo_size(&request->body));
    }
    struct input bytes = {(const uint8_t *)fifo_front(&text), fifo_size(&text)};
    require(read_message(&again, HTTP_REQUEST, bytes, SIZE_MAX, &left));
    require(left == 0 && same_body(request, &again) && again.field_count <= request->field_count);
}

static void check_path(const struct buffer *target)
{
    SCOPED_FREE char *path = malloc(target->size + 1);

    if (*target->data != '/' || !url_path_normalise(target->data, target->size, path))
        return;
    SCOPED_FREE char *again = malloc(strlen(path) + 1);
    require(url_path_normalise(path, strlen(path), again) && strcmp(path, again) == 0);
    require(*path == '/' && !strstr(path, "/../") && !strstr(path, "/./") &&
            !strcasestr(path, "/%2e"));
    if (url_path_matches("/v1/*/x", path))
        require(strncmp(path, "/v1/", 4) == 0 && strcmp(strrchr(path, '/'), "/x") == 0);
}

static void check_host(const char *host)
{
    struct endpoint endpoint;
    struct endpoint again;

    if (!host || !endpoint_parse(host, strlen(host), HTTP_PORT, &endpoint))
        return;
    const struct endpoint_text text = endpoint_format(&endpoint, HTTP_PORT);
    require(endpoint_parse(text.text, strlen(text.text), HTTP_PORT, &again) &&
            endpoint_equals(&endpoint, &again));
    require(endpoint.host[strspn(endpoint.host, "abcdefghijklmnopqrstuvwxyz0123456789-_.:")] ==
            '\0');
}

bool fuzz_one(struct input *input)
{
    enum http_parser_type type = take8(input) % 2 ? HTTP_RESPONSE : HTTP_REQUEST;
    size_t piece = take8(input) + 1U;
    SCOPED_HTTP struct http_message whole;
    SCOPED_HTTP struct http_message pieced;
    size_t left[2] = {0};
    bool accepted = read_message(&whole, type, *input, SIZE_MAX, &left[0]);

    require(read_message(&pieced, type, *input, piece, &left[1]) == accepted);
    if (!accepted)
        return false;
    require(left[0] == left[1] && same_body(&whole, &pieced));
    require(same_text(&whole.line, &pieced.line) && same_text(&whole.fields, &pieced.fields));
    require(same_text(&whole.trailers, &pieced.trailers) && !strcmp(whole.method, pieced.method));
    if (type == HTTP_REQUEST && !http_is_method(&whole, "CONNECT")) {
        check_rewritten(&whole);
        check_path(&whole.line);
        check_host(http_field(&whole, "Host"));
    }
    return true;
}

void fuzz_seed(void)
{
    static const char *const messages[] = {
        "GET /v1/a/../%7eb;c/./x HTTP/1.1\r\nHost: Example.org.:8080\r\nA: b \r\nEmpty:\r\n\r\n",
        "LIST /%2f HTTP/1.0\r\nHost: [::ffff:1.2.3.4]\r\nContent-Length: 4\r\n\r\ntextGET",
        "POST / HTTP/1.1\r\nHost: 0x7f.1\r\nTransfer-Encoding: chunked\r\n\r\n"
        "4;x=y\r\ntext\r\n0\r\nTrailer: a\r\n\r\n",
        "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ntext",
    };

    for (size_t i = 0; i < ARRAY_LEN(messages); i++) {
        seed_bytes((uint8_t[]){*messages[i] == 'H', 2}, 2);
        seed_bytes(messages[i], strlen(messages[i]));
        seed_end();
    }
}
