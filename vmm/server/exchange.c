#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/document.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/base/units.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/pacing.h"

/* The limit on all requests and answers in memory together, unless --max-body is very large. */
#define HELD_MAX (1 * GIB)
/* A request may always hold this much, so that a kill gets through. */
#define SMALL_BODY (64 * KIB)
/* Roughly the bytes that json-c allocates for one value. */
#define VALUE_COST 96
/* Roughly the nanoseconds that parsing takes, for each byte and each value. */
#define BYTE_TIME 4
#define VALUE_TIME 200

#define fail_gone(err) fail(err, ERROR_CLIENT_GONE, "the client has gone, or was too slow")

struct inflater {
    z_stream stream;
    bool between_members;
    unsigned char input[16 * KIB];
};

static atomic_size_t count;

void exchange_configure(uint64_t body_max)
{
    share_configure(RESOURCE_REQUEST_MEMORY, MAX(HELD_MAX, 2 * body_max));
}

struct exchange *exchange_new(const char *method, const char *path)
{
    struct exchange *x = memory_new(1, sizeof(*x));
    int ends[2] = {-1, -1};

    count++;
    bool joined = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
    *x = (struct exchange){.holders = 1,
                           .connection_end = ends[0],
                           .handler_end = ends[1],
                           .gone = eventfd(0, EFD_CLOEXEC),
                           .method = text_copy(method),
                           .path = text_copy(path),
                           .headers = json_new_object(),
                           .queries = json_new_object(),
                           .account = account_of(NULL),
                           .answer_headers = json_new_object()};
    if (joined && x->gone >= 0)
        return x;
    exchange_release(x);
    return NULL;
}

void exchange_release(struct exchange *x)
{
    if (--x->holders > 0)
        return;
    if (x->is_charged)
        share_charge(x->account, RESOURCE_CONNECTIONS, -1);
    exchange_return_held((struct held_memory){x->account, x->content.size});
    fd_close(&x->connection_end);
    fd_close(&x->handler_end);
    fd_close(&x->gone);
    free(x->method);
    free(x->path);
    free(x->target);
    json_release(&x->headers);
    json_release(&x->queries);
    json_release(&x->answer_headers);
    buffer_free(&x->content);
    buffer_free(&x->fields);
    buffer_free(&x->passed_fields);
    fifo_free(&x->upgrade.early);
    free(x);
    count--;
}

void exchange_finish(struct exchange *x)
{
    exchange_return_held(exchange_take_held(x));
    pacing_charge(x->account);
    if (x->inflater)
        inflateEnd(&x->inflater->stream);
    free(TAKE(x->inflater));
    shutdown(x->handler_end, SHUT_RDWR);
}

size_t exchange_count(void)
{
    return count;
}

const char *exchange_method(const struct exchange *x)
{
    return x->method;
}

const char *exchange_path(const struct exchange *x)
{
    return x->path;
}

const char *exchange_peer(const struct exchange *x)
{
    return x->peer;
}

const char *exchange_header(const struct exchange *x, const char *name)
{
    char lower[64] = "";

    for (size_t i = 0; i < strnlen(name, sizeof(lower) - 1); i++)
        lower[i] = (char)tolower((unsigned char)name[i]);
    return json_get_text(x->headers, lower);
}

const char *exchange_query(const struct exchange *x, const char *name)
{
    json_object *values = json_get(x->queries, name, json_type_array);

    return values ? json_text(json_object_array_get_idx(values, 0)) : NULL;
}

int exchange_check_head(const struct exchange *x, struct error *err)
{
    if (x->is_malformed)
        return fail(err, ERROR_BAD_REQUEST,
                    "the path, the query or a header holds a NUL, or a header is folded");
    return 0;
}

json_object *exchange_headers(const struct exchange *x)
{
    return x->headers;
}

json_object *exchange_queries(const struct exchange *x)
{
    return x->queries;
}

bool exchange_has_type(const struct exchange *x, const char *type)
{
    const char *given = exchange_header(x, "Content-Type");

    return given && strcspn(given, "; \t") == strlen(type) &&
           !strncasecmp(given, type, strlen(type));
}

void exchange_limit_body(struct exchange *x, uint64_t limit)
{
    x->limit = limit;
}

static void send_step(const struct exchange *x, enum exchange_step step)
{
    const char byte = (char)step;

    (void)!TEMP_FAILURE_RETRY(send(x->handler_end, &byte, 1, MSG_NOSIGNAL));
}

static int fail_too_large(const struct exchange *x, struct error *err)
{
    if (x->limit == 0)
        return fail(err, ERROR_TOO_LARGE, "this request takes no body");
    return fail(err, ERROR_TOO_LARGE, "the body is over the limit of %s",
                units_format_size(x->limit).text);
}

