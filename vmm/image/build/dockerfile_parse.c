/* Reads a Dockerfile's text into instructions. dockerfile.h declares it. */
#include <ctype.h>
#include <string.h>

#include "vmm/base/document.h"
#include "vmm/base/memory.h"
#include "vmm/base/suggest.h"
#include "vmm/base/unicode.h"
#include "vmm/base/units.h"
#include "vmm/image/build/dockerfile_check.h"

#define SPACE " \t\v\f\r"

struct parser {
    struct dockerfile *file;
    char *rest;    /* the lines that are left, in a copy that is cut up; NULL at the end */
    unsigned line; /* the last that was read */
    struct expander expander;
};

static const char *skip_space(const char *text)
{
    return text + strspn(text, SPACE);
}

static size_t trimmed_length(const char *text)
{
    size_t length = strlen(text);

    while (length > 0 && strchr(SPACE, text[length - 1]))
        length--;
    return length;
}

/* Whether `text` starts with the whole word `word`, in any case. */
static bool starts_with_word(const char *text, const char *word)
{
    return strcspn(text, SPACE) == strlen(word) && !strncasecmp(text, word, strlen(word));
}

/* Returns a line without its end, or NULL after the last. */
static char *next_line(struct parser *parser)
{
    char *line = parser->rest && *parser->rest ? strsep(&parser->rest, "\n") : NULL;

    parser->line += line != NULL;
    for (size_t length = strlen(line ?: ""); length > 0 && line[length - 1] == '\r';)
        line[--length] = '\0';
    return line;
}

/* Any other frontend would be another language. */
static int check_syntax(const char *image, struct error *err)
{
    const char *name = strstr(image, "docker/dockerfile");

    if (name && (name == image || name[-1] == '/')) {
        name += strlen("docker/dockerfile");
        name += strncmp(name, "-upstream", strlen("-upstream")) ? 0 : strlen("-upstream");
        if (strchr(":@", *name))
            return 0;
    }
    return fail(err, ERROR_NOT_SUPPORTED,
                "the syntax '%.200s' is not supported: only docker/dockerfile is", image);
}

/* Returns 1 if `line` is "# NAME=VALUE" with a directive's name, and 0 if it is not. */
static int read_directive(struct parser *parser, const char *line, struct error *err)
{
    if (*skip_space(line) != '#')
        return 0;
    const char *start = skip_space(skip_space(line) + 1);
    SCOPED_FREE char *name = text_copy_n(start, strcspn(start, "=" SPACE));
    const char *sign = skip_space(start + strlen(name));
    if (*sign != '=')
        return 0;
    SCOPED_FREE char *value = text_copy(skip_space(sign + 1));
    value[trimmed_length(value)] = '\0';

    if (!strcasecmp(name, "syntax"))
        return check_syntax(value, err) < 0 ? -1 : 1;
    if (strcasecmp(name, "escape") != 0)
        return !strcasecmp(name, "check");
    if (parser->file->escape || (strcmp(value, "\\") != 0 && strcmp(value, "`") != 0))
        return fail(err, ERROR_BAD_USAGE, "the escape is given once, and is \\ or `");
    parser->file->escape = parser->expander.escape = *value;
    return 1;
}

static bool is_blank_or_comment(const char *line)
{
    return !*skip_space(line) || *skip_space(line) == '#';
}

/* Appends `line`, and each that continues it. An escape that is itself escaped continues none. */
static void join_lines(struct parser *parser, const char *line, struct buffer *joined)
{
    while (line) {
        const size_t length = trimmed_length(line);
        size_t escapes = 0;

        while (escapes < length && line[length - 1 - escapes] == parser->expander.escape)
            escapes++;
        buffer_append(joined, line, length - escapes % 2);
        if (escapes % 2 == 0)
            break;
        do
            line = next_line(parser);
        while (line && is_blank_or_comment(line));
    }
    joined->size = trimmed_length(joined->data);
    joined->data[joined->size] = '\0';
}

static int read_keyword(struct instruction *instruction, const char **at, struct error *err)
{
    const size_t length = strcspn(*at, SPACE);
    struct suggestion suggestion = {*at, .length = length};

    for (enum instruction_kind kind = 0; kind < INSTRUCTION_KIND_COUNT; kind++) {
        if (starts_with_word(*at, instruction_name(kind))) {
            instruction->kind = kind;
            *at = skip_space(*at + length);
            return 0;
        }
        suggestion_offer(&suggestion, instruction_name(kind));
    }
    error_set(err, ERROR_NOT_SUPPORTED, "'%.*s' is not an instruction", (int)MIN(length, 40), *at);
    if (suggestion.best)
        error_set(err, err->code, "%s (did you mean %s?)", err->message, suggestion.best);
    return -1;
}

