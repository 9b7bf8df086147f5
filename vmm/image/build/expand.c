#include "vmm/image/build/expand.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/base/units.h"

/* Stands for any variable's value while only the syntax is checked. */
#define UNKNOWN "\1"
#define NO_MATCH SIZE_MAX

struct scan {
    const struct expander *expander;
    const char *at;
    unsigned depth;
    bool is_document;
    bool is_pattern; /* a wildcard that is quoted or escaped gets a backslash before it */
    bool is_unused;  /* within a default that does not apply, so ${NAME?} must not fail */
};

int expand_charge(const struct expander *expander, uint64_t steps, struct error *err)
{
    *expander->steps += steps;
    if (*expander->steps > EXPANSION_STEPS_MAX)
        return fail(err, ERROR_TOO_LARGE, "the Dockerfile's variables take too long to expand");
    return 0;
}

static int put(const struct scan *scan, struct buffer *out, const char *text, size_t size,
               struct error *err)
{
    if (!scan->is_document && out->size + size > EXPANDED_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "a word is over %s once expanded",
                    units_format_size(EXPANDED_SIZE_MAX).text);
    buffer_append(out, text, size);
    return expand_charge(scan->expander, size + 1, err);
}

/* Takes the next character, which has no special meaning. */
static int put_quoted(struct scan *scan, struct buffer *out, struct error *err)
{
    if (scan->is_pattern && strchr("*?\\", *scan->at))
        buffer_append(out, "\\", 1);
    return put(scan, out, scan->at++, 1, err);
}

enum {
    ANY_ONE = -1,
    ANY_RUN = -2
};

struct pattern {
    int *items; /* bytes, or one of the two above */
    size_t count;
    bool *reached; /* for each prefix of `items`, whether it matches the text so far */
};

static void pattern_free(struct pattern *pattern)
{
    free(pattern->items);
    free(pattern->reached);
}

static struct pattern pattern_new(const char *text)
{
    struct pattern pattern = {.items = memory_new(strlen(text), sizeof(int)),
                              .reached = memory_new(strlen(text) + 1, sizeof(bool))};

    for (; *text; text++) {
        if (*text == '*' || *text == '?')
            pattern.items[pattern.count++] = *text == '*' ? ANY_RUN : ANY_ONE;
        else
            pattern.items[pattern.count++] =
                (unsigned char)(*text == '\\' && text[1] ? *++text : *text);
    }
    return pattern;
}

/* Moves on by one byte. Returns whether the pattern can still match. */
static bool pattern_advance(const struct pattern *pattern, bool from_end, int byte)
{
    bool before = pattern->reached[0];
    bool is_alive = false;

    pattern->reached[0] = byte < 0;
    for (size_t i = 0; i < pattern->count; i++) {
        const int item = pattern->items[from_end ? pattern->count - 1 - i : i];
        const bool had = byte >= 0 && pattern->reached[i + 1];

        pattern->reached[i + 1] = item == ANY_RUN
                                      ? had || pattern->reached[i]
                                      : byte >= 0 && before && (item == ANY_ONE || item == byte);
        is_alive |= pattern->reached[i + 1];
        before = had;
    }
    return is_alive || byte < 0;
}

/* Sets *length to that of the shortest or longest match at one end of the text, or to NO_MATCH. */
static int pattern_match(const struct scan *scan, const struct pattern *pattern, const char *text,
                         size_t size, bool from_end, bool longest, size_t *length,
                         struct error *err)
{
    int byte = -1;

    *length = NO_MATCH;
    for (size_t done = 0; pattern_advance(pattern, from_end, byte); done++) {
        if (expand_charge(scan->expander, pattern->count + 1, err) < 0)
            return -1;
        if (pattern->reached[pattern->count])
            *length = done;
        if (done == size || (*length != NO_MATCH && !longest))
            break;
        byte = (unsigned char)text[from_end ? size - 1 - done : done];
    }
    return 0;
}

static int scan_until(struct scan *scan, const char *stops, struct buffer *out, struct error *err);

/* Reads the text after a modifier, and leaves the scan at one of `stops`. */
static int scan_operand(struct scan *scan, const char *stops, bool is_pattern, bool is_unused,
                        struct buffer *out, struct error *err)
{
    struct scan inner = {scan->expander, scan->at,   scan->depth + 1,
                         false,          is_pattern, scan->is_unused || is_unused};

