#include "vmm/egress/proxy/aws_signer.h"

#include <ctype.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/hex.h"
#include "vmm/base/memory.h"

#define ALGORITHM "AWS4-HMAC-SHA256"
#define PAYLOAD_HEADER "X-Amz-Content-SHA256"
#define DATE_LENGTH 8

/* Reads the scope in "Credential=ID/DATE/REGION/SERVICE/aws4_request", and SignedHeaders. */
static bool read_authorization(struct aws_signer *signer, const char *text)
{
    const char *credential = strstr(text, "Credential=");
    const char *headers = strstr(text, "SignedHeaders=");
    int end = 0;

    if (!credential || !headers)
        return false;
    headers += strlen("SignedHeaders=");
    signer->guest_headers = text_format(";%.*s;", (int)strcspn(headers, ", "), headers);
    return sscanf(credential, "%*[^/]/%*[0-9]/%63[A-Za-z0-9._-]/%63[A-Za-z0-9._-]/aws4_request%n",
                  signer->region, signer->service, &end) == 2 &&
           end > 0;
}

static int choose_payload(struct aws_signer *signer, const struct http_message *request,
                          struct error *err)
{
    const char *declared = http_field(request, PAYLOAD_HEADER);

    if (!declared)
        signer->payload = AWS_PAYLOAD_HASHED;
    else if (!strcmp(declared, "STREAMING-" ALGORITHM "-PAYLOAD") ||
             !strcmp(declared, "STREAMING-" ALGORITHM "-PAYLOAD-TRAILER"))
        signer->payload = AWS_PAYLOAD_CHUNKS;
    else if (strstr(declared, "AWS4-"))
        return fail(err, ERROR_BAD_HTTP, "the broker cannot sign this kind of AWS stream");
    return 0;
}

int aws_signer_begin(struct aws_key *key, const struct http_message *request,
                     struct aws_signer **signer, struct error *err)
{
    const char *authorization = http_field(request, "Authorization");

    if (!authorization || strncmp(authorization, "AWS", 3) != 0)
        return 0;
    *signer = memory_new(1, sizeof(**signer));
    (*signer)->key = *key;
    *key = (struct aws_key){0};
    if (strncmp(authorization, ALGORITHM " ", strlen(ALGORITHM " ")) != 0 ||
        !read_authorization(*signer, authorization))
        return fail(err, ERROR_BAD_HTTP,
                    "the AWS signature is not " ALGORITHM ", with a region and a service");
    return choose_payload(*signer, request, err);
}

void aws_signer_free(struct aws_signer **signer)
{
    SCOPED_FREE struct aws_signer *freed = TAKE(*signer);

    if (!freed)
        return;
    aws_signer_uncharge(freed);
    aws_key_free(&freed->key);
    free(freed->guest_headers);
}

static bool is_escape(const char *text, size_t size)
{
    return size >= 3 && *text == '%' && isxdigit((unsigned char)text[1]) &&
           isxdigit((unsigned char)text[2]);
}

static void append_escaped(struct buffer *out, unsigned char byte)
{
    if (isalnum(byte) || (byte && strchr("-._~", byte)))
        buffer_append(out, &byte, 1);
    else
        buffer_printf(out, "%%%02X", byte);
}

/* Decodes the text, and escapes it in AWS's one way. In a query, '+' is a space. */
static void append_recoded(struct buffer *out, const char *text, size_t size, bool is_query)
{
    for (size_t i = 0; i < size; i++) {
        if (is_escape(text + i, size - i)) {
            const char digits[] = {text[i + 1], text[i + 2], '\0'};
            append_escaped(out, (unsigned char)strtoul(digits, NULL, 16));
            i += 2;
        } else {
            append_escaped(out, is_query && text[i] == '+' ? ' ' : (unsigned char)text[i]);
        }
    }
}

/* S3 signs a path as it is. The other services drop empty and dot segments, and escape it a second
 * time. */