static void append_part(json_object *list, const char *text, size_t length)
{
    SCOPED_FREE char *part = text_copy_n(text, length);

    json_append_text(list, part);
}

/* Returns what follows the flags. */
static const char *read_flags(const struct parser *parser, struct instruction *instruction,
                              const char *at)
{
    while (!strncmp(at, "--", 2)) {
        const size_t length = expand_word_length(at, parser->expander.escape);

        if (length == 2)
            return skip_space(at + length);
        append_part(instruction->flags, at + 2, length - 2);
        at = skip_space(at + length);
    }
    return at;
}

/* Takes `text` as the words if it is a JSON array. Anything else is the shell's form. */
static int read_json_form(struct instruction *instruction, const char *text, struct error *err)
{
    SCOPED_JSON json_object *array = NULL;

    if (*text != '[' || document_parse_utf8(text, strlen(text), &array, err) < 0)
        return 0;
    for (size_t i = 0; i < json_length(array); i++) {
        if (!json_text(json_object_array_get_idx(array, i)))
            return fail(err, ERROR_BAD_USAGE, "the JSON array may hold only strings");
    }
    json_release(&instruction->words);
    instruction->words = TAKE(array);
    instruction->is_exec = true;
    return 0;
}

/* The length of the here-document's opening at `text`, such as <<-"EOF"; 0 if there is none. */
static size_t opening_length(const char *text)
{
    const char *at = text + strspn(text, "0123456789");

    if (strncmp(at, "<<", 2) != 0)
        return 0;
    const char *name = skip_space(at + 2 + (at[2] == '-'));
    const size_t length = *name == '"' || *name == '\''
                              ? MIN((size_t)(strchrnul(name + 1, *name) + 1 - name), strlen(name))
                              : strcspn(name, SPACE "<>;|&()");
    return length > 0 ? (size_t)(name - text) + length : 0;
}

static int read_heredoc(struct parser *parser, struct instruction *instruction, const char *opening,
                        size_t length, struct error *err)
{
    SCOPED_FREE char *word = text_copy_n(opening, length);
    const char *after = strchr(word, '<') + 2;
    const bool strips_tabs = *after == '-';
    const char *quoted = skip_space(after + strips_tabs);
    SCOPED_BUFFER struct buffer name = {0};
    SCOPED_BUFFER struct buffer content = {0};
    const char *line;

    if (json_length(instruction->heredocs) == INSTRUCTION_HEREDOCS_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d here-documents",
                    INSTRUCTION_HEREDOCS_MAX);
    buffer_append(&name, "", 0);
    for (const char *at = quoted; *at; at++)
        buffer_append(&name, at, !strchr("\"'\\", *at));
    while ((line = next_line(parser)) &&
           strcmp(line += strips_tabs ? strspn(line, "\t") : 0, name.data) != 0)
        buffer_printf(&content, "%s\n", line);
    if (!line)
        return fail(err, ERROR_BAD_USAGE, "no line of '%.100s' ends the here-document", name.data);

    json_object *heredoc = json_new_object();
    json_set_text(heredoc, "word", word);
    json_set_text(heredoc, "name", name.data);
    json_set_text(heredoc, "content", content.data ?: "");
    json_set_flag(heredoc, "expands", name.size == strlen(quoted));
    json_append(instruction->heredocs, heredoc);
    return 0;
}

static size_t count_in(const char *text, size_t length, const char *pair)
{
    size_t count = 0;

    for (const char *at = text; (at = memmem(at, length - (size_t)(at - text), pair, 2)); at += 2)
        count++;
    return count;
}

/* Splits `text` into `words`, and reads the here-documents that they open. In the shell's
 * arithmetic, "<<" opens none. */
