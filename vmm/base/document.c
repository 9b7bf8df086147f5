#include "vmm/base/document.h"

#include <ctype.h>
#include <errno.h>
#include <json-c/linkhash.h>
#include <math.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"

struct reader {
    const char *at;
    const char *end;
    unsigned line;
    size_t weight;
    struct buffer text;    /* the string or number last read */
    bool any_bytes;        /* strings need not be UTF-8 */
    struct faults *faults; /* only for a source file */
    struct error *err;
};

static int read_value(struct reader *in, unsigned depth, json_object **value);

static int fail_syntax(struct reader *in, const char *why)
{
    return fail(in->err, ERROR_BAD_JSON, "%s", why);
}

static bool take(struct reader *in, const char *word)
{
    size_t length = strlen(word);

    if ((size_t)(in->end - in->at) < length || memcmp(in->at, word, length) != 0)
        return false;
    in->at += length;
    return true;
}

/* Fails with "expected `what`", plus a hint for common mistakes. Never quotes the input. */
static int expected(struct reader *in, const char *what)
{
    static const char *const hints[][2] = {
        {"//", ", not a comment"},
        {"/*", ", not a comment"},
        {"```", ", not a Markdown fence"},
        {"NaN", ", and NaN is not JSON"},
        {"Infinity", ", and Infinity is not JSON"},
    };
    const char *found = in->at == in->end ? ", but the text ends" : "";

    for (size_t i = 0; i < ARRAY_LEN(hints) && !*found; i++)
        found = take(in, hints[i][0]) ? hints[i][1] : "";
    return fail(in->err, ERROR_BAD_JSON, "expected %s%s", what, found);
}

static bool next_is_any(const struct reader *in, const char *set)
{
    return in->at < in->end && *in->at && strchr(set, *in->at);
}

/* Consumes one byte, and counts lines. A line ends at LF, CRLF or CR. */
static void advance(struct reader *in)
{
    char passed = *in->at++;

    in->line += passed == '\n' || (passed == '\r' && !next_is_any(in, "\n"));
}

static int skip_blanks(struct reader *in)
{
    for (;;) {
        if (next_is_any(in, " \t\r\n")) {
            advance(in);
        } else if (in->faults && take(in, "//")) {
            while (in->at < in->end && !next_is_any(in, "\r\n"))
                in->at++;
        } else if (in->faults && take(in, "/*")) {
            const char *close = memmem(in->at, (size_t)(in->end - in->at), "*/", 2);
            if (!close)
                return fail_syntax(in, "a comment is never closed");
            while (in->at < close + 2)
                advance(in);
        } else if (!in->faults || !take(in, "\xc2\xa0")) { /* a pasted no-break space */
            return 0;
        }
    }
}

