/*
 * What reads a guest's request, or an upstream's response, beside a secret. A token goes in none of
 * the headers that servers store. An AWS key's secret is never sent, and a signed body keeps its
 * length. No body that is let through holds the token.
 */
#include "tests/fuzz/fuzz.h"
#include "vmm/egress/proxy/aws_signer.h"
#include "vmm/egress/proxy/body_mask.h"
#include "vmm/egress/proxy/placeholder.h"

#define TOKEN "the-real-token"
#define KEY                                                                                        \
    "{\"AccessKeyId\": \"AKID\", \"SecretAccessKey\": \"" TOKEN "\", \"SessionToken\": \"SESS\"}"
#define ZEROS "0000000000000000000000000000000000000000000000000000000000000000"

enum job {
    JOB_PLACEHOLDER,
    JOB_SIGN,
    JOB_MASK,
    JOB_KEY,
    JOB_COUNT
};

static bool holds_token(const void *data, size_t size)
{
    return size > 0 && memmem(data, size, TOKEN, strlen(TOKEN));
}

static bool replace(struct http_message *request)
{
    SCOPED_JSON json_object *secret = json_tokener_parse("{'placeholder': 'HOLD'}");
    SCOPED_BUFFER struct buffer patterns = {0};

    if (holds_token(request->fields.data, request->fields.size))
        return false;
    placeholder_replace(secret, TOKEN, &request->fields, &patterns);
    for (const char *name = NULL; (name = http_next(&request->fields, name));) {
        if (strstr(http_value(name), TOKEN))
            require(!strcasestr(name, "-meta-") && !strcasestr(name, "-idempotency-") &&
                    strncasecmp(name, "Idempotency", 11) != 0 &&
                    strcasecmp(name, "User-Agent") != 0 && strcasecmp(name, "Cookie") != 0);
    }
    require(holds_token(request->fields.data, request->fields.size) || patterns.size > 0);
    return true;
}

/* Moves a piece of `whole` to the message's body, as if it had just arrived. */
static void arrive(struct fifo *whole, size_t piece, struct http_message *message)
{
    const size_t size = MIN(piece, fifo_size(whole));

    fifo_append(&message->body, fifo_front(whole), size);
    fifo_drop(whole, size);
    message->complete = fifo_size(whole) == 0;
}

static bool sign(struct http_message *request, struct fifo *whole, size_t piece)
{
    SCOPED(aws_key_free) struct aws_key key = {0};
    SCOPED(aws_signer_free) struct aws_signer *signer = NULL;
    struct error err = {0};
    size_t left = fifo_size(whole);

    require(aws_key_parse(KEY, strlen(KEY), &key, &err) == 0);
    if (*request->line.data != '/' || holds_token(request->fields.data, request->fields.size))
        return false;
    if (aws_signer_begin(&key, request, &signer, &err) < 0)
        return refused(&err, ERROR_BAD_HTTP);
    if (!signer)
        return false;
    http_set(&request->fields, "Host", "aws.test");
    require(strlen(aws_signer_sign(signer, request, whole)) == AWS_SIGNATURE_LENGTH);
    require(http_count(request, "Authorization") == 1 &&
            !holds_token(request->fields.data, request->fields.size));
    do {
        size_t sendable;
        arrive(whole, piece, request);
        if (aws_signer_pass_body(signer, request, &sendable, &err) < 0)
            return refused(&err, ERROR_BAD_HTTP);
        require(sendable <= fifo_size(&request->body));
        fifo_drop(&request->body, sendable);
        left -= sendable;
    } while (!request->complete);
    require(left == 0);
    return true;
}

static bool mask(struct http_message *response, struct fifo *whole, size_t piece)
{
    SCOPED(body_mask_free) struct body_mask body = {0};
    SCOPED_BUFFER struct buffer patterns = {0};
    SCOPED(fifo_free) struct fifo out = {0};
    struct error err = {0};
    const size_t size = fifo_size(whole);
    SCOPED_HTTP struct http_message request = {.method = "POST", .has_head = true};

    http_add(&request.fields, "Content-Type", "application/grpc");
    int status = body_mask_begin(&body, &request, response, &err);
    scrub_add(&patterns, TOKEN);
    while (status >= 0 && !body.done) {
        if (status == 0) {
            require(!response->complete);
            arrive(whole, piece, response);
        }
        status = body_mask_step(&body, &patterns, response, &out, &err);
    }
    require(!holds_token(fifo_front(&out), fifo_size(&out)));
    require(status < 0 || fifo_size(&out) == size);
    return status >= 0 || refused(&err, ERROR_UPSTREAM);
}

