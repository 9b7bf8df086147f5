/* The bodies that SigV4 covers. A signature comes before the bytes that it signs, so those are held
 * until they are all here: a whole body, or one chunk of an aws-chunked one. A new signature is as
 * long as the guest's, so no length changes. */
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/proxy/aws_signer.h"

/* The most that one request, and all together, may have held. The largest request that AWS takes
 * with no declared hash is a Lambda function's code, of 70 MB. Small bodies are not counted. */
#define HELD_MAX (80 * MIB)
#define HELD_TOTAL (96 * MIB)
#define HELD_UNCOUNTED (192 * KIB)
#define TRAILER_MAX (8 * KIB)

#define CHUNK_MARK ";chunk-signature="
#define SIZE_DIGITS_MAX 16
#define LINE_REST (strlen(CHUNK_MARK) + AWS_SIGNATURE_LENGTH + 2)
#define TRAILER_MARK "x-amz-trailer-signature:"

static _Atomic size_t held_total;

void aws_signer_uncharge(struct aws_signer *signer)
{
    held_total -= signer->charged;
    signer->charged = 0;
}

static int hold(struct aws_signer *signer, uint64_t size, struct error *err)
{
    if (size > HELD_MAX)
        return fail(err, ERROR_BAD_HTTP,
                    "over 80 MiB would have to be held for one AWS signature: send "
                    "X-Amz-Content-SHA256, or smaller chunks");
    if (size <= HELD_UNCOUNTED || size <= signer->charged)
        return 0;
    const size_t more = size - signer->charged;
    signer->charged = size;
    if (atomic_fetch_add(&held_total, more) + more > HELD_TOTAL)
        return fail(err, ERROR_TOO_LARGE,
                    "over 96 MiB of requests are being held for their AWS signatures: try again");
    return 0;
}

static int malformed(struct error *err)
{
    return fail(err, ERROR_BAD_HTTP, "the aws-chunked body is malformed");
}

/* Signs the next link of the chain, and writes the signature to `place`. */
static void sign_link(struct aws_signer *signer, const char *algorithm, const char *hashes,
                      const char *place)
{
    SCOPED_FREE char *rest = text_format("%s\n%s", signer->signature, hashes);

    aws_signer_sign_text(signer, algorithm, rest);
    memcpy((char *)place, signer->signature, AWS_SIGNATURE_LENGTH);
}

/* A chunk is "SIZE;chunk-signature=SIGNATURE\r\nDATA\r\n". The last has only its first line.
 * Returns its size, or 0 if it is not all here. */
static ssize_t sign_chunk(struct aws_signer *signer, const char *chunk, size_t available,
                          struct error *err)
{
    const size_t line_max = SIZE_DIGITS_MAX + LINE_REST;
    const char *end = memchr(chunk, '\n', MIN(available, line_max));

    if (!end)
        return available < line_max ? 0 : malformed(err);
    const size_t digits = strspn(chunk, "0123456789abcdefABCDEF");
    const size_t line = (size_t)(end + 1 - chunk);
    if (digits == 0 || line != digits + LINE_REST || end[-1] != '\r' ||
        memcmp(chunk + digits, CHUNK_MARK, strlen(CHUNK_MARK)) != 0)
        return malformed(err);
    const uint64_t size = strtoull(chunk, NULL, 16);
    if (hold(signer, size, err) < 0)
        return -1;
    const size_t whole = line + (size ? size + 2 : 0);
    if (available < whole)
        return 0;
    if (memcmp(chunk + whole - 2, "\r\n", 2) != 0)
        return malformed(err);
    SCOPED_FREE char *hashes =
        text_format("%s\n%s", sha256_of("", 0).hex, sha256_of(chunk + line, size).hex);
    sign_link(signer, "AWS4-HMAC-SHA256-PAYLOAD", hashes, chunk + digits + strlen(CHUNK_MARK));
    if (size == 0)
        signer->payload = AWS_PAYLOAD_TRAILER;
    return (ssize_t)whole;
}

/* The trailer is lines of "NAME:VALUE". The last, if there are any, signs the others. */
static int sign_trailer(struct aws_signer *signer, const char *trailer, size_t size,
                        struct error *err)
{
    const char *mark = memmem(trailer, size, TRAILER_MARK, strlen(TRAILER_MARK));
    SCOPED_BUFFER struct buffer lines = {0};

    if (!mark)
        return 0;
    const char *place = mark + strlen(TRAILER_MARK);
    if ((size_t)(trailer + size - place) < AWS_SIGNATURE_LENGTH)
        return malformed(err);
    buffer_append(&lines, "", 0);
    for (const char *at = trailer; at < mark; at++) {
        if (*at != '\r' && (*at != '\n' || (lines.size && lines.data[lines.size - 1] != '\n')))
            buffer_append(&lines, at, 1);
    }
    sign_link(signer, "AWS4-HMAC-SHA256-TRAILER", sha256_of(lines.data, lines.size).hex, place);
    return 0;
}

int aws_signer_pass_body(struct aws_signer *signer, struct http_message *request, size_t *sendable,
                         struct error *err)
{
    const char *body = fifo_front(&request->body);
    const size_t size = fifo_size(&request->body);
    ssize_t signed_size = 1;

    *sendable = size;
    if (signer->payload == AWS_PAYLOAD_DECLARED)
        return 0;
    if (signer->payload == AWS_PAYLOAD_HASHED) {
        *sendable = request->complete ? size : 0;
        return hold(signer, request->length == HTTP_NO_LENGTH ? size : request->length, err);
    }
    for (*sendable = 0; signer->payload == AWS_PAYLOAD_CHUNKS && signed_size > 0;
         *sendable += (size_t)signed_size) {
        if ((signed_size = sign_chunk(signer, body + *sendable, size - *sendable, err)) < 0)
            return -1;
    }
    const size_t rest = size - *sendable;
    if (signer->payload == AWS_PAYLOAD_CHUNKS)
        return request->complete ? malformed(err) : 0;
    if (rest > TRAILER_MAX)
        return malformed(err);
    if (!request->complete)
        return 0;
    *sendable = size;
    return sign_trailer(signer, body + size - rest, rest, err);
}