    if (inner.depth > EXPANSION_DEPTH_MAX)
        return fail(err, ERROR_TOO_LARGE, "variables nest more than %d deep", EXPANSION_DEPTH_MAX);
    buffer_append(out, "", 0);
    if (scan_until(&inner, stops, out, err) < 0)
        return -1;
    scan->at = inner.at;
    return *scan->at ? 0 : fail(err, ERROR_BAD_USAGE, "a '${' has no '}'");
}

/* ${NAME-WORD}, ${NAME+WORD} and ${NAME?WORD}, each with or without a colon. */
static int apply_default(struct scan *scan, const char *name, const char *value,
                         struct buffer *result, struct error *err)
{
    SCOPED_BUFFER struct buffer word = {0};
    const bool has_colon = *scan->at == ':';
    const char modifier = scan->at[has_colon];
    const bool is_set = value && (*value || !has_colon);

    if (!modifier || !strchr("-+?", modifier))
        return fail(err, ERROR_NOT_SUPPORTED, "the modifier in '${%.100s%.2s' is not supported",
                    name, scan->at);
    scan->at += 1 + has_colon;
    if (scan_operand(scan, "}", false, is_set != (modifier == '+'), &word, err) < 0)
        return -1;
    if (modifier == '?' && !is_set && !scan->is_unused)
        return fail(err, ERROR_BAD_USAGE, "%.100s: %.600s", name,
                    word.size ? word.data : "it needs a value");
    const char *chosen = modifier == '+' ? (is_set ? word.data : "") : is_set ? value : word.data;
    return put(scan, result, chosen, strlen(chosen), err);
}

/* ${NAME#PATTERN} and ${NAME%PATTERN}, which take the longest match if the sign is doubled. */
static int apply_trim(struct scan *scan, const char *value, struct buffer *result,
                      struct error *err)
{
    SCOPED_BUFFER struct buffer word = {0};
    const bool from_end = *scan->at == '%';
    const bool longest = scan->at[1] == *scan->at;
    const size_t size = strlen(value);
    size_t length;

    scan->at += 1 + longest;
    if (scan_operand(scan, "}", true, false, &word, err) < 0)
        return -1;
    SCOPED(pattern_free) struct pattern pattern = pattern_new(word.data);
    if (pattern_match(scan, &pattern, value, size, from_end, longest, &length, err) < 0)
        return -1;
    length = length == NO_MATCH ? 0 : length;
    return put(scan, result, value + (from_end ? 0 : length), size - length, err);
}

/* ${NAME/PATTERN/WORD}, which replaces every match if the first slash is doubled. */
static int apply_replacement(struct scan *scan, const char *value, struct buffer *result,
                             struct error *err)
{
    SCOPED_BUFFER struct buffer word = {0};
    SCOPED_BUFFER struct buffer replacement = {0};
    const bool all = scan->at[1] == '/';
    size_t left = strlen(value);

    scan->at += 1 + all;
    if (scan_operand(scan, "/}", true, false, &word, err) < 0)
        return -1;
    scan->at += *scan->at == '/';
    if (scan_operand(scan, "}", false, false, &replacement, err) < 0)
        return -1;
    SCOPED(pattern_free) struct pattern pattern = pattern_new(word.data);
    for (bool is_done = false; left > 0 && !is_done;) {
        size_t length;

        if (pattern_match(scan, &pattern, value, left, false, true, &length, err) < 0)
            return -1;
        const bool matches = length != NO_MATCH && length > 0;
        if (put(scan, result, matches ? replacement.data : value, matches ? replacement.size : 1,
                err) < 0)
            return -1;
        value += matches ? length : 1;
        left -= matches ? length : 1;
        is_done = matches && !all;
    }
    return put(scan, result, value, left, err);
}

/* A name is a number, one of the shell's special signs, or a word. */
static size_t name_length(const char *text)
{
    size_t length = 0;

    if (isdigit((unsigned char)*text))
        return strspn(text, "0123456789");
    if (*text && strchr("@*#?-$!", *text))
        return 1;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    return length;
}

