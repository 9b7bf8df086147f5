#include "vmm/policy/schema/dialect.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#define DIGITS "0123456789"

/* WhiteSpace and LineTerminator (ECMA-262, 12.2 and 12.3), and their complement. */
#define SPACE                                                                                      \
    "\\t-\\r \\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"       \
    "\\x{feff}"
#define NOT_SPACE                                                                                  \
    "\\x00-\\x08\\x0e-\\x1f!-\\x9f\\xa1-\\x{167f}\\x{1681}-\\x{1fff}\\x{200b}-\\x{2027}"           \
    "\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}\\x{3001}-\\x{fefe}"                 \
    "\\x{ff00}-\\x{10ffff}"

/* Unicode's long names for general categories, which PCRE2 knows only by their short ones. */
static const char categories[] =
    " Letter=L Cased_Letter=L& LC=L& Uppercase_Letter=Lu Lowercase_Letter=Ll Titlecase_Letter=Lt"
    " Modifier_Letter=Lm Other_Letter=Lo Mark=M Combining_Mark=M Nonspacing_Mark=Mn"
    " Spacing_Mark=Mc Enclosing_Mark=Me Number=N Decimal_Number=Nd digit=Nd Letter_Number=Nl"
    " Other_Number=No Punctuation=P punct=P Connector_Punctuation=Pc Dash_Punctuation=Pd"
    " Open_Punctuation=Ps Close_Punctuation=Pe Initial_Punctuation=Pi Final_Punctuation=Pf"
    " Other_Punctuation=Po Symbol=S Math_Symbol=Sm Currency_Symbol=Sc Modifier_Symbol=Sk"
    " Other_Symbol=So Separator=Z Space_Separator=Zs Line_Separator=Zl Paragraph_Separator=Zp"
    " Other=C Control=Cc cntrl=Cc Format=Cf Surrogate=Cs Private_Use=Co Unassigned=Cn ";

struct translator {
    const char *at;
    const char *end;
    bool in_class;
    bool after_set; /* in a class, just after a set such as \d, where '-' is literal */
    struct buffer *out;
    struct error *err;
};

static bool skip(struct translator *t, const char *word)
{
    bool found = !strncmp(t->at, word, strlen(word));

    t->at += found ? strlen(word) : 0;
    return found;
}

static int emit(struct translator *t, const char *text)
{
    buffer_append(t->out, text, strlen(text));
    return 0;
}

static int copy(struct translator *t, size_t size)
{
    t->at += size;
    buffer_append(t->out, t->at - size, size);
    return 0;
}

static int emit_point(struct translator *t, unsigned long point)
{
    buffer_printf(t->out, "\\x{%lx}", point);
    return 0;
}

static int fail_syntax(struct translator *t, const char *what)
{
    return fail(t->err, ERROR_BAD_PATTERN, "'%.3s' is not ECMA-262 syntax", what);
}

static bool read_hex(struct translator *t, size_t digits, unsigned long *value)
{
    char text[9] = "";

    if (digits == 0 || digits >= sizeof(text) || strspn(t->at, DIGITS "abcdefABCDEF") < digits)
        return false;
    *value = strtoul(memcpy(text, t->at, digits), NULL, 16);
    t->at += digits;
    return true;
}

static bool read_unicode(struct translator *t, unsigned long *point)
{
    unsigned long low;

    if (skip(t, "{"))
        return read_hex(t, strcspn(t->at, "}"), point) && skip(t, "}");
    if (!read_hex(t, 4, point))
        return false;
    const char *after = t->at;
    if (*point >> 10 == 0x36 && skip(t, "\\u") && read_hex(t, 4, &low) && low >> 10 == 0x37)
        *point = 0x10000 + ((*point & 0x3ff) << 10) + (low & 0x3ff);
    else
        t->at = after;
    return true;
}

/* From after "\p{" or "\P{". */
static int translate_property(struct translator *t, char letter)
{
    if (!skip(t, "General_Category="))
        skip(t, "gc=");
    const char *name = t->at;
    size_t length = strcspn(name, "}");

    t->at += length;
    if (!skip(t, "}"))
        return fail(t->err, ERROR_BAD_PATTERN, "\\%c{ is not closed", letter);
    for (const char *entry = categories; entry[1]; entry = strchr(entry + 1, ' ')) {
        if (strcspn(entry + 1, "=") == length && !strncmp(entry + 1, name, length)) {
            name = entry + length + 2;
            length = strcspn(name, " ");
            break;
        }
    }
    buffer_printf(t->out, "\\%c{%.*s}", letter, (int)length, name);
    return 0;
}

static bool is_set_escape(const char *at)
{
    return at[0] == '\\' && at[1] && strchr("dDwWsSpP", at[1]);
}

