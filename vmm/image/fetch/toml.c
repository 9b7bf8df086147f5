#include "vmm/image/fetch/toml.h"

#include <string.h>

#include "vmm/base/buffer.h"

#define DEPTH_MAX 16
#define BARE_KEY "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"

/* Each function here moves *at past what it has read, or to the fault. */

static bool take(const char **at, const char *word)
{
    *at += strspn(*at, " \t");
    if (strncmp(*at, word, strlen(word)) != 0)
        return false;
    *at += strlen(word);
    return true;
}

/* Skips space, comments and line ends. Returns whether a line or the text has ended. */
static bool skip_lines(const char **at)
{
    for (bool has_ended = false;; has_ended = true) {
        if (take(at, "#"))
            *at += strcspn(*at, "\n");
        if (!take(at, "\n") && !take(at, "\r\n"))
            return has_ended || !**at;
    }
}

static bool read_string(const char **at, struct buffer *text)
{
    const char quote = **at;

    if (quote != '"' && quote != '\'')
        return false;
    buffer_append(text, "", 0);
    for (++*at; **at != quote; ++*at) {
        const bool is_escaped = quote == '"' && **at == '\\';

        *at += is_escaped;
        if (!**at || **at == '\n' || (is_escaped && **at != '"' && **at != '\\'))
            return false;
        buffer_append(text, *at, 1);
    }
    ++*at;
    return true;
}

static json_object *subtable(json_object *table, const char *key)
{
    if (!json_object_object_get(table, key))
        json_set(table, key, json_new_object());
    return json_get(table, key, json_type_object);
}

/* Reads a dotted key. Leaves its last part in `key`, and returns the table that holds that part. */
static json_object *read_key(const char **at, json_object *table, struct buffer *key)
{
    for (int depth = 0; table && depth < DEPTH_MAX; depth++) {
        *at += strspn(*at, " \t");
        const size_t length = strspn(*at, BARE_KEY);

        buffer_free(key);
        buffer_append(key, *at, length);
        *at += length;
        if (length == 0 && !read_string(at, key))
            return NULL;
        if (!take(at, "."))
            return table;
        table = subtable(table, key->data);
    }
    return NULL;
}

static json_object *read_value(const char **at, int depth);

static bool read_pair(const char **at, json_object *table, int depth)
{
    SCOPED_BUFFER struct buffer key = {0};
    json_object *holder = read_key(at, table, &key);

    if (!holder || json_object_object_get(holder, key.data) || !take(at, "="))
        return false;
    json_object *value = read_value(at, depth);
    if (value)
        json_set(holder, key.data, value);
    return value;
}

static json_object *read_array(const char **at, int depth)
{
    SCOPED_JSON json_object *array = json_new_array();

    for (bool may_go_on = true; skip_lines(at), !take(at, "]"); may_go_on = take(at, ",")) {
        json_object *item = may_go_on ? read_value(at, depth) : NULL;

        if (!item)
            return NULL;
        json_append(array, item);
        skip_lines(at);
    }
    return TAKE(array);
}

static json_object *read_inline_table(const char **at, int depth)
{
    SCOPED_JSON json_object *table = json_new_object();

    for (bool may_go_on = true; !take(at, "}"); may_go_on = take(at, ",")) {
        if (!may_go_on || !read_pair(at, table, depth))
            return NULL;
    }
    return TAKE(table);
}

static json_object *read_value(const char **at, int depth)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (depth == DEPTH_MAX)
        return NULL;
    if (take(at, "["))
        return read_array(at, depth + 1);
    if (take(at, "{"))
        return read_inline_table(at, depth + 1);
    if (take(at, "true"))
        return json_object_new_boolean(true);
    if (take(at, "false"))
        return json_object_new_boolean(false);
    return read_string(at, &text) ? json_object_new_string(text.data) : NULL;
}

/* Returns the table that the following lines add to. */
static json_object *read_line(const char **at, json_object *root, json_object *table)
{
    SCOPED_BUFFER struct buffer key = {0};

    if (!take(at, "["))
        return read_pair(at, table, 0) ? table : NULL;
    json_object *holder = read_key(at, root, &key);
    return holder && take(at, "]") ? subtable(holder, key.data) : NULL;
}

json_object *toml_parse(const char *text, struct error *err)
{
    SCOPED_JSON json_object *root = json_new_object();
    json_object *table = root;
    const char *at = text;
    unsigned line = 1;

    skip_lines(&at);
    while (table && *at) {
        table = read_line(&at, root, table);
        if (table && !skip_lines(&at))
            table = NULL;
    }
    if (table)
        return TAKE(root);
    for (; text < at; text++)
        line += *text == '\n';
    error_set(err, ERROR_BAD_USAGE, "line %u is not a table, or a new key with a value", line);
    return NULL;
}
