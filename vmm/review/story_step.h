/* The model of a report: sections of steps. A format only lays them out.
 *
 * Every text in a step is valid UTF-8, with escapes in place of control characters, direction
 * overrides and invisible characters. Only a field's `text` may have several lines. */
#pragma once

#include <stdio.h>

#include "vmm/base/json.h"

enum story_tone {
    TONE_PLAIN,
    TONE_GOOD,
    TONE_WARNING,
    TONE_DENIED,
};

struct story_field {
    char *name; /* empty if it continues the field before */
    char *text;
    char *note;    /* what the host measured, such as a size; may be empty */
    bool is_claim; /* the guest said `text`, and the host cannot know if it is true */
};

struct story_step {
    char time[sizeof("2026-01-31 09:30:00")]; /* may be empty */
    enum story_tone tone;
    const char *title; /* mayfly's own words */
    char *subject;     /* what the title is about, such as a host; may be NULL */
    struct story_field *fields;
    size_t field_count;
};

struct story_format {
    void (*begin)(FILE *out, const char *task, const char *const *introduction);
    void (*section)(FILE *out, const char *title, const char *id);
    void (*step)(FILE *out, const struct story_step *step);
    void (*end)(FILE *out);
};
extern const struct story_format story_as_text;
extern const struct story_format story_as_html;
#define STORY_HTML_OPENING "<!DOCTYPE html>"

/* One line that is safe to show. The caller frees it. */
char *story_line(const char *text);

/* These make what they are given safe, and copy it. */
void story_step_set_subject(struct story_step *step, const char *text);
/* Adds a field of one line. It is returned, until the next is added. */
PRINTF_LIKE(3, 4)
struct story_field *story_step_add(struct story_step *step, const char *name, const char *format,
                                   ...);
/* The same for text that keeps its lines. */
struct story_field *story_step_add_lines(struct story_step *step, const char *name,
                                         const char *text, size_t size);
PRINTF_LIKE(2, 3) void story_field_set_note(struct story_field *field, const char *format, ...);
void story_step_free(struct story_step *step);
#define SCOPED_STEP SCOPED(story_step_free)
