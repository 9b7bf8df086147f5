#include "vmm/base/suggest.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "vmm/base/macros.h"

#define WORD_MAX 128
/* The edit distance may be 1 for a word of up to this length, and 2 for a longer one. */
#define SHORT_WORD 4
/* A prefix of at least this length also matches, but ranks below any match by edit distance. */
#define PREFIX_MIN 3
#define PREFIX_DISTANCE 3

static bool same(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* How many letters must be added, dropped, changed, or swapped with a neighbour. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t rows[3][WORD_MAX + 1] = {0};

    for (size_t i = 0; i <= a_length; i++) {
        size_t *row = rows[i % 3];
        const size_t *above = rows[(i + 2) % 3];
        const size_t *two_above = rows[(i + 1) % 3];

        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                row[j] = i + j;
                continue;
            }
            row[j] = MIN(MIN(above[j], row[j - 1]) + 1, above[j - 1] + !same(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same(a[i - 1], b[j - 2]) && same(a[i - 2], b[j - 1]))
                row[j] = MIN(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

void suggestion_offer(struct suggestion *suggestion, const char *known)
{
    const size_t dashes = MIN(strspn(suggestion->given, "-"), suggestion->length);
    const char *given = suggestion->given + dashes;
    const size_t length = suggestion->length - dashes;
    const char *word = known + strspn(known, "-");
    const size_t word_length = strlen(word);

    if (length > WORD_MAX || word_length > WORD_MAX)
        return;
    size_t distance = edit_distance(given, length, word, word_length);
    if (distance > (length > SHORT_WORD ? 2U : 1U) || distance >= length) {
        /* A long prefix may differ in its last letter: "approve" matches "approvals". */
        const size_t start = length > SHORT_WORD ? length - 1 : length;

        if (start < PREFIX_MIN || strncasecmp(given, word, start) != 0)
            return;
        distance = PREFIX_DISTANCE;
    }
    if (!suggestion->best || distance < suggestion->distance) {
        suggestion->best = known;
        suggestion->distance = distance;
    }
}