static int read_words(struct parser *parser, struct instruction *instruction, const char *text,
                      json_object *words, struct error *err)
{
    const enum instruction_kind kind = instruction->kind;
    const bool is_run = kind == INSTRUCTION_RUN;
    const bool has_heredocs = is_run || kind == INSTRUCTION_COPY || kind == INSTRUCTION_ADD;
    size_t sums = 0;

    for (size_t length; *text; text = skip_space(text + length)) {
        length = has_heredocs && sums == 0 ? opening_length(text) : 0;
        if (length > 0 && read_heredoc(parser, instruction, text, length, err) < 0)
            return -1;
        if (length == 0)
            length = expand_word_length(text, parser->expander.escape);
        if (is_run && *text != '"' && *text != '\'') {
            sums += count_in(text, length, "((");
            sums -= MIN(sums, count_in(text, length, "))"));
        }
        append_part(words, text, length);
    }
    return 0;
}

/* NAME=VALUE..., or the older NAME VALUE. */
static int read_pairs(const struct parser *parser, struct instruction *instruction,
                      const char *text, struct error *err)
{
    for (size_t length; *text; text = skip_space(text + length)) {
        length = expand_word_length(text, parser->expander.escape);
        const char *sign = memchr(text, '=', length);

        if (!sign && (json_length(instruction->words) > 0 || !text[length]))
            return fail(err, ERROR_BAD_USAGE, "'%.*s' is not NAME=VALUE", (int)MIN(length, 100),
                        text);
        if (!sign) {
            append_part(instruction->words, text, length);
            json_append_text(instruction->words, skip_space(text + length));
            return 0;
        }
        append_part(instruction->words, text, (size_t)(sign - text));
        append_part(instruction->words, sign + 1, (size_t)(text + length - sign - 1));
    }
    return 0;
}

static int read_from(struct parser *parser, struct instruction *instruction, const char *text,
                     struct error *err)
{
    json_object *words = instruction->words;

    if (read_words(parser, instruction, text, words, err) < 0)
        return -1;
    if (json_length(words) < 2)
        return 0;
    if (json_length(words) != 3 || strcasecmp(instruction_word(instruction, 1), "AS") != 0)
        return instruction_fail_usage(instruction, err);
    SCOPED_FREE char *name = text_copy(instruction_word(instruction, 2));
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    json_object_array_del_idx(words, 1, 2);
    json_append_text(words, name);
    return 0;
}

static int read_command(struct parser *parser, struct instruction *instruction, const char *text,
                        struct error *err)
{
    SCOPED_JSON json_object *unused = json_new_array();

    if (read_json_form(instruction, text, err) < 0)
        return -1;
    if (instruction->is_exec || !*text)
        return 0;
    json_append_text(instruction->words, text);
    return read_words(parser, instruction, text, unused, err);
}

static int read_healthcheck(struct parser *parser, struct instruction *instruction,
                            const char *text, struct error *err)
{
    if (!strcasecmp(text, "NONE"))
        return 0;
    if (starts_with_word(text, "CMD") &&
        read_command(parser, instruction, skip_space(text + strlen("CMD")), err) < 0)
        return -1;
    return json_length(instruction->words) > 0 ? 0 : instruction_fail_usage(instruction, err);
}

void instruction_append_heredocs(const struct instruction *instruction, struct buffer *text)
{
    for (size_t i = 0; i < json_length(instruction->heredocs); i++) {
        json_object *heredoc = json_object_array_get_idx(instruction->heredocs, i);

        buffer_printf(text, "\n%s%s", json_get_text(heredoc, "content"),
                      json_get_text(heredoc, "name"));
    }
}

static int read_instruction(struct parser *parser, struct instruction *instruction,
                            const char *text, bool is_trigger, struct error *err);

static int read_onbuild(struct parser *parser, struct instruction *instruction, const char *text,
                        struct error *err)
{
    SCOPED_DOCKERFILE struct dockerfile inner = {0};
    SCOPED_BUFFER struct buffer whole = {0};

    if (!*text)
        return 0;
    struct instruction *trigger = dockerfile_append(&inner, instruction->line, err);
    if (!trigger || read_instruction(parser, trigger, text, true, err) < 0)
        return -1;
    buffer_printf(&whole, "%s", text);
    instruction_append_heredocs(trigger, &whole);
    json_append_text(instruction->words, whole.data);
    return 0;
}

