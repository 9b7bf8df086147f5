#include "vmm/audit/seal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/pasted.h"

#define KEY_SIZE_MIN 16
#define KEY_SIZE_MAX 4096
#define HASH_MEMBER ",\"hash\":\""
#define VERSION_MEMBER ",\"version\":"

/* HMAC (RFC 2104). It is written here because OpenSSL's needs EVP, which is slow to start. */
static struct sha256_digest hmac(const struct seal_secret *key, const void *data, size_t size)
{
    struct sha256_digest digest = {0};

    for (int outer = 0; outer <= 1; outer++) {
        unsigned char pad[sizeof(key->block)];
        struct sha256 hash;

        for (size_t i = 0; i < sizeof(pad); i++)
            pad[i] = key->block[i] ^ (outer ? 0x5c : 0x36);
        sha256_begin(&hash);
        sha256_add(&hash, pad, sizeof(pad));
        sha256_add(&hash, outer ? digest.bytes : data, outer ? sizeof(digest.bytes) : size);
        digest = sha256_end(&hash);
        explicit_bzero(pad, sizeof(pad));
    }
    return digest;
}

static struct sha256_digest hash_of(const struct seal_key *key, const void *data, size_t size)
{
    return *key->used.id ? hmac(&key->used, data, size) : sha256_of(data, size);
}

static void set_secret(struct seal_secret *secret, const char *data, size_t size)
{
    static const char label[] = "mayfly audit key";

    if (size > sizeof(secret->block))
        memcpy(secret->block, sha256_of(data, size).bytes, SHA256_SIZE);
    else
        memcpy(secret->block, data, size);
    memcpy(secret->id, hmac(secret, label, strlen(label)).hex, SEAL_KEY_DIGITS);
}

int seal_key_read(struct seal_key *key, const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer file = {0};

    *key = (struct seal_key){0};
    if (!path)
        return 0;
    if (buffer_read_file(&file, path, KEY_SIZE_MAX, err) < 0)
        return fail_within(err, "the audit key");
    size_t size = file.size;
    while (size > 0 && (file.data[size - 1] == '\n' || file.data[size - 1] == '\r'))
        size--;
    if (size < KEY_SIZE_MIN)
        return fail(err, ERROR_BAD_USAGE,
                    "the audit key in %s is under %d bytes: make one with 'openssl rand -hex 32'",
                    path, KEY_SIZE_MIN);
    set_secret(&key->other, file.data, size);
    size = pasted_clean(file.data, file.size);
    /* A binary key may begin or end with whitespace bytes, and be too short once trimmed. */
    if (size < KEY_SIZE_MIN)
        key->used = key->other;
    else
        set_secret(&key->used, file.data, size);
    explicit_bzero(file.data, file.size);
    return 0;
}

void seal_key_wipe(struct seal_key *key)
{
    explicit_bzero(key, sizeof(*key));
}

void seal_line(struct buffer *lines, const char *members, size_t size, const struct seal_key *key,
               struct seal *head)
{
    struct seal seal = {.version = AUDIT_VERSION, .sequence = head->sequence + 1};
    size_t start = lines->size;

    memcpy(seal.key, key->used.id, sizeof(seal.key));
    memcpy(seal.previous, head->hash, sizeof(seal.previous));
    if (head->sequence == 0)
        memset(seal.previous, '0', SEAL_HASH_DIGITS);
    buffer_printf(lines, SEAL_OPENING "%s\",", calendar_format(calendar_now()).text);
    buffer_append(lines, members, size);
    buffer_printf(lines, VERSION_MEMBER "%d,\"seq\":%" PRIu64 "%s%s%s,\"prev\":\"%s\"",
                  AUDIT_VERSION, seal.sequence, *seal.key ? ",\"key\":\"" : "", seal.key,
                  *seal.key ? "\"" : "", seal.previous);
    memcpy(seal.hash, hash_of(key, lines->data + start, lines->size - start).hex,
           sizeof(seal.hash));
    *head = seal;
    buffer_printf(lines, HASH_MEMBER "%s\"}\n", seal.hash);
}

static bool take_number(const char **at, const char *before, uint64_t *number)
{
    if (strncmp(*at, before, strlen(before)) != 0)
        return false;
    const char *digits = *at + strlen(before);
    size_t count = strspn(digits, "0123456789");
    *number = strtoull(digits, NULL, 10);
    *at = digits + count;
    return count <= 18 && *number > 0;
}

static bool take_hex(const char **at, const char *before, char *hex, size_t count)
{
    if (strncmp(*at, before, strlen(before)) != 0)
        return false;
    const char *digits = *at + strlen(before);
    if (strspn(digits, "0123456789abcdef") != count || digits[count] != '"')
        return false;
    memcpy(hex, digits, count);
    *at = digits + count + 1;
    return true;
}

bool seal_parse(const char *line, size_t size, struct seal *seal)
{
    char ending[SEAL_SIZE_MAX + 1] = "";
    size_t length = MIN(size, SEAL_SIZE_MAX);
    const char *at = NULL;

    memcpy(ending, line + size - length, length);
    for (const char *found = ending; (found = strstr(found, VERSION_MEMBER)); found++)
        at = found;
    *seal = (struct seal){0};
    if (!at || !take_number(&at, VERSION_MEMBER, &seal->version) ||
        !take_number(&at, ",\"seq\":", &seal->sequence))
        return false;
    take_hex(&at, ",\"key\":\"", seal->key, SEAL_KEY_DIGITS);
    return take_hex(&at, ",\"prev\":\"", seal->previous, SEAL_HASH_DIGITS) &&
           take_hex(&at, HASH_MEMBER, seal->hash, SEAL_HASH_DIGITS) && *at == '}' &&
           at + 1 == ending + length;
}

bool seal_read_time(const char *line, size_t size, int64_t *time)
{
    char opening[SEAL_TIME_END + 1] = "";

    memcpy(opening, line, MIN(size, SEAL_TIME_END));
    return calendar_parse(opening + strlen(SEAL_OPENING), time);
}

bool seal_is_event(const char *line, size_t size, const char *event)
{
    char member[32];
    size_t length = (size_t)snprintf(member, sizeof(member), "\"event\":\"%s\",", event);

    return size > SEAL_EVENT_START && !strncmp(line + SEAL_EVENT_START, member, length);
}

bool seal_holds(const char *line, size_t size, const struct seal_key *key, const struct seal *seal)
{
    size_t hashed = size - strlen(HASH_MEMBER "\"}") - SEAL_HASH_DIGITS;

    return !strcmp(hash_of(key, line, hashed).hex, seal->hash);
}

int seal_check_usable(const struct seal *seal, struct seal_key *key, struct error *err)
{
    if (seal->version != AUDIT_VERSION)
        return fail(err, ERROR_AUDIT_ERROR,
                    "it has format version %" PRIu64 ", and this mayfly knows %d", seal->version,
                    AUDIT_VERSION);
    if (!strcmp(seal->key, key->other.id))
        key->used = key->other;
    if (!strcmp(seal->key, key->used.id))
        return 0;
    if (!*key->used.id)
        return fail(err, ERROR_AUDIT_ERROR, "it is keyed: name the key file with --audit-key");
    return fail(err, ERROR_AUDIT_ERROR,
                "it was written with %s key, and a log keeps one key for life",
                *seal->key ? "another" : "no");
}