static bool take_hex(struct reader *in, uint32_t *unit)
{
    *unit = 0;
    for (int i = 0; i < 4; i++) {
        if (!next_is_any(in, "0123456789abcdefABCDEF"))
            return false;
        uint32_t digit = (uint32_t)tolower(*in->at++);
        *unit = *unit * 16 + (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    }
    return true;
}

static bool is_surrogate(uint32_t unit)
{
    return unit >= 0xd800 && unit <= 0xdfff;
}

static bool join_surrogates(uint32_t *high, uint32_t low)
{
    if (*high > 0xdbff || low < 0xdc00 || low > 0xdfff)
        return false;
    *high = 0x10000 + ((*high & 0x3ff) << 10) + (low & 0x3ff);
    return true;
}

static int read_escape(struct reader *in)
{
    static const char names[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t point;
    uint32_t low;

    if (next_is_any(in, names)) {
        buffer_append(&in->text, &meanings[strchr(names, *in->at++) - names], 1);
        return 0;
    }
    if (!take(in, "u") || !take_hex(in, &point))
        return fail_syntax(in, "a string has an unknown escape: a backslash is written \\\\");
    if (is_surrogate(point) &&
        !(take(in, "\\u") && take_hex(in, &low) && join_surrogates(&point, low)))
        return fail_syntax(in, "a string has half of a surrogate pair");
    unicode_append(&in->text, point);
    return 0;
}

/* The length of the next character, if a string may hold it unescaped; otherwise 0. */
static size_t plain_length(const struct reader *in)
{
    const unsigned char byte = in->at < in->end ? (unsigned char)*in->at : 0;
    uint32_t point;

    if (byte < 0x80 || in->any_bytes)
        return byte >= ' ' && byte != '"' && byte != '\\';
    return unicode_decode(in->at, (size_t)(in->end - in->at), &point);
}

/* Reads into in->text, from after the opening quote. */
static int read_string(struct reader *in)
{
    in->text.size = 0;
    for (;;) {
        const char *start = in->at;

        for (size_t length; (length = plain_length(in)) > 0;)
            in->at += length;
        buffer_append(&in->text, start, (size_t)(in->at - start));
        if (take(in, "\""))
            return 0;
        if (in->at == in->end || next_is_any(in, "\r\n"))
            return fail_syntax(in, "a string is not closed on its line");
        if ((unsigned char)*in->at >= 0x80)
            return fail_syntax(in, "a string is not valid UTF-8");
        if (!take(in, "\\"))
            return fail_syntax(in, "a string has a control character that is not escaped");
        if (read_escape(in) < 0)
            return -1;
    }
}

static bool take_digits(struct reader *in)
{
    const char *start = in->at;

    while (in->at < in->end && isdigit((unsigned char)*in->at))
        in->at++;
    return in->at > start;
}

static bool take_number(struct reader *in)
{
    take(in, "-");
    if (take(in, "0") ? take_digits(in) : !take_digits(in))
        return false;
    if (take(in, ".") && !take_digits(in))
        return false;
    if (!take(in, "e") && !take(in, "E"))
        return true;
    in->at += next_is_any(in, "+-");
    return take_digits(in);
}

static int read_number(struct reader *in, json_object **value)
{
    const char *start = in->at;
    char *rest;

    if (!take_number(in))
        return fail_syntax(in, "a number is not written as JSON has it");
    if (in->at - start > DOCUMENT_NUMBER_MAX)
        return fail(in->err, ERROR_BAD_JSON, "a number has over %d characters",
                    DOCUMENT_NUMBER_MAX);
    in->text.size = 0;
    buffer_append(&in->text, start, (size_t)(in->at - start));
    const char *text = in->text.data;
    errno = 0;
    long long whole = strtoll(text, &rest, 10);
    if (errno == 0 && !*rest && strcmp(text, "-0") != 0) {
        *value = json_object_new_int64(whole);
        return 0;
    }
    double number = strtod(text, NULL);
    if (isinf(number) || (number == 0 && strcspn(text, "123456789") < strcspn(text, "eE")))
        return fail_syntax(in, "a number is outside the range of a double");
    *value = json_object_new_double_s(number, text);
    return 0;
}

static void release_lines(json_object *container __attribute__((unused)), void *lines)
{
    json_object_put(lines);
}

/* The line numbers of a container's members are kept in its user data, in another container of the
 * same type. */
static json_object *new_container(const struct reader *in, json_object *(*make)(void))
{
    json_object *container = make();

    if (in->faults)
        json_object_set_userdata(container, make(), release_lines);
    return container;
}

static int read_member(struct reader *in, unsigned depth, json_object *object)
{
    SCOPED_JSON json_object *member = NULL;
    unsigned line = in->line;

    if (!take(in, "\""))
        return expected(in, "a key in straight double quotes");
    if (read_string(in) < 0 || skip_blanks(in) < 0)
        return -1;
    if (strlen(in->text.data) != in->text.size)
        return fail_syntax(in, "a key has a NUL character");
    SCOPED_FREE char *key = text_copy(in->text.data);
    bool repeated = json_object_object_get_ex(object, key, NULL);
    if (repeated && !in->faults)
        return fail_syntax(in, "an object has a duplicate key");
    if (!take(in, ":"))
        return expected(in, "':' after a key");
    if (read_value(in, depth, &member) < 0)
        return -1;
    if (repeated) {
        faults_add(in->faults, line, "duplicate key \"%s\", first given on line %u", key,
                   document_key_line(object, key));
        return 0;
    }
    json_set(object, key, TAKE(member));
    if (in->faults)
        json_set_int(json_object_get_userdata(object), key, line);
    return 0;
}

static int read_item(struct reader *in, unsigned depth, json_object *array)
{
    SCOPED_JSON json_object *item = NULL;

    if (in->faults)
        json_append(json_object_get_userdata(array), json_object_new_int64(in->line));
    if (read_value(in, depth, &item) < 0)
        return -1;
    json_append(array, TAKE(item));
    return 0;
}

/* Frees json-c's spare capacity, which is most of the memory that a small container takes. */
static int shrink(json_object *container)
{
    if (!json_object_is_type(container, json_type_object))
        return json_object_array_shrink(container, 0);
    int slots = 2 * json_object_object_length(container) + 1;
    return slots < JSON_OBJECT_DEF_HASH_ENTRIES / 2
               ? lh_table_resize(json_object_get_object(container), slots)
               : 0;
}

/* Reads from after the opening bracket. */
static int read_container(struct reader *in, unsigned depth, json_object *container)
{
    bool is_object = json_object_is_type(container, json_type_object);
    const char *close = is_object ? "}" : "]";

    if (depth > JSON_DEPTH_MAX)
        return fail(in->err, ERROR_BAD_JSON, "values are nested more than %d deep", JSON_DEPTH_MAX);
    for (bool first = true;; first = false) {
        if (skip_blanks(in) < 0)
            return -1;
        if (next_is_any(in, close) && !first && !in->faults)
            return fail_syntax(in, "JSON allows no trailing comma");
        if (take(in, close))
            break;
        if ((is_object ? read_member : read_item)(in, depth, container) < 0 || skip_blanks(in) < 0)
            return -1;
        if (take(in, close))
            break;
        if (!take(in, ","))
            return expected(in, is_object ? "',' or '}'" : "',' or ']'");
    }
    memory_require(shrink(container) == 0);
    return 0;
}

/* Leaves what was read in *value, even on failure. */
static int read_value(struct reader *in, unsigned depth, json_object **value)
{
    if (skip_blanks(in) < 0)
        return -1;
    in->weight += next_is_any(in, "{") ? DOCUMENT_OBJECT_WEIGHT : 1;
    if (in->weight > DOCUMENT_VALUES_MAX)
        return fail(in->err, ERROR_BAD_JSON, "there are over %d values, counting an object as %d",
                    DOCUMENT_VALUES_MAX, DOCUMENT_OBJECT_WEIGHT);
    if (next_is_any(in, "{[")) {
        *value = new_container(in, *in->at++ == '{' ? json_new_object : json_new_array);
        return read_container(in, depth + 1, *value);
    }
    if (take(in, "null"))
        return 0;
    if (take(in, "true")) {
        *value = json_object_new_boolean(true);
    } else if (take(in, "false")) {
        *value = json_object_new_boolean(false);
    } else if (take(in, "\"")) {
        if (read_string(in) < 0)
            return -1;
        *value = json_object_new_string_len(in->text.data, (int)MIN(in->text.size, INT32_MAX));
    } else if (!next_is_any(in, "-0123456789")) {
        return expected(in, "a JSON value");
    } else if (read_number(in, value) < 0) {
        return -1;
    }
    memory_require(*value);
    return 0;
}

static struct reader new_reader(const char *text, size_t size, struct error *err)
{
    text = text ? text : "";
    return (struct reader){.at = text, .end = text + size, .line = 1, .err = err};
}

static int read_document(struct reader *in, json_object **value)
{
    SCOPED_JSON json_object *found = NULL;
    int status = 0;

    take(in, "\xef\xbb\xbf");
    if (read_value(in, 0, &found) < 0 || skip_blanks(in) < 0)
        status = -1;
    else if (in->at != in->end)
        status = fail_syntax(in, "more text follows the JSON value");
    buffer_free(&in->text);
    *value = status == 0 ? TAKE(found) : NULL;
    return status;
}

static int read_saved_document(struct reader *in, json_object **value)
{
    SCOPED_BUFFER struct buffer converted = {0};

    *value = NULL;
    /* A UTF-16 byte order mark begins with one of these, and UTF-8 has neither. */
    if (next_is_any(in, "\xfe\xff")) {
        if (unicode_append_file(&converted, in->at, (size_t)(in->end - in->at), in->err) < 0)
            return fail_syntax(in, "the text is not valid UTF-16");
        in->at = converted.data ? converted.data : "";
        in->end = in->at + converted.size;
    }
    return read_document(in, value);
}

json_object *json_parse_object(const char *text, size_t size, struct error *err)
{
    struct reader in = new_reader(text, size, err);
    SCOPED_JSON json_object *value = NULL;

    in.any_bytes = true;
    if (read_document(&in, &value) < 0)
        error_prefix(err, "bad JSON at byte %zu", size - (size_t)(in.end - in.at));
    else if (!json_object_is_type(value, json_type_object))
        error_set(err, ERROR_BAD_JSON, "the JSON is not one object");
    else
        return TAKE(value);
    return NULL;
}

int document_parse_utf8(const char *text, size_t size, json_object **value, struct error *err)
{
    struct reader in = new_reader(text, size, err);

    return read_document(&in, value) < 0 ? fail_within(err, "line %u", in.line) : 0;
}

int document_parse(const char *text, size_t size, json_object **value, struct error *err)
{
    struct reader in = new_reader(text, size, err);

    return read_saved_document(&in, value) < 0 ? fail_within(err, "line %u", in.line) : 0;
}

int document_parse_source(const char *text, size_t size, json_object **value, struct faults *faults)
{
    struct error err;
    struct reader in = new_reader(text, size, &err);

    in.faults = faults;
    if (read_saved_document(&in, value) == 0)
        return 0;
    faults_add(faults, in.line, "%s", err.message);
    return -1;
}

unsigned document_key_line(json_object *object, const char *key)
{
    json_object *lines = json_object_get_userdata(object);

    return (unsigned)json_object_get_int(json_get(lines, key, json_type_int));
}

unsigned document_item_line(json_object *array, size_t index)
{
    json_object *lines = json_object_get_userdata(array);

    return lines ? (unsigned)json_object_get_int(json_object_array_get_idx(lines, index)) : 0;
}
