#include "vmm/egress/scrub.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"

/* A pattern may end in a run of one of these, which no secret holds. Each matches one more byte, as
 * long as they are bytes of a token, or of a word. See rarity() and word_rarity(). */
#define ANY_OF_TOKEN "\n"
#define ANY_OF_WORD "\r"

enum encoding {
    ENCODING_PLAIN,
    ENCODING_URL,
    ENCODING_JSON,
    ENCODING_JSON_SLASHES,
    ENCODING_COUNT
};

static void encode(struct buffer *out, const char *secret, enum encoding encoding)
{
    for (const unsigned char *at = (const unsigned char *)secret; *at; at++) {
        if (encoding == ENCODING_URL && !isalnum(*at) && !strchr("-._~", *at))
            buffer_printf(out, "%%%02X", *at);
        else if (encoding >= ENCODING_JSON &&
                 strchr(encoding == ENCODING_JSON ? "\"\\" : "\"\\/", *at))
            buffer_printf(out, "\\%c", *at);
        else
            buffer_append(out, at, 1);
    }
}

void scrub_add(struct buffer *patterns, const char *secret)
{
    const size_t length = strlen(secret);

    for (enum encoding each = 0; length >= SCRUB_LENGTH_MIN && each < ENCODING_COUNT; each++) {
        SCOPED_BUFFER struct buffer text = {0};
        encode(&text, secret, each);
        if (each == ENCODING_PLAIN || text.size > length)
            buffer_append(patterns, text.data, text.size + 1);
    }
}

/* Base64 spells the secret in three ways, according to how many bytes come before it. The first
 * and last digits are left out where they also depend on the secret's neighbours. */
void scrub_add_base64(struct buffer *patterns, const char *secret)
{
    for (size_t before = 0; before < 3; before++) {
        SCOPED_FREE char *shifted = text_format("%*s%s", (int)before, "", secret);
        SCOPED_BUFFER struct buffer usual = {0};
        SCOPED_BUFFER struct buffer for_urls = {0};
        const size_t first = (8 * before + 5) / 6;
        const size_t end = 8 * strlen(shifted) / 6;

        if (end < first + SCRUB_LENGTH_MIN)
            continue;
        base64_append(&usual, shifted, strlen(shifted));
        base64url_append(&for_urls, shifted, strlen(shifted));
        usual.data[end] = for_urls.data[end] = '\0';
        buffer_append(patterns, usual.data + first, end - first + 1);
        if (strcmp(usual.data + first, for_urls.data + first) != 0)
            buffer_append(patterns, for_urls.data + first, end - first + 1);
    }
}

/* Ranks a byte by how unlikely it is in a secret: 0 for letters, digits and token punctuation, up
 * to 3 for control characters. */
static int rarity(unsigned char byte)
{
    if (iscntrl(byte))
        return 3;
    if (byte == ' ')
        return 2;
    return !isalnum(byte) && !strchr("-._~+/=%\\", byte);
}

void scrub_add_start(struct buffer *patterns, const char *text, size_t start)
{
    SCOPED_FREE char *first = text_format("%.*s", (int)start, text);

    for (enum encoding each = 0; start < strlen(text) && each < ENCODING_COUNT; each++) {
        SCOPED_BUFFER struct buffer pattern = {0};
        SCOPED_BUFFER struct buffer whole = {0};

        encode(&pattern, first, each);
        encode(&whole, text, each);
        bool is_token = true;
        for (size_t i = pattern.size; i < whole.size; i++)
            is_token = is_token && rarity((unsigned char)whole.data[i]) == 0;
        while (pattern.size < whole.size)
            buffer_append(&pattern, is_token ? ANY_OF_TOKEN : ANY_OF_WORD, 1);
        if (each == ENCODING_PLAIN || whole.size > strlen(text))
            buffer_append(patterns, pattern.data, pattern.size + 1);
    }
}

/* The length of a pattern without its wildcards. */
static size_t literal_length(const char *pattern)
{
    return 1 + strcspn(pattern + 1, ANY_OF_TOKEN ANY_OF_WORD);
}