static int scan_variable(struct scan *scan, struct buffer *out, struct error *err)
{
    json_object *variables = scan->expander->variables;
    const bool has_braces = *++scan->at == '{';
    const size_t length = name_length(scan->at += has_braces);
    SCOPED_FREE char *name = text_copy_n(scan->at, length);
    const char *value = variables ? json_get_text(variables, name) : UNKNOWN;
    SCOPED_BUFFER struct buffer result = {0};
    int status;

    if (length == 0)
        return has_braces ? fail(err, ERROR_BAD_USAGE, "a '${' has no variable's name after it")
                          : put(scan, out, "$", 1, err);
    scan->at += length;
    if (expand_charge(scan->expander, strlen(value ?: ""), err) < 0)
        return -1;
    if (!has_braces || *scan->at == '}')
        status = put(scan, &result, value ?: "", strlen(value ?: ""), err);
    else if (!*scan->at)
        status = fail(err, ERROR_BAD_USAGE, "a '${' has no '}'");
    else if (*scan->at == '#' || *scan->at == '%')
        status = apply_trim(scan, value ?: "", &result, err);
    else if (*scan->at == '/')
        status = apply_replacement(scan, value ?: "", &result, err);
    else
        status = apply_default(scan, name, value, &result, err);
    if (status < 0)
        return -1;
    scan->at += has_braces;
    return variables ? put(scan, out, result.data, result.size, err)
                     : put(scan, out, UNKNOWN, 1, err);
}

static int scan_quotes(struct scan *scan, struct buffer *out, struct error *err)
{
    const char escape = scan->expander->escape;
    const char quote = *scan->at++;

    while (*scan->at && *scan->at != quote) {
        const char next = scan->at[1];

        if (quote == '"' && *scan->at == '$') {
            if (scan_variable(scan, out, err) < 0)
                return -1;
            continue;
        }
        scan->at +=
            quote == '"' && *scan->at == escape && (next == '"' || next == '$' || next == escape);
        if (put_quoted(scan, out, err) < 0)
            return -1;
    }
    if (!*scan->at)
        return fail(err, ERROR_BAD_USAGE, "a quote (%c) is not closed", quote);
    scan->at++;
    return 0;
}

/* In a here-document, as in the shell, a backslash escapes only a few characters. */
static int scan_escape(struct scan *scan, struct buffer *out, struct error *err)
{
    const char next = scan->at[1];

    if (scan->is_document && (!next || !strchr("$`\\", next)))
        return put_quoted(scan, out, err);
    scan->at++;
    return next ? put_quoted(scan, out, err) : 0;
}

static int scan_until(struct scan *scan, const char *stops, struct buffer *out, struct error *err)
{
    int status = 0;

    while (status == 0 && !strchr(stops, *scan->at)) {
        const char next = *scan->at;

        if (next == '$')
            status = scan_variable(scan, out, err);
        else if (next == (scan->is_document ? '\\' : scan->expander->escape))
            status = scan_escape(scan, out, err);
        else if (!scan->is_document && (next == '"' || next == '\''))
            status = scan_quotes(scan, out, err);
        else
            status = put(scan, out, scan->at++, 1, err);
    }
    return status;
}

static char *expand(struct scan scan, struct error *err)
{
    SCOPED_BUFFER struct buffer out = {0};

    if (scan.expander->is_literal)
        return text_copy(scan.at);
    buffer_append(&out, "", 0);
    return scan_until(&scan, "", &out, err) < 0 ? NULL : TAKE(out.data);
}

char *expand_word(const struct expander *expander, const char *word, struct error *err)
{
    return expand((struct scan){expander, .at = word}, err);
}

char *expand_document(const struct expander *expander, const char *text, struct error *err)
{
    return expand((struct scan){expander, .at = text, .is_document = true}, err);
}

bool expand_is_unknown(const struct expander *expander, const char *result)
{
    return !expander->variables && strchr(result, *UNKNOWN);
}

size_t expand_word_length(const char *text, char escape)
{
    const char *at = text;
    size_t braces = 0;

    for (char quote = 0; *at && (quote || braces || !isspace((unsigned char)*at)); at++) {
        if (*at == escape && quote != '\'' && at[1])
            at++;
        else if (quote)
            quote = *at == quote ? '\0' : quote;
        else if (*at == '"' || *at == '\'')
            quote = *at;
        else if (*at == '$' && at[1] == '{')
            braces++;
        else if (*at == '}' && braces)
            braces--;
    }
    return (size_t)(at - text);
}