static int read_arguments(struct parser *parser, struct instruction *instruction, const char *text,
                          struct error *err)
{
    switch (instruction->kind) {
    case INSTRUCTION_RUN:
    case INSTRUCTION_CMD:
    case INSTRUCTION_ENTRYPOINT:
        return read_command(parser, instruction, text, err);
    case INSTRUCTION_SHELL:
        return read_json_form(instruction, text, err);
    case INSTRUCTION_HEALTHCHECK:
        return read_healthcheck(parser, instruction, text, err);
    case INSTRUCTION_ENV:
    case INSTRUCTION_LABEL:
        return read_pairs(parser, instruction, text, err);
    case INSTRUCTION_FROM:
        return read_from(parser, instruction, text, err);
    case INSTRUCTION_ONBUILD:
        return read_onbuild(parser, instruction, text, err);
    case INSTRUCTION_ADD:
    case INSTRUCTION_COPY:
    case INSTRUCTION_VOLUME:
        if (read_json_form(instruction, text, err) < 0)
            return -1;
        return instruction->is_exec
                   ? 0
                   : read_words(parser, instruction, text, instruction->words, err);
    case INSTRUCTION_ARG:
    case INSTRUCTION_EXPOSE:
        return read_words(parser, instruction, text, instruction->words, err);
    default:
        if (*text)
            json_append_text(instruction->words, text);
        return 0;
    }
}

static int read_instruction(struct parser *parser, struct instruction *instruction,
                            const char *text, bool is_trigger, struct error *err)
{
    instruction->text = text_copy(text);
    if (read_keyword(instruction, &text, err) < 0)
        return -1;
    const enum instruction_kind kind = instruction->kind;
    if (is_trigger &&
        (kind == INSTRUCTION_ONBUILD || kind == INSTRUCTION_FROM || kind == INSTRUCTION_MAINTAINER))
        return fail(err, ERROR_BAD_USAGE, "%s cannot follow ONBUILD", instruction_name(kind));
    if (read_arguments(parser, instruction, read_flags(parser, instruction, text), err) < 0)
        return -1;
    return instruction_check(instruction, &parser->expander, err);
}

static int add_instruction(struct parser *parser, const char *line, bool is_trigger,
                           struct error *err)
{
    const unsigned first = parser->line;
    SCOPED_BUFFER struct buffer text = {0};

    join_lines(parser, line, &text);
    if (text.size == 0)
        return 0;
    struct instruction *instruction = dockerfile_append(parser->file, first, err);
    if (!instruction ||
        read_instruction(parser, instruction, skip_space(text.data), is_trigger, err) < 0 ||
        (!is_trigger && dockerfile_check_order(parser->file, err) < 0))
        return is_trigger ? -1 : fail_within(err, "line %u", first);
    return 0;
}

static unsigned line_of(const char *text, const char *at)
{
    unsigned line = 1;

    for (; text < at; text++)
        line += *text == '\n';
    return line;
}

int dockerfile_parse(struct dockerfile *file, const char *text, size_t size, struct error *err)
{
    SCOPED_BUFFER struct buffer copy = {0};
    const char *line;
    int status = 1;

    if (size > DOCKERFILE_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "it is larger than %s",
                    units_format_size(DOCKERFILE_SIZE_MAX).text);
    buffer_append(&copy, "", 0);
    if (unicode_append_file(&copy, text, size, err) < 0)
        return -1;
    if (strlen(copy.data) < copy.size)
        return fail(err, ERROR_BAD_USAGE, "line %u: it has a NUL byte, so it is not text",
                    line_of(copy.data, strchr(copy.data, '\0')));

    struct parser parser = {file, copy.data, .expander = {.escape = '\\', .steps = &(uint64_t){0}}};
    while ((line = next_line(&parser))) {
        const bool is_shebang = parser.line == 1 && !strncmp(line, "#!", 2);

        if (status > 0 && !is_shebang && (status = read_directive(&parser, line, err)) < 0)
            return fail_within(err, "line %u", parser.line);
        if (!is_blank_or_comment(line) && add_instruction(&parser, line, false, err) < 0)
            return -1;
    }
    return file->stage_count > 0 ? 0 : fail(err, ERROR_BAD_USAGE, "it has no FROM");
}

int dockerfile_parse_trigger(struct dockerfile *file, const char *text, struct error *err)
{
    SCOPED_FREE char *copy = text_copy(text);
    struct parser parser = {file, copy, .expander = {.escape = '\\', .steps = &(uint64_t){0}}};

    if (add_instruction(&parser, next_line(&parser) ?: "", true, err) < 0)
        return -1;
    return file->count > 0 ? 0 : fail(err, ERROR_BAD_USAGE, "it is empty");
}
