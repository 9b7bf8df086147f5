#include "vmm/egress/scrub.h"

#include <ctype.h>
#include <string.h>

enum spelling {
    SPELLING_PLAIN,
    SPELLING_URL,
    SPELLING_JSON,
    SPELLING_JSON_SLASHES,
    SPELLING_COUNT
};

static int spell(struct buffer *out, const char *secret, enum spelling spelling, struct error *err)
{
    for (const unsigned char *at = (const unsigned char *)secret; *at; at++) {
        int status;
        if (spelling == SPELLING_URL && !isalnum(*at) && !strchr("-._~", *at))
            status = buffer_printf(out, err, "%%%02X", *at);
        else if (spelling >= SPELLING_JSON &&
                 strchr(spelling == SPELLING_JSON ? "\"\\" : "\"\\/", *at))
            status = buffer_printf(out, err, "\\%c", *at);
        else
            status = buffer_append(out, at, 1, err);
        if (status < 0)
            return -1;
    }
    return 0;
}

int scrub_add(struct buffer *patterns, const char *secret, struct error *err)
{
    const size_t length = strlen(secret);

    for (enum spelling each = 0; length >= SCRUB_LENGTH_MIN && each < SPELLING_COUNT; each++) {
        SCOPED_BUFFER struct buffer text = {0};
        if (spell(&text, secret, each, err) < 0)
            return -1;
        if ((each == SPELLING_PLAIN || text.size > length) &&
            buffer_append(patterns, text.data, text.size + 1, err) < 0)
            return -1;
    }
    return 0;
}

/* From the bytes that most secrets are made of, to those that none has. */
static int rarity(unsigned char byte)
{
    if (iscntrl(byte))
        return 3;
    if (byte == ' ')
        return 2;
    return !isalnum(byte) && !strchr("-._~+/=%\\", byte);
}

size_t scrub_reach(const struct buffer *patterns)
{
    size_t reach = 0;

    for (size_t next = 0, length; next < patterns->size; next += length + 1) {
        length = strlen(patterns->data + next);
        reach = MAX(reach, length - 1);
    }
    return reach;
}

bool scrub_finds(const struct buffer *patterns, const struct fifo *text)
{
    for (size_t next = 0, length; next < patterns->size; next += length + 1) {
        length = strlen(patterns->data + next);
        if (memmem(fifo_front(text), fifo_size(text), patterns->data + next, length))
            return true;
    }
    return false;
}

size_t scrub_settled(const struct buffer *patterns, const struct fifo *text)
{
    const size_t reach = scrub_reach(patterns);
    const size_t size = fifo_size(text);
    size_t settled = size;
    int rarest = 0;

    for (size_t i = 0; i < patterns->size; i++) {
        if (patterns->data[i])
            rarest = MAX(rarest, rarity((unsigned char)patterns->data[i]));
    }
    while (settled > 0 && size - settled < reach &&
           rarity((unsigned char)fifo_front(text)[settled - 1]) <= rarest)
        settled--;
    return settled;
}

void scrubber_free(struct scrubber *scrubber)
{
    fifo_free(&scrubber->text);
}

/* `copy` has the first `size` bytes of `text`. Masks in it each match that starts there, including
 * those that overlap. Returns where the last one ends, which may be past `size`. */
static size_t mask_matches(const char *pattern, const struct fifo *text, char *copy, size_t size)
{
    const char *data = fifo_front(text);
    const size_t length = strlen(pattern);
    const size_t searched = MIN(fifo_size(text), size + length - 1);
    size_t end = 0;

    for (const char *at = data; (at = memmem(at, searched - (size_t)(at - data), pattern, length));
         at++) {
        const size_t start = (size_t)(at - data);
        end = start + length;
        memset(copy + start, '*', MIN(end, size) - start);
    }
    return end;
}

int scrub_release(const struct buffer *patterns, struct scrubber *scrubber, size_t size,
                  struct fifo *out, struct error *err)
{
    char *copy = fifo_reserve(out, size, err);
    size_t covered = scrubber->covered;

    if (!copy)
        return -1;
    memcpy(copy, fifo_front(&scrubber->text), size);
    memset(copy, '*', MIN(covered, size));
    for (size_t next = 0; next < patterns->size; next += strlen(patterns->data + next) + 1) {
        const size_t end = mask_matches(patterns->data + next, &scrubber->text, copy, size);
        covered = MAX(covered, end);
    }
    fifo_commit(out, size);
    fifo_drop(&scrubber->text, size);
    scrubber->covered = covered - MIN(covered, size);
    return 0;
}