static int begin_reading(struct exchange *x, struct error *err)
{
    const char *encoding = x->passes_body ? NULL : exchange_header(x, "Content-Encoding");

    if (x->declared_size != EXCHANGE_SIZE_UNKNOWN && x->declared_size > x->limit)
        return fail_too_large(x, err);
    if (encoding && !strcasecmp(encoding, "gzip")) {
        x->inflater = memory_new(1, sizeof(*x->inflater));
        memory_require(inflateInit2(&x->inflater->stream, 16 + MAX_WBITS) == Z_OK);
        x->inflater->between_members = true;
    } else if (encoding && strcasecmp(encoding, "identity") != 0) {
        return fail(err, ERROR_BAD_REQUEST, "the only Content-Encoding that is read is gzip");
    }
    x->reading = true;
    if (x->defers_body)
        send_step(x, STEP_READING);
    return 0;
}

static ssize_t read_raw(const struct exchange *x, void *data, size_t size, struct error *err)
{
    ssize_t got = TEMP_FAILURE_RETRY(recv(x->handler_end, data, size, 0));

    return got < 0 || (got == 0 && !x->body_whole) ? fail_gone(err) : got;
}

static ssize_t read_inflated(struct exchange *x, void *data, size_t size, struct error *err)
{
    struct inflater *inflater = x->inflater;
    z_stream *stream = &inflater->stream;
    const uInt room = (uInt)MIN(size, GIB);

    stream->next_out = data;
    stream->avail_out = room;
    /* Compressed input that yields no output also counts towards the limit. */
    for (uint64_t consumed = 0; consumed <= x->limit; consumed += stream->avail_in) {
        inflater->between_members &= stream->avail_in == 0;
        int status = inflate(stream, Z_NO_FLUSH);
        if (status == Z_STREAM_END)
            inflater->between_members = inflateReset(stream) == Z_OK;
        else if (status != Z_OK && status != Z_BUF_ERROR)
            return fail(err, ERROR_BAD_REQUEST, "the body is not valid gzip");
        if (stream->avail_out < room)
            return room - stream->avail_out;
        if (stream->avail_in > 0)
            continue;
        ssize_t got = read_raw(x, inflater->input, sizeof(inflater->input), err);
        if (got == 0 && !inflater->between_members)
            return fail(err, ERROR_BAD_REQUEST, "the body's gzip is cut short");
        if (got <= 0)
            return got;
        stream->next_in = inflater->input;
        stream->avail_in = (uInt)got;
    }
    return fail_too_large(x, err);
}

ssize_t exchange_read(struct exchange *x, void *data, size_t size, struct error *err)
{
    if (!x->reading && begin_reading(x, err) < 0)
        return -1;
    if (x->is_paced)
        pacing_continue(x->account, x->gone, 0);
    ssize_t got = x->inflater ? read_inflated(x, data, size, err) : read_raw(x, data, size, err);
    x->taken += (uint64_t)MAX(got, 0);
    return x->taken > x->limit ? fail_too_large(x, err) : got;
}

int exchange_hold(struct exchange *x, size_t size, struct error *err)
{
    if (size == 0 || x->held + size <= SMALL_BODY)
        share_charge(x->account, RESOURCE_REQUEST_MEMORY, (int64_t)size);
    else if (share_take(x->account, RESOURCE_REQUEST_MEMORY, size, err) < 0)
        return -1;
    x->held += size;
    return 0;
}

struct held_memory exchange_take_held(struct exchange *x)
{
    const struct held_memory held = {x->account, x->held};

    x->held = 0;
    return held;
}

void exchange_return_held(struct held_memory held)
{
    if (held.size > 0)
        share_charge(held.account, RESOURCE_REQUEST_MEMORY, -(int64_t)held.size);
}

int exchange_parse_json(struct exchange *x, const struct buffer *text, json_object **value,
                        struct error *err)
{
    size_t values = 0;

    for (size_t i = 0; i < text->size; i++)
        values += text->data[i] == '{' ? DOCUMENT_OBJECT_WEIGHT
                                       : text->data[i] == ',' || text->data[i] == '[';
    if (exchange_hold(x, MIN(values, DOCUMENT_VALUES_MAX) * VALUE_COST, err) < 0)
        return -1;
    if (x->is_paced)
        pacing_continue(
            x->account, x->gone,
            (int64_t)(text->size * BYTE_TIME + MIN(values, DOCUMENT_VALUES_MAX) * VALUE_TIME));
    return document_parse_utf8(text->data, text->size, value, err);
}

