#include "vmm/egress/proxy/body_mask.h"

#include <string.h>

#include "vmm/base/memory.h"

/* gRPC, gRPC-Web and Connect start each message with a byte of flags and a 32-bit length. */
#define PREFIX_SIZE 5
#define FLAG_COMPRESSED 0x01U
#define FLAGS_KNOWN 0x83U

/* Object stores send whatever Content-Encoding an object was stored with. These leave a secret as
 * it is, or in a form that is masked. */
static bool is_harmless(const char *coding)
{
    static const char *const labels[] = {
        "identity", "aws-chunked", "chunked", "none",  "null", "binary",   "7bit",  "8bit",
        "base64",   "text",        "plain",   "utf-8", "utf8", "us-ascii", "ascii", "iso-8859-1"};
    bool found = strchr(coding, '/') && !strcasestr(coding, "zip"); /* a media type, by mistake */

    for (size_t i = 0; i < ARRAY_LEN(labels); i++)
        found |= !strcasecmp(coding, labels[i]);
    return found;
}

/* Appends the codings that are left when the harmless ones are taken out. */
static void list_codings(const struct http_message *response, struct buffer *codings)
{
    for (const char *name = NULL; (name = http_next(&response->fields, name));) {
        if (strcasecmp(name, "Content-Encoding") != 0)
            continue;
        SCOPED_FREE char *list = text_copy(http_value(name));
        char *rest = list;
        for (const char *coding; (coding = strsep(&rest, ", \t"));) {
            if (*coding && !is_harmless(coding))
                buffer_printf(codings, "%s%s", codings->size ? "," : "", coding);
        }
    }
}

static bool has_messages(const char *type)
{
    return type && !strcasestr(type, "grpc-web-text") &&
           (!strncasecmp(type, "application/grpc", 16) ||
            !strncasecmp(type, "application/connect+", 20));
}

int body_mask_begin(struct body_mask *mask, const struct http_message *request,
                    const struct http_message *response, struct error *err)
{
    SCOPED_BUFFER struct buffer codings = {0};

    list_codings(response, &codings);
    if (codings.size > 0)
        return inflate_scan_begin(&mask->compressed, codings.data, err);
    /* An object store gives a download whatever type the guest asks for, so that is not enough. */
    mask->has_messages =
        http_is_method(request, "POST") && has_messages(http_field(request, "Content-Type")) &&
        response->status == 200 && has_messages(http_field(response, "Content-Type"));
    mask->message_coding = http_field(response, "grpc-encoding");
    if (!mask->message_coding)
        mask->message_coding = http_field(response, "connect-content-encoding");
    return 0;
}

void body_mask_free(struct body_mask *mask)
{
    scrubber_free(&mask->scrubber);
    inflate_scan_free(&mask->compressed);
    fifo_free(&mask->packed);
}

static void move(struct fifo *from, struct fifo *to, size_t size)
{
    fifo_append(to, fifo_front(from), size);
    fifo_drop(from, size);
}

/* Releases the first `whole` bytes of the scrubber's text, and any more that are settled. */
static void release(struct body_mask *mask, const struct buffer *patterns, size_t whole,
                    struct fifo *out)
{
    const struct fifo *text = &mask->scrubber.text;
    const size_t size = mask->done ? fifo_size(text) : MAX(whole, scrub_settled(patterns, text));

    scrub_release(patterns, &mask->scrubber, size, out);
}

static int begin_message(struct body_mask *mask, struct fifo *in, struct error *err)
{
    const unsigned char *prefix = (const unsigned char *)fifo_front(in);

    if (prefix[0] & ~FLAGS_KNOWN)
        return fail(err, ERROR_UPSTREAM, "the response has a malformed gRPC message");
    for (size_t i = 1; i < PREFIX_SIZE; i++)
        mask->left = mask->left << 8 | prefix[i];
    if ((prefix[0] & FLAG_COMPRESSED) && mask->left > 0 &&
        inflate_scan_begin(&mask->compressed,
                           mask->message_coding ? mask->message_coding : "unnamed", err) < 0)
        return -1;
    move(in, &mask->scrubber.text, PREFIX_SIZE);
    return 0;
}

/* A whole message is never held back, since its receiver may have to answer before more comes. */
static int mask_messages(struct body_mask *mask, const struct buffer *patterns,
                         struct http_message *response, struct fifo *out, struct error *err)
{
    struct fifo *in = &response->body;
    struct fifo *text = &mask->scrubber.text;
    const size_t before = fifo_size(in);
    size_t whole = 0;

    while (!mask->compressed.active && fifo_size(in) >= (mask->left ? 1 : PREFIX_SIZE)) {
        if (mask->left == 0 && begin_message(mask, in, err) < 0)
            return -1;
        const size_t size = mask->compressed.active ? 0 : MIN(mask->left, fifo_size(in));
        move(in, text, size);
        mask->left -= size;
        if (mask->left == 0 || mask->compressed.active)
            whole = fifo_size(text);
    }
    mask->done = response->complete && !mask->compressed.active;
    if (mask->done)
        move(in, text, fifo_size(in));
    release(mask, patterns, whole, out);
    return mask->done || fifo_size(in) < before;
}

static int scan_message(struct body_mask *mask, const struct buffer *patterns,
                        struct http_message *response, struct fifo *out, struct error *err)
{
    const size_t size = MIN(mask->left, fifo_size(&response->body));

    move(&response->body, &mask->packed, size);
    mask->left -= size;
    const int moved = inflate_scan_step(&mask->compressed, patterns, &mask->packed, out, err);
    if (moved != 0 || (mask->left > 0 && !response->complete))
        return moved;
    if (inflate_scan_finish(&mask->compressed, out, err) < 0)
        return -1;
    inflate_scan_free(&mask->compressed);
    mask->compressed = (struct inflate_scan){0};
    return 1;
}

int body_mask_step(struct body_mask *mask, const struct buffer *patterns,
                   struct http_message *response, struct fifo *out, struct error *err)
{
    struct fifo *in = &response->body;

    if (mask->has_messages)
        return (mask->compressed.active ? scan_message : mask_messages)(mask, patterns, response,
                                                                        out, err);
    if (mask->compressed.active) {
        const int moved = inflate_scan_step(&mask->compressed, patterns, in, out, err);
        if (moved != 0 || !response->complete)
            return moved;
        mask->done = true;
        return inflate_scan_finish(&mask->compressed, out, err) < 0 ? -1 : 1;
    }
    mask->done = response->complete;
    if (fifo_size(in) == 0 && !mask->done)
        return 0;
    move(in, &mask->scrubber.text, fifo_size(in));
    release(mask, patterns, 0, out);
    return 1;
}