static bool read_key(struct input text)
{
    SCOPED_BUFFER struct buffer line = {0};
    SCOPED(aws_key_free) struct aws_key key = {0};
    struct error err = {0};
    int64_t expiry;

    buffer_append(&line, text.data, text.size);
    if (aws_key_compact(&line, false, &expiry, &err) < 0)
        return refused(&err, ERROR_HOST_ERROR);
    require(!strpbrk(line.data, "\r\n") && aws_key_parse(line.data, line.size, &key, &err) == 0);
    return true;
}

/* A head, and then a body with no framing of HTTP's. */
bool fuzz_one(struct input *input)
{
    const enum job job = take8(input) % JOB_COUNT;
    const size_t piece = take8(input) + 1U;
    const uint8_t *end = memmem(input->data, input->size, "\r\n\r\n", 4);
    SCOPED(fifo_free) struct fifo in = {0};
    SCOPED_HTTP struct http_message message;
    struct error err;

    http_begin(&message, job == JOB_MASK ? HTTP_RESPONSE : HTTP_REQUEST);
    if (job == JOB_KEY)
        return read_key(*input);
    const struct input head = take_bytes(input, end ? (size_t)(end + 4 - input->data) : 0);
    fifo_append(&in, head.data, head.size);
    if (http_feed(&message, &in, false, &err) < 0 || !message.has_head ||
        fifo_size(&in) + fifo_size(&message.body) > 0)
        return false;
    fifo_append(&in, input->data, input->size);
    message.complete = false;
    if (job == JOB_PLACEHOLDER)
        return replace(&message);
    return job == JOB_SIGN ? sign(&message, &in, piece) : mask(&message, &in, piece);
}

#define SEED(job, text)                                                                            \
    (seed_bytes((uint8_t[]){job, 6}, 2), seed_bytes(text, sizeof(text) - 1), seed_end())
#define SIGNED                                                                                     \
    "PUT /a/../%zz//?b=+&a&a=%2f HTTP/1.1\r\nA:  b  c\r\nA: d\r\nAuthorization: AWS4-HMAC-SHA256 " \
    "Credential=HOLD/20260101/here/"

void fuzz_seed(void)
{
    SEED(JOB_PLACEHOLDER,
         "GET / HTTP/1.1\r\nAuthorization: Basic Ym90OkhPTEQ=\r\nXi-Api-Key: HOLD\r\n"
         "X-Amz-Meta-Key: HOLD\r\nIdempotency-Key: HOLD\r\nCookie: HOLD\r\n\r\n");
    SEED(JOB_SIGN, SIGNED "sts/aws4_request, SignedHeaders=a;host, Signature=0\r\n\r\nbody");
    SEED(JOB_SIGN, SIGNED "s3/aws4_request,SignedHeaders=a\r\nX-Amz-Content-SHA256: "
                          "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER\r\n\r\n"
                          "2;chunk-signature=" ZEROS "\r\nab\r\n0;chunk-signature=" ZEROS "\r\n"
                          "a:b\r\nx-amz-trailer-signature:" ZEROS "\r\n\r\n");
    SEED(JOB_MASK, "HTTP/1.1 200 OK\r\nContent-Encoding: aws-chunked\r\n\r\n<" TOKEN ">");
    /* The second message is an empty text under deflate. */
    SEED(JOB_MASK,
         "HTTP/1.1 200 OK\r\nContent-Type: application/grpc\r\ngrpc-encoding: deflate\r\n\r\n"
         "\0\0\0\0\16" TOKEN "\1\0\0\0\10\170\234\3\0\0\0\0\1");
    SEED(JOB_KEY, KEY);
}
