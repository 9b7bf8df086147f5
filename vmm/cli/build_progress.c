#include "vmm/cli/build_progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/base/unicode.h"

#define LINE_SIZE_MAX (4 * KIB) /* a longer line is broken */
#define TITLE_SIZE_MAX 200
#define TAIL_LINES 50  /* shown after a failure */
#define WINDOW_LINES 6 /* shown while a step runs */
#define INDENT "    "

#define ESCAPE '\033'
#define DIM "\033[2m"
#define NORMAL "\033[0m"
#define ERASE_BELOW "\r\033[J"
/* Each line must take one row, however wide its characters are. */
#define NO_WRAP "\033[?7l"
#define WRAP "\033[?7h"

void build_progress_free(struct build_progress *progress)
{
    buffer_free(&progress->line);
    buffer_free(&progress->tail);
}

/* Colours and other control sequences are dropped, and any other control is spelled out. */
static void append_text(struct buffer *out, const char *text, size_t size)
{
    const char *end = text + size;

    for (const char *at = text; text < end; text = at) {
        while (at < end && *at != '\t' && !(*at == ESCAPE && at + 1 < end && at[1] == '['))
            at++;
        unicode_append_visible(out, text, (size_t)(at - text));
        if (at < end && *at++ == '\t') {
            buffer_append(out, "\t", 1);
            continue;
        }
        for (at += at < end; at < end && *at >= ' ' && *at < '@';)
            at++;
        at += at < end;
    }
}

static void append_title(struct buffer *out, const struct build_event *event, size_t size_max)
{
    SCOPED_BUFFER struct buffer words = {0};

    buffer_printf(&words, "[%s%s%u/%u] ", event->stage ?: "", event->stage ? " " : "", event->step,
                  event->step_count);
    for (const char *at = event->instruction; *at && words.size <= size_max; at++) {
        if (!strchr(" \t", *at) || words.data[words.size - 1] != ' ')
            buffer_append(&words, *at == '\t' ? " " : at, 1);
    }
    const bool is_cut = words.size > size_max;
    if (is_cut)
        words.size = size_max - strlen("...");
    while (is_cut && (words.data[words.size] & 0xc0) == 0x80)
        words.size--;
    append_text(out, words.data, words.size);
    buffer_printf(out, "%s", is_cut ? "..." : "");
}

static void append_outcome(struct buffer *out, const struct build_event *event)
{
    if (!strcmp(event->outcome, "cached"))
        buffer_printf(out, "cached\n");
    else
        buffer_printf(out, "%s in %.1fs\n", event->outcome, (double)event->duration / SECOND);
}

static const char *last_lines(const struct build_progress *progress, size_t count)
{
    const char *text = progress->tail.data ?: "";

    for (size_t i = count; i < progress->tail_lines; i++)
        text = strchr(text, '\n') + 1;
    return text;
}

static void end_line(struct build_progress *progress, struct buffer *out)
{
    struct buffer *tail = &progress->tail;
    const size_t start = tail->size;

    buffer_printf(tail, INDENT);
    append_text(tail, progress->line.data, progress->line.size);
    buffer_printf(tail, "\n");
    if (progress->style == PROGRESS_PLAIN)
        buffer_append(out, tail->data + start, tail->size - start);
    progress->line.size = 0;
    if (++progress->tail_lines < 2 * TAIL_LINES)
        return;
    const char *kept = last_lines(progress, TAIL_LINES);
    tail->size = strlen(kept);
    memmove(tail->data, kept, tail->size + 1);
    progress->tail_lines = TAIL_LINES;
}

/* A line that ends with a carriage return is a progress bar, and the next takes its place. */
static void take_output(struct build_progress *progress, const struct build_event *event,
                        struct buffer *out)
{
    for (const char *at = event->text; at < event->text + event->size; at++) {
        if (progress->after_return && *at != '\n' && *at != '\r')
            progress->line.size = 0;
        progress->after_return = *at == '\r';
        if (*at != '\n' && *at != '\r')
            buffer_append(&progress->line, at, 1);
        if (*at == '\n' || progress->line.size == LINE_SIZE_MAX)
            end_line(progress, out);
    }
}

static size_t terminal_width(void)
{
    struct winsize size;

    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col >= 40 ? size.ws_col : 80;
}

/* The cursor is left below the drawing, where a pull's progress bar goes. */
static void draw(struct build_progress *progress, const struct build_event *event,
                 struct buffer *out)
{
    const bool has_ended = event->kind == BUILD_STEP_ENDED;

    buffer_printf(out, NO_WRAP);
    append_title(out, event, terminal_width() - strlen("  failed in 1000.0s"));
    if (has_ended) {
        buffer_printf(out, "  " DIM);
        append_outcome(out, event);
    } else {
        buffer_printf(out, "\n" DIM "%s", last_lines(progress, WINDOW_LINES));
        progress->drawn = 1 + (unsigned)MIN(progress->tail_lines, WINDOW_LINES);
    }
    if (!has_ended && progress->line.size > 0) {
        buffer_printf(out, INDENT);
        append_text(out, progress->line.data, progress->line.size);
        buffer_printf(out, "\n");
        progress->drawn++;
    }
    buffer_printf(out, NORMAL WRAP);
}

static void erase(struct build_progress *progress, struct buffer *out)
{
    if (progress->drawn > 0)
        buffer_printf(out, "\033[%uA" ERASE_BELOW, progress->drawn);
    progress->drawn = 0;
}

void build_progress_report(void *context, const struct build_event *event)
{
    struct build_progress *progress = context;
    const bool is_plain = progress->style == PROGRESS_PLAIN;
    const bool has_ended = event->kind == BUILD_STEP_ENDED;
    SCOPED_BUFFER struct buffer out = {0};

    erase(progress, &out);
    if (event->kind == BUILD_OUTPUT)
        take_output(progress, event, &out);
    else if (progress->line.size > 0)
        end_line(progress, &out);
    if (event->kind == BUILD_NOTICE && progress->style != PROGRESS_NONE) {
        buffer_printf(&out, "mayfly: ");
        append_text(&out, event->text, event->size);
        buffer_printf(&out, "\n");
    }
    if (progress->style == PROGRESS_TERMINAL) {
        draw(progress, event, &out);
    } else if (is_plain && event->kind == BUILD_STEP_STARTED) {
        append_title(&out, event, TITLE_SIZE_MAX);
        buffer_printf(&out, "\n");
    } else if (is_plain && has_ended &&
               (strcmp(event->outcome, "done") != 0 || event->duration >= SECOND / 10)) {
        buffer_printf(&out, " -> ");
        append_outcome(&out, event);
    }
    if (has_ended && !is_plain && !strcmp(event->outcome, "failed"))
        buffer_printf(&out, "%s", last_lines(progress, TAIL_LINES));
    if (has_ended) {
        buffer_free(&progress->tail);
        progress->tail_lines = 0;
    }
    fwrite(out.data, 1, out.size, stderr);
}
