#include "vmm/mcp/portable_pattern.h"

#include <string.h>

#define DIGITS "0123456789"
/* With the u flag, no other punctuation may be escaped. */
#define PLAIN_ESCAPES "^$\\.*+?()[]{}|/nrt"
/* Python's are wider than ours, so they may not be negated. */
#define SET_ESCAPES "dw"

static bool is_escape_of(const char *at, const char *letters)
{
    return at[0] == '\\' && at[1] && strchr(letters, at[1]);
}

/* These return what follows the thing at `at`, or NULL if that is not portable. */

static const char *skip_class(const char *at)
{
    const bool is_negated = at[1] == '^';
    const char *first = at + 1 + is_negated;

    for (at = first; *at != ']'; at += *at == '\\' ? 2 : 1) {
        const bool is_set = is_escape_of(at, SET_ESCAPES);
        const bool ends_range = at > first + 1 && at[-1] == '-';

        if (!*at || *at == '[' || (*at == '\\' && !is_set && !is_escape_of(at, PLAIN_ESCAPES "-")))
            return NULL;
        if (is_set && (is_negated || ends_range || (at[2] == '-' && at[3] != ']')))
            return NULL;
    }
    return at > first ? at + 1 : NULL;
}

static const char *skip_count(const char *at)
{
    const size_t digits = strspn(++at, DIGITS);

    at += digits;
    if (*at == ',')
        at += 1 + strspn(at + 1, DIGITS);
    return digits > 0 && *at == '}' ? at + 1 : NULL;
}

static const char *skip_term(const char *at)
{
    switch (*at) {
    case '\\':
        return is_escape_of(at, PLAIN_ESCAPES SET_ESCAPES) ? at + 2 : NULL;
    case '[':
        return skip_class(at);
    case '{':
        return skip_count(at);
    case '(':
        return at[1] != '?' || at[2] == ':' ? at + 1 : NULL;
    case ']':
    case '}':
        return NULL;
    case '^':
    case '$':
        return at[1] && strchr("*+?{", at[1]) ? NULL : at + 1;
    default:
        return at + 1;
    }
}

bool pattern_is_portable(const char *pattern)
{
    while (pattern && *pattern)
        pattern = skip_term(pattern);
    return pattern;
}
