#include "vmm/cli/display.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"

void display_text(const char *text, size_t size)
{
    SCOPED_BUFFER struct buffer shown = {0};

    unicode_append_visible(&shown, text, size);
    fwrite(shown.data, 1, shown.size, stdout);
}

void display_error(const struct error *err)
{
    SCOPED_BUFFER struct buffer shown = {0};

    unicode_append_visible(&shown, err->message, strlen(err->message));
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

/* Prints a cell, or only measures it. Returns its width in characters. A NULL row is the titles. */
static int show_cell(json_object *row, const char *member, bool print)
{
    json_object *value = row ? json_object_object_get(row, member) : NULL;
    const char *text = !row ? member : value ? json_text(value) : "-";
    SCOPED_BUFFER struct buffer shown = {0};
    int width = 0;

    text = text ? text : json_format(value, false, NULL);
    unicode_append_visible(&shown, text, strlen(text));
    for (size_t i = 0; i < shown.size; i++) {
        width += (shown.data[i] & 0xc0) != 0x80;
        if (print)
            putchar(row ? shown.data[i] : toupper(shown.data[i]));
    }
    return width;
}

void display_table(json_object *rows, const char *const *members)
{
    SCOPED_FREE int *widths = memory_new(text_list_length(members), sizeof(*widths));

    /* The first pass measures the columns. */
    for (int pass = 0; pass < 2; pass++) {
        for (size_t line = 0; line <= json_length(rows); line++) {
            json_object *row = line ? json_object_array_get_idx(rows, line - 1) : NULL;

            for (size_t i = 0; members[i]; i++) {
                const int width = show_cell(row, members[i], pass > 0);

                widths[i] = MAX(widths[i], width);
                if (pass > 0 && members[i + 1])
                    printf("%*s", widths[i] - width + 2, "");
                else if (pass > 0)
                    putchar('\n');
            }
        }
    }
}