static void append_path(struct buffer *out, const char *path, size_t size, const char *service)
{
    const bool is_s3 =
        !strcmp(service, "s3") || !strncmp(service, "s3-", 3) || !strcmp(service, "s3express");
    const size_t root = out->size;

    for (size_t at = 1, length; at <= size; at += length + 1) {
        const char *segment = path + at;
        length = strcspn(segment, "/?");
        const bool is_dots = length <= 2 && !strncmp(segment, "..", length);
        if (is_s3 || !is_dots || (length == 0 && at == size))
            buffer_append(out, "/", 1);
        if (is_s3) {
            append_recoded(out, segment, length, false);
        } else if (!is_dots) {
            for (size_t i = 0; i < length; i++)
                append_escaped(out, (unsigned char)segment[i]);
        } else if (length == 2 && out->size > root) {
            out->size = (size_t)((char *)memrchr(out->data, '/', out->size) - out->data);
        }
    }
    if (out->size == root)
        buffer_append(out, "/", 1);
}

static int by_name_and_value(const void *a, const void *b)
{
    const char *one = *(const char *const *)a;
    const char *other = *(const char *const *)b;
    const int order = strcmp(one, other);

    return order ? order : strcmp(http_value(one), http_value(other));
}

static int by_name_and_place(const void *a, const void *b)
{
    const char *one = *(const char *const *)a;
    const char *other = *(const char *const *)b;
    const int order = strcmp(one, other);

    return order ? order : (one > other) - (one < other);
}

/* The names of a list of fields, sorted, and then a NULL. */
static const char **sort_fields(const struct buffer *fields,
                                int (*compare)(const void *, const void *))
{
    size_t count = 0;

    for (const char *name = NULL; (name = http_next(fields, name));)
        count++;
    const char **names = memory_new(count + 1, sizeof(*names));
    for (size_t i = 0; i < count; i++)
        names[i] = http_next(fields, i ? names[i - 1] : NULL);
    qsort(names, count, sizeof(*names), compare);
    return names;
}

static void append_query(struct buffer *out, const char *query)
{
    SCOPED_BUFFER struct buffer pairs = {0};

    for (size_t length; *query; query += length) {
        query++;
        length = strcspn(query, "&");
        const size_t name = strcspn(query, "=&");
        if (length == 0)
            continue;
        append_recoded(&pairs, query, name, true);
        buffer_append(&pairs, "", 1);
        if (name < length)
            append_recoded(&pairs, query + name + 1, length - name - 1, true);
        buffer_append(&pairs, "", 1);
    }
    SCOPED_FREE const char **names = sort_fields(&pairs, by_name_and_value);
    for (size_t i = 0; names[i]; i++)
        buffer_printf(out, "%s%s=%s", i ? "&" : "", names[i], http_value(names[i]));
}

/* Lists the fields to sign, with names in lower case and each run of blanks as one space. */
static void choose_fields(const struct aws_signer *signer, const struct buffer *fields,
                          struct buffer *chosen)
{
    for (const char *name = NULL; (name = http_next(fields, name));) {
        SCOPED_FREE char *listed = text_format(";%s;", name);
        if (strcasecmp(name, "Host") != 0 && strncasecmp(name, "X-Amz-", 6) != 0 &&
            (!strcasestr(signer->guest_headers, listed) || !strcasecmp(name, "Connection")))
            continue;
        for (const char *at = name; *at; at++)
            buffer_append(chosen, &(char){(char)tolower((unsigned char)*at)}, 1);
        buffer_append(chosen, "", 1);
        for (const char *at = http_value(name); *at; at++) {
            if (!isblank((unsigned char)at[0]) || !isblank((unsigned char)at[1]))
                buffer_append(chosen, isblank((unsigned char)*at) ? " " : at, 1);
        }
        buffer_append(chosen, "", 1);
    }
}

