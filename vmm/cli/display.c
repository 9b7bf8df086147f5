#include "vmm/cli/display.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/unicode.h"

void display_text(const char *text, size_t size)
{
    SCOPED_BUFFER struct buffer shown = {0};
    struct error err;

    if (unicode_append_visible(&shown, text, size, &err) < 0)
        abort();
    fwrite(shown.data, 1, shown.size, stdout);
}

void display_error(const struct error *err)
{
    SCOPED_BUFFER struct buffer shown = {0};
    struct error ignored;

    if (unicode_append_visible(&shown, err->message, strlen(err->message), &ignored) < 0)
        abort();
    fprintf(stderr, "mayfly: %s\n", shown.data);
}

static bool is_plain_word(const char *text)
{
    for (const char *at = text; *at; at++) {
        if (*at <= ' ' || *at > '~' || strchr("\"\\={}[]", *at))
            return false;
    }
    return *text != '\0';
}

void display_value(json_object *value)
{
    const char *text = json_text(value);

    if (!text || !is_plain_word(text))
        text = json_format(value, false, NULL);
    display_text(text, strlen(text));
}

void display_json(json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    display_text(text, size);
    putchar('\n');
}

void display_json_indented(json_object *value)
{
    for (const char *line = json_format(value, true, NULL); *line;) {
        size_t length = strcspn(line, "\n");
        display_text(line, length);
        putchar('\n');
        line += length + (line[length] != '\0');
    }
}