static int read_all(struct exchange *x, struct buffer *body, struct error *err)
{
    char chunk[64 * KIB];
    ssize_t got;
    /* Charged first, so that a refusal is quick, and does not come after most has been read. */
    const bool is_known = x->declared_size != EXCHANGE_SIZE_UNKNOWN && x->declared_size <= x->limit;
    size_t held = is_known ? x->declared_size : 0;

    if (exchange_hold(x, held, err) < 0)
        return -1;
    while ((got = exchange_read(x, chunk, sizeof(chunk), err)) > 0) {
        const size_t needed = MAX(held, body->size + (size_t)got);
        if (exchange_hold(x, needed - held, err) < 0)
            return -1;
        held = needed;
        buffer_append(body, chunk, (size_t)got);
    }
    return (int)got;
}

json_object *exchange_read_json(struct exchange *x, struct error *err)
{
    SCOPED_BUFFER struct buffer body = {0};
    SCOPED_JSON json_object *value = NULL;

    if (read_all(x, &body, err) < 0)
        return NULL;
    if (body.size == 0)
        return json_new_object();
    if (exchange_parse_json(x, &body, &value, err) < 0)
        error_prefix(err, "cannot read the body as JSON");
    else if (!json_object_is_type(value, json_type_object))
        error_set(err, ERROR_BAD_REQUEST, "the body must be a JSON object");
    else
        return TAKE(value);
    return NULL;
}

int exchange_gone(const struct exchange *x)
{
    return x->gone;
}

void exchange_set_header(struct exchange *x, const char *name, const char *value)
{
    for (const char *at = value; *at; at++) {
        if (iscntrl((unsigned char)*at))
            return;
    }
    if (!x->status)
        json_set_text(x->answer_headers, name, value);
}

static void answer(struct exchange *x, unsigned status, const char *type)
{
    if (type)
        exchange_set_header(x, "Content-Type", type);
    x->status = status;
    shutdown(x->handler_end, SHUT_RD);
    send_step(x, STEP_ANSWERED);
}

void exchange_reply(struct exchange *x, unsigned status, const char *type, const void *data,
                    size_t size)
{
    if (x->status)
        return;
    if (size > 0)
        buffer_append(&x->content, data, size);
    share_charge(x->account, RESOURCE_REQUEST_MEMORY, (int64_t)size);
    answer(x, status, type);
}

void exchange_reply_json(struct exchange *x, unsigned status, json_object *value)
{
    SCOPED_JSON json_object *taken = value;
    SCOPED_BUFFER struct buffer valid = {0};
    size_t size;
    const char *text = json_format(taken, false, &size);

    unicode_append_valid(&valid, text, size);
    buffer_append(&valid, "\n", 1);
    exchange_reply(x, status, "application/json", valid.data, valid.size);
}

void exchange_stream(struct exchange *x, unsigned status, const char *type, uint64_t size)
{
    if (x->status)
        return;
    x->streams = true;
    x->stream_size = size;
    answer(x, status, type);
}

int exchange_write(struct exchange *x, const void *data, size_t size, struct error *err)
{
    if (x->is_paced)
        pacing_continue(x->account, x->gone, 0);
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(x->handler_end, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return fail_gone(err);
        done += (size_t)MAX(sent, 0);
    }
    return 0;
}

void exchange_abort(struct exchange *x)
{
    x->aborted = true;
    shutdown(x->handler_end, SHUT_RDWR);
}

/*
 * Some requests go on even if their connections cannot be charged: an urgent one, and that of a key
 * which holds none. Those connections can be evicted, so they keep nobody out.
 *
 * Answers are charged once they exist, so unread ones could take a key far past its share of
 * memory. It is therefore checked here too.
 */
int exchange_charge(struct exchange *x, struct account *account, bool urgent, struct error *err)
{
    int status = 0;

    x->account = account;
    share_pay_for_audit(account, !urgent);
    if (urgent || share_held(account, RESOURCE_CONNECTIONS) == 0)
        x->is_charged = share_try(account, RESOURCE_CONNECTIONS, 1);
    else if ((status = share_take(account, RESOURCE_CONNECTIONS, 1, err)) == 0)
        x->is_charged = true;
    if (urgent || !x->is_charged) {
        pacing_begin_briefly(account, x->gone);
        return status;
    }
    if (pacing_begin(account, x->gone, err) < 0)
        return -1;
    x->is_paced = true;
    if (share_held(account, RESOURCE_REQUEST_MEMORY) <= SMALL_BODY)
        return 0;
    return share_take(account, RESOURCE_REQUEST_MEMORY, 0, err);
}

unsigned exchange_status(const struct exchange *x)
{
    return x->status;
}