/* Appends a line for each name, and the list of names to `listed`. */
static void append_headers(struct buffer *out, const struct buffer *chosen, struct buffer *listed)
{
    SCOPED_FREE const char **names = sort_fields(chosen, by_name_and_place);

    for (size_t i = 0; names[i]; i++) {
        if (i > 0 && !strcmp(names[i - 1], names[i])) {
            buffer_printf(out, ",%s", http_value(names[i]));
            continue;
        }
        buffer_printf(out, "\n%s:%s", names[i], http_value(names[i]));
        buffer_printf(listed, "%s%s", i ? ";" : "", names[i]);
    }
}

/* `out` may be the key. */
static void authenticate(const void *key, size_t size, const char *text,
                         unsigned char out[SHA256_SIZE])
{
    unsigned char code[SHA256_SIZE];

    memory_require(
        HMAC(EVP_sha256(), key, (int)size, (const unsigned char *)text, strlen(text), code, NULL));
    memcpy(out, code, sizeof(code));
}

/* The time is the host's, so the guest cannot have a request signed for later. */
static void derive_key(struct aws_signer *signer)
{
    const struct calendar_text now = calendar_format(calendar_now());
    const char *at = now.text;
    SCOPED_FREE char *first = text_format("AWS4%s", signer->key.secret);
    unsigned char *key = signer->signing_key;
    char date[DATE_LENGTH + 1];

    snprintf(date, sizeof(date), "%.4s%.2s%.2s", at, at + 5, at + 8);
    snprintf(signer->time, sizeof(signer->time), "%sT%.2s%.2s%.2sZ", date, at + 11, at + 14,
             at + 17);
    snprintf(signer->scope, sizeof(signer->scope), "%s/%s/%s/aws4_request", date, signer->region,
             signer->service);
    authenticate(first, strlen(first), date, key);
    authenticate(key, SHA256_SIZE, signer->region, key);
    authenticate(key, SHA256_SIZE, signer->service, key);
    authenticate(key, SHA256_SIZE, "aws4_request", key);
}

void aws_signer_sign_text(struct aws_signer *signer, const char *algorithm, const char *rest)
{
    SCOPED_FREE char *text =
        text_format("%s\n%s\n%s\n%s", algorithm, signer->time, signer->scope, rest);
    unsigned char code[SHA256_SIZE];

    authenticate(signer->signing_key, SHA256_SIZE, text, code);
    hex_encode(signer->signature, code, sizeof(code));
}

const char *aws_signer_sign(struct aws_signer *signer, struct http_message *request,
                            const struct fifo *body)
{
    const char *target = request->line.data;
    SCOPED_BUFFER struct buffer canonical = {0};
    SCOPED_BUFFER struct buffer chosen = {0};
    SCOPED_BUFFER struct buffer listed = {0};

    derive_key(signer);
    http_remove(&request->fields, "Authorization");
    http_remove(&request->fields, "X-Amz-Security-Token");
    http_set(&request->fields, "X-Amz-Date", signer->time);
    if (signer->key.token)
        http_add(&request->fields, "X-Amz-Security-Token", signer->key.token);

    buffer_printf(&canonical, "%s\n", request->method);
    append_path(&canonical, target, strcspn(target, "?"), signer->service);
    buffer_printf(&canonical, "\n");
    append_query(&canonical, strchrnul(target, '?'));
    choose_fields(signer, &request->fields, &chosen);
    append_headers(&canonical, &chosen, &listed);
    buffer_printf(&canonical, "\n\n%s\n%s", listed.data,
                  aws_signer_needs_body(signer) ? sha256_of(fifo_front(body), fifo_size(body)).hex
                                                : http_field(request, PAYLOAD_HEADER));
    aws_signer_sign_text(signer, ALGORITHM, sha256_of(canonical.data, canonical.size).hex);

    SCOPED_FREE char *authorization =
        text_format(ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s", signer->key.id,
                    signer->scope, listed.data, signer->signature);
    http_add(&request->fields, "Authorization", authorization);
    return signer->signature;
}
