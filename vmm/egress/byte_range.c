#include "vmm/egress/byte_range.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Sums of numbers with this many digits cannot overflow. */
#define DIGITS_MAX 18

static bool take_word(const char **text, const char *word)
{
    const bool found = !strncasecmp(*text, word, strlen(word));

    *text += found ? strlen(word) : 0;
    return found;
}

static bool take_number(const char **text, uint64_t *number)
{
    const size_t length = strspn(*text, "0123456789");

    if (length == 0 || length > DIGITS_MAX)
        return false;
    *number = strtoull(*text, NULL, 10);
    *text += length;
    return true;
}

bool byte_range_widen(struct byte_range *range, const char *asked, char wider[BYTE_RANGE_TEXT_SIZE])
{
    const uint64_t margin = range->margin;
    uint64_t first = 0;
    uint64_t last = 0;

    if (!take_word(&asked, "bytes="))
        return false;
    const bool starts = take_number(&asked, &first);
    if (!take_word(&asked, "-"))
        return false;
    const bool ends = take_number(&asked, &last);
    if (*asked || (starts ? ends && last < first : last == 0))
        return false;
    if (!starts) {
        *range = (struct byte_range){margin, .count = last, .from_end = true};
        snprintf(wider, BYTE_RANGE_TEXT_SIZE, "bytes=-%" PRIu64, last + margin);
        return true;
    }
    *range = (struct byte_range){margin, first, .count = ends ? last - first + 1 : 0};
    /* With a precision of 0, a zero prints as nothing. */
    snprintf(wider, BYTE_RANGE_TEXT_SIZE, "bytes=%" PRIu64 "-%.0" PRIu64,
             first - MIN(first, margin), ends ? last + margin : 0);
    return true;
}

bool byte_range_narrow(const struct byte_range *range, const char *sent, struct byte_cut *cut)
{
    uint64_t start;
    uint64_t last;
    uint64_t total = 0;

    if (!take_word(&sent, "bytes ") || !take_number(&sent, &start) || !take_word(&sent, "-") ||
        !take_number(&sent, &last) || !take_word(&sent, "/") || last < start)
        return false;
    const char *total_text = sent;
    if ((!take_word(&sent, "*") && (!take_number(&sent, &total) || total <= last)) || *sent)
        return false;

    const uint64_t end = last + 1;
    const uint64_t first = range->from_end ? end - MIN(end, range->count) : range->first;
    const uint64_t wanted_end = range->count ? first + range->count : UINT64_MAX;
    /* A server may send less than was asked for. The margin is then cut from the end of what it
     * sent. */
    const bool is_all = total == 0 || total == end;
    const uint64_t safe_end = MIN(wanted_end, is_all ? end : end - MIN(end, range->margin));

    if (start > first - MIN(first, range->margin) || (first >= safe_end && !is_all))
        return false;
    *cut = (struct byte_cut){.skip = first - start, .keep = safe_end - MIN(first, safe_end)};
    if (cut->keep == 0)
        snprintf(cut->text, sizeof(cut->text), "bytes */%" PRIu64, end);
    else
        snprintf(cut->text, sizeof(cut->text), "bytes %" PRIu64 "-%" PRIu64 "/%.18s", first,
                 safe_end - 1, total_text);
    return true;
}
