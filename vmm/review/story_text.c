/* Lays a story out for a terminal. */
#include <string.h>

#include "vmm/review/story_step.h"

#define NAME_WIDTH 14

static void begin(FILE *out, const char *task, const char *const *introduction)
{
    fprintf(out, "Audit report for the task %s\n\n", task);
    for (; *introduction; introduction++)
        fprintf(out, "%s\n", *introduction);
}

static void section(FILE *out, const char *title, const char *id)
{
    fprintf(out, "\n== %s%s%s\n\n", title, *id ? ", id " : "", id);
}

/* Every line of a claim, or of a text of several lines, has a mark before it. So no such text can
 * pass for a line of the report. */
static void print_field(FILE *out, const struct story_field *field)
{
    const char *mark = field->is_claim ? "guest> " : strchr(field->text, '\n') ? "| " : "";
    const char *name = field->name;

    for (const char *line = field->text; *field->text; line++, name = "") {
        const int length = (int)strcspn(line, "\n");

        fprintf(out, "      %-*s %s%.*s\n", NAME_WIDTH, name, mark, length, line);
        line += length;
        if (!*line)
            break;
    }
    if (*field->note)
        fprintf(out, "      %-*s (%s)\n", NAME_WIDTH, *field->text ? "" : field->name, field->note);
}

static void step(FILE *out, const struct story_step *step)
{
    static const char marks[] = {
        [TONE_PLAIN] = ' ', [TONE_GOOD] = ' ', [TONE_WARNING] = '!', [TONE_DENIED] = 'X'};

    fprintf(out, "%c %s%s%s%s%s\n", marks[step->tone], step->time, *step->time ? "  " : "",
            step->title, step->subject ? ": " : "", step->subject ?: "");
    for (size_t i = 0; i < step->field_count; i++)
        print_field(out, &step->fields[i]);
}

static void end(FILE *out)
{
    fputs("\nEnd of the report.\n", out);
}

const struct story_format story_as_text = {begin, section, step, end};