static int translate_escape(struct translator *t)
{
    const char *start = t->at;
    unsigned char letter = (unsigned char)start[1];
    unsigned long point;

    if (start + 1 == t->end)
        return fail(t->err, ERROR_BAD_PATTERN, "it ends with a backslash");
    /* PCRE2 10.42 gets these two wrong in a negated class that also holds a property. */
    if (t->in_class && skip(t, "\\D"))
        return emit(t, "\\x00-/:-\\x{10ffff}");
    if (t->in_class && skip(t, "\\W"))
        return emit(t, "\\x00-/:-@\\[-^`{-\\x{10ffff}");
    if (letter && strchr(t->in_class ? "dwfnrtb" : "dDwWfnrtbB", letter))
        return copy(t, 2);
    if (skip(t, "\\s"))
        return emit(t, t->in_class ? SPACE : "[" SPACE "]");
    if (skip(t, "\\S"))
        return emit(t, t->in_class ? NOT_SPACE : "[^" SPACE "]");
    if (skip(t, "\\p{") || skip(t, "\\P{"))
        return translate_property(t, (char)letter);
    if (!t->in_class && !strncmp(start, "\\k<", 3))
        return copy(t, 3);
    if (!t->in_class && letter >= '1' && letter <= '9') {
        t->at++;
        return emit(t, "\\g{") < 0 || copy(t, strspn(t->at, DIGITS)) < 0 ? -1 : emit(t, "}");
    }
    t->at += 2;
    if (letter == 'v')
        return emit_point(t, '\v');
    if (letter == '0' && !isdigit((unsigned char)*t->at))
        return emit_point(t, 0);
    if (letter == 'c' && isalpha((unsigned char)*t->at))
        return emit_point(t, (unsigned char)*t->at++ % 32);
    if ((letter == 'x' && read_hex(t, 2, &point)) || (letter == 'u' && read_unicode(t, &point)))
        return emit_point(t, point);
    /* Escaped punctuation is literal, as in ECMA-262's Annex B and every other dialect. */
    return letter < 0x80 && !isalnum(letter) ? emit_point(t, letter) : fail_syntax(t, start);
}

static int translate_in_class(struct translator *t)
{
    bool after_set = t->after_set;

    t->after_set = is_set_escape(t->at);
    if (*t->at == '\\')
        return translate_escape(t);
    /* Escape these, or PCRE2 would read "[:", "[." and "[=" as POSIX syntax, and a '-' beside a set
     * as a range. */
    if ((*t->at && strchr("[:.=", *t->at)) ||
        (*t->at == '-' && (after_set || is_set_escape(t->at + 1))))
        return emit_point(t, (unsigned char)*t->at++);
    t->in_class = *t->at != ']';
    return copy(t, 1);
}

/* The length of the quantifier at `at`, or 0. */
static size_t quantifier_length(const char *at)
{
    if (*at != '{')
        return *at == '*' || *at == '+' || *at == '?';
    size_t length = 1 + strspn(at + 1, DIGITS);
    if (length > 1 && at[length] == ',')
        length += 1 + strspn(at + length + 1, DIGITS);
    return length > 1 && at[length] == '}' ? length + 1 : 0;
}

static int translate_group(struct translator *t)
{
    static const char *const openings[] = {"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?<"};

    for (size_t i = 0; i < ARRAY_LEN(openings); i++) {
        size_t length = strlen(openings[i]);
        if (!strncmp(t->at, openings[i], length))
            return t->at[length] == '*' ? fail_syntax(t, t->at + 1) : copy(t, length);
    }
    return t->at[1] == '?' || t->at[1] == '*' ? fail_syntax(t, t->at) : copy(t, 1);
}

static int translate_term(struct translator *t)
{
    size_t length = quantifier_length(t->at);

    if (length > 0) {
        length += t->at[length] == '?';
        return quantifier_length(t->at + length) ? fail_syntax(t, t->at + length - 1)
                                                 : copy(t, length);
    }
    if (*t->at == '\\')
        return translate_escape(t);
    if (*t->at == '(')
        return translate_group(t);
    if (skip(t, "."))
        return emit(t, "[^\\n\\r\\x{2028}\\x{2029}]");
    /* PCRE2 10.42 lets nothing match after an empty class, even one that is optional. */
    if (skip(t, "[]"))
        return emit(t, "[^\\x00-\\x{10ffff}]");
    if (!strncmp(t->at, "{,", 2))
        return fail_syntax(t, t->at);
    if (skip(t, "{"))
        return emit(t, "\\{");
    t->in_class = *t->at == '[';
    return copy(t, 1);
}

int dialect_translate(const char *text, size_t size, struct buffer *out, struct error *err)
{
    struct translator t = {.at = text, .end = text + size, .out = out, .err = err};
    int status = emit(&t, "");

    while (status == 0 && t.at < t.end)
        status = t.in_class ? translate_in_class(&t) : translate_term(&t);
    return status;
}
