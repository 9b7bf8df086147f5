#include "vmm/base/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/clock.h"

#define SIZE_LIMIT (UINT64_C(1) << 60)
#define DURATION_LIMIT ((uint64_t)SECOND * 86400 * 36525)

struct unit {
    const char *name;
    uint64_t amount;
};

/* Largest first. Each ends with the unit of a bare number. */
static const struct unit sizes[] = {{"T", GIB * 1024}, {"G", GIB}, {"M", MIB}, {"K", KIB}, {"", 1}};
static const struct unit durations[] = {{"d", 86400 * SECOND}, {"h", 3600 * SECOND},
                                        {"m", 60 * SECOND},    {"s", SECOND},
                                        {"ms", MILLISECOND},   {"", SECOND}};

/* A number and the word after it. */
struct term {
    double number;
    char word[4];
};

static const char *skip_spaces(const char *at)
{
    return at + strspn(at, " \t");
}

static bool read_term(const char **text, struct term *term)
{
    const char *at = skip_spaces(*text);
    double digits = 0;
    double divisor = 1;
    size_t count = 0;
    size_t letters = 0;

    for (; isdigit((unsigned char)*at); count++)
        digits = digits * 10 + (*at++ - '0');
    if (*at == '.') {
        for (at++; isdigit((unsigned char)*at); count++) {
            digits = digits * 10 + (*at++ - '0');
            divisor *= 10;
        }
    }
    for (at = skip_spaces(at); isalpha((unsigned char)*at) && letters < sizeof(term->word) - 1;)
        term->word[letters++] = (char)tolower((unsigned char)*at++);
    term->word[letters] = '\0';
    term->number = digits / divisor;
    *text = skip_spaces(at);
    return count > 0 && count <= 30;
}

/* The term in the smallest unit; negative if its word is not a unit. */
static double term_value(const struct term *term, const struct unit *units, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!strcasecmp(term->word, units[i].name))
            return term->number * (double)units[i].amount;
    }
    return -1;
}

int units_parse_size(const char *text, uint64_t *bytes, struct error *err)
{
    const char *at = text;
    struct term term;
    double total = -1;

    if (read_term(&at, &term) && !*at) {
        if (!strcmp(term.word, "b"))
            term.word[0] = '\0';
        else if (*term.word && (!strcmp(term.word + 1, "b") || !strcmp(term.word + 1, "ib")))
            term.word[1] = '\0';
        total = term_value(&term, sizes, ARRAY_LEN(sizes));
    }
    if (total < 0)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a size such as 512M or 2G", text);
    if (total > (double)SIZE_LIMIT)
        return fail(err, ERROR_BAD_USAGE, "the size '%s' is too large", text);
    *bytes = (uint64_t)total;
    return 0;
}

int units_parse_duration(const char *text, int64_t *nanoseconds, struct error *err)
{
    const char *at = text;
    double total = 0;

    for (bool first = true; first || *at; first = false) {
        struct term term;
        /* A number with no unit must be the only term: "1m30" is probably a mistake. */
        bool valid = read_term(&at, &term) && (*term.word || (first && !*at));
        double amount = valid ? term_value(&term, durations, ARRAY_LEN(durations)) : -1;
        if (amount < 0)
            return fail(err, ERROR_BAD_USAGE, "'%s' is not a duration such as 500ms, 90s, 5m or 1h",
                        text);
        total += amount;
    }
    if (total > (double)DURATION_LIMIT)
        return fail(err, ERROR_BAD_USAGE, "the duration '%s' is over 100 years", text);
    *nanoseconds = (int64_t)total + (total - (double)(int64_t)total >= 0.5);
    return 0;
}

static bool format_whole(struct units_text *out, uint64_t value, const struct unit *unit)
{
    for (; *unit->name; unit++) {
        if (value > 0 && value % unit->amount == 0) {
            snprintf(out->text, sizeof(out->text), "%" PRIu64 "%s", value / unit->amount,
                     unit->name);
            return true;
        }
    }
    return false;
}

struct units_text units_format_size(uint64_t bytes)
{
    struct units_text out;

    if (!format_whole(&out, bytes, sizes))
        snprintf(out.text, sizeof(out.text), "%" PRIu64 "B", bytes);
    return out;
}

struct units_text units_format_duration(int64_t nanoseconds)
{
    struct units_text out;

    if (!format_whole(&out, (uint64_t)nanoseconds, durations))
        snprintf(out.text, sizeof(out.text), "%.6fs", (double)nanoseconds / (double)SECOND);
    return out;
}
