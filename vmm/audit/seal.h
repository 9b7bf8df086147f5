/*
 * A seal is the end of an audit line. It chains the line to the one before:
 *
 *   {"time":"...","event":"...",...,"version":1,"seq":7,"key":"ID","prev":"HEX","hash":"HEX"}
 *
 * "hash" is the SHA-256 of the line's bytes before `,"hash"`, or their HMAC if there is a "key".
 * All that an append needs is in this short ending, however long the line or the log.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"
#include "vmm/base/sha256.h"

#define AUDIT_VERSION 1
#define SEAL_OPENING "{\"time\":\""
#define SEAL_TIME_END (sizeof(SEAL_OPENING "2026-01-31T09:30:00.000Z") - 1)
#define SEAL_EVENT_START (SEAL_TIME_END + sizeof("\",") - 1)
#define SEAL_SIZE_MAX 256
#define SEAL_HASH_DIGITS 64
#define SEAL_KEY_DIGITS 16

struct seal_secret {
    char id[SEAL_KEY_DIGITS + 1]; /* tells keys apart, and says nothing else about them */
    unsigned char block[64];
};

/* All zeros is no key. The key is normally the file's text with surrounding whitespace trimmed
 * (`used`). A log may instead be sealed with the file's exact bytes, less final newlines
 * (`other`). */
struct seal_key {
    struct seal_secret used;
    struct seal_secret other;
};

/* Reads a key file; NULL gives no key. */
MUST_CHECK int seal_key_read(struct seal_key *key, const char *path, struct error *err);
void seal_key_wipe(struct seal_key *key);
#define SCOPED_SEAL_KEY SCOPED(seal_key_wipe)

/* The chain fields of one line. All zeros is the state before the first line. */
struct seal {
    uint64_t version;
    uint64_t sequence;
    char key[SEAL_KEY_DIGITS + 1];
    char previous[SEAL_HASH_DIGITS + 1];
    char hash[SEAL_HASH_DIGITS + 1];
};

/* Appends the line that follows *head to `lines`, and advances *head to it. `members` is JSON text
 * that begins with "event". */
void seal_line(struct buffer *lines, const char *members, size_t size, const struct seal_key *key,
               struct seal *head);

/* Reads the seal at the end of a line that is given without its newline. */
bool seal_parse(const char *line, size_t size, struct seal *seal);
/* Reads the time at the start of a line. */
bool seal_read_time(const char *line, size_t size, int64_t *time);
bool seal_is_event(const char *line, size_t size, const char *event);
/* Whether a whole line has the hash that seal_parse() found in it. */
bool seal_holds(const char *line, size_t size, const struct seal_key *key, const struct seal *seal);
/* Fails unless this release and this key can check and continue the chain. If the seal was made
 * with key->other, that becomes key->used. */
MUST_CHECK int seal_check_usable(const struct seal *seal, struct seal_key *key, struct error *err);
