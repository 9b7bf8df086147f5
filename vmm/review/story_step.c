#include "vmm/review/story_step.h"

#include <stdarg.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"

char *story_line(const char *text)
{
    struct buffer line = {0};

    unicode_append_visible(&line, text, strlen(text));
    return line.data;
}

void story_step_set_subject(struct story_step *step, const char *text)
{
    free(step->subject);
    step->subject = *text ? story_line(text) : NULL;
}

/* Takes `text`. */
static struct story_field *add_field(struct story_step *step, const char *name, char *text)
{
    step->fields = memory_resize(step->fields, step->field_count + 1, sizeof(*step->fields));
    struct story_field *field = &step->fields[step->field_count++];
    *field = (struct story_field){.name = story_line(name), .note = text_copy("")};
    field->text = text;
    return field;
}

struct story_field *story_step_add(struct story_step *step, const char *name, const char *format,
                                   ...)
{
    va_list arguments;

    va_start(arguments, format);
    SCOPED_FREE char *text = text_vformat(format, arguments);
    va_end(arguments);
    return add_field(step, name, story_line(text));
}

struct story_field *story_step_add_lines(struct story_step *step, const char *name,
                                         const char *text, size_t size)
{
    struct buffer shown = {0};
    size_t start = 0;

    size -= size > 0 && text[size - 1] == '\n';
    for (size_t at = 0; at < size; at++) {
        if (text[at] != '\n' && text[at] != '\t')
            continue;
        unicode_append_visible(&shown, text + start, at - start);
        buffer_printf(&shown, "%s", text[at] == '\n' ? "\n" : "    ");
        start = at + 1;
    }
    unicode_append_visible(&shown, text + start, size - start);
    return add_field(step, name, shown.data);
}

void story_field_set_note(struct story_field *field, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    SCOPED_FREE char *text = text_vformat(format, arguments);
    va_end(arguments);
    free(field->note);
    field->note = story_line(text);
}

void story_step_free(struct story_step *step)
{
    for (size_t i = 0; i < step->field_count; i++) {
        free(step->fields[i].name);
        free(step->fields[i].text);
        free(step->fields[i].note);
    }
    free(step->fields);
    free(step->subject);
    *step = (struct story_step){0};
}