/* The highest rarity in the patterns. A word is a run of bytes that are no rarer. */
static int word_rarity(const struct buffer *patterns)
{
    int rarest = 0;

    for (size_t i = 0; i < patterns->size; i++) {
        if (patterns->data[i] && patterns->data[i] != *ANY_OF_TOKEN &&
            patterns->data[i] != *ANY_OF_WORD)
            rarest = MAX(rarest, rarity((unsigned char)patterns->data[i]));
    }
    return rarest;
}

size_t scrub_margin(const struct buffer *patterns)
{
    size_t margin = 0;

    for (size_t next = 0, length; next < patterns->size; next += length + 1) {
        length = strlen(patterns->data + next);
        margin = MAX(margin, length - 1);
    }
    return margin;
}

bool scrub_finds(const struct buffer *patterns, const struct fifo *text)
{
    for (size_t next = 0; next < patterns->size; next += strlen(patterns->data + next) + 1) {
        const char *pattern = patterns->data + next;
        if (memmem(fifo_front(text), fifo_size(text), pattern, literal_length(pattern)))
            return true;
    }
    return false;
}

size_t scrub_settled(const struct buffer *patterns, const struct fifo *text)
{
    const size_t margin = scrub_margin(patterns);
    const size_t size = fifo_size(text);
    const int rarest = word_rarity(patterns);
    size_t releasable = size;

    while (releasable > 0 && size - releasable < margin &&
           rarity((unsigned char)fifo_front(text)[releasable - 1]) <= rarest)
        releasable--;
    return releasable;
}

void scrubber_free(struct scrubber *scrubber)
{
    fifo_free(&scrubber->text);
}

/* `copy` holds the first `size` bytes of `text`. Masks in `copy` each match that starts in those
 * bytes, including overlapping ones. Returns where the last match ends, which may be past
 * `size`. */
static size_t mask_matches(const char *pattern, int rarest, const struct fifo *text, char *copy,
                           size_t size)
{
    const char *data = fifo_front(text);
    const size_t length = literal_length(pattern);
    const size_t longest = strlen(pattern);
    const int allowed = pattern[length] == *ANY_OF_WORD ? rarest : 0;
    const size_t searched = MIN(fifo_size(text), size + length - 1);
    size_t end = 0;

    for (const char *at = data; (at = memmem(at, searched - (size_t)(at - data), pattern, length));
         at++) {
        const size_t start = (size_t)(at - data);
        const size_t limit = MIN(start + longest, fifo_size(text));
        end = MAX(end, start + length);
        while (end < limit && rarity((unsigned char)data[end]) <= allowed)
            end++;
        memset(copy + start, '*', MIN(end, size) - start);
    }
    return end;
}

void scrub_release(const struct buffer *patterns, struct scrubber *scrubber, size_t size,
                   struct fifo *out)
{
    char *copy = fifo_reserve(out, size);
    const int rarest = word_rarity(patterns);
    size_t covered = scrubber->covered;

    memcpy(copy, fifo_front(&scrubber->text), size);
    memset(copy, '*', MIN(covered, size));
    for (size_t next = 0; next < patterns->size; next += strlen(patterns->data + next) + 1) {
        const size_t end = mask_matches(patterns->data + next, rarest, &scrubber->text, copy, size);
        covered = MAX(covered, end);
    }
    fifo_commit(out, size);
    fifo_drop(&scrubber->text, size);
    scrubber->covered = covered - MIN(covered, size);
}

void scrub_whole(const struct buffer *patterns, struct buffer *text)
{
    SCOPED(scrubber_free) struct scrubber scrubber = {0};
    SCOPED(fifo_free) struct fifo masked = {0};

    if (text->size == 0 || patterns->size == 0)
        return;
    fifo_append(&scrubber.text, text->data, text->size);
    scrub_release(patterns, &scrubber, text->size, &masked);
    memcpy(text->data, fifo_front(&masked), text->size);
}
