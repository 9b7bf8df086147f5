/* The list of instructions, and the rules that each must meet. dockerfile_parse.c reads text. */
#include "vmm/image/build/dockerfile.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/image/build/dockerfile_check.h"
#include "vmm/image/build/flags.h"
#include "vmm/image/build/stage_settings.h"

#define MANY SIZE_MAX

static const struct {
    const char *name;
    size_t words_min;
    size_t words_max;
    bool expands;      /* the builder replaces variables in its words */
    const char *usage; /* for an error about their number */
} kinds[INSTRUCTION_KIND_COUNT] = {
    [INSTRUCTION_ADD] = {"ADD", 2, MANY, true, "SOURCE... DESTINATION"},
    [INSTRUCTION_ARG] = {"ARG", 1, MANY, true, "NAME[=DEFAULT]..."},
    [INSTRUCTION_CMD] = {"CMD", 0, MANY, false, "a command"},
    [INSTRUCTION_COPY] = {"COPY", 2, MANY, true, "SOURCE... DESTINATION"},
    [INSTRUCTION_ENTRYPOINT] = {"ENTRYPOINT", 0, MANY, false, "a command"},
    [INSTRUCTION_ENV] = {"ENV", 2, MANY, true, "NAME=VALUE..."},
    [INSTRUCTION_EXPOSE] = {"EXPOSE", 1, MANY, true, "PORT[/PROTOCOL]..."},
    [INSTRUCTION_FROM] = {"FROM", 1, 2, true, "IMAGE [AS NAME]"},
    [INSTRUCTION_HEALTHCHECK] = {"HEALTHCHECK", 0, MANY, false, "NONE, or CMD and a command"},
    [INSTRUCTION_LABEL] = {"LABEL", 2, MANY, true, "NAME=VALUE..."},
    [INSTRUCTION_MAINTAINER] = {"MAINTAINER", 1, 1, false, "a name"},
    [INSTRUCTION_ONBUILD] = {"ONBUILD", 1, 1, false, "an instruction"},
    [INSTRUCTION_RUN] = {"RUN", 1, MANY, false, "a command"},
    [INSTRUCTION_SHELL] = {"SHELL", 1, MANY, false, "a JSON array of strings"},
    [INSTRUCTION_STOPSIGNAL] = {"STOPSIGNAL", 1, 1, true, "a signal"},
    [INSTRUCTION_USER] = {"USER", 1, 1, true, "USER[:GROUP]"},
    [INSTRUCTION_VOLUME] = {"VOLUME", 1, MANY, true, "PATH..."},
    [INSTRUCTION_WORKDIR] = {"WORKDIR", 1, 1, true, "a path"},
};

const char *instruction_name(enum instruction_kind kind)
{
    return kinds[kind].name;
}

const char *instruction_word(const struct instruction *instruction, size_t index)
{
    return json_text(json_object_array_get_idx(instruction->words, index));
}

json_object *instruction_heredoc(const struct instruction *instruction, const char *word)
{
    for (size_t i = 0; i < json_length(instruction->heredocs); i++) {
        json_object *heredoc = json_object_array_get_idx(instruction->heredocs, i);

        if (!strcmp(json_get_text(heredoc, "word"), word))
            return heredoc;
    }
    return NULL;
}

bool source_is_url(const char *source)
{
    return !strncmp(source, "http://", strlen("http://")) ||
           !strncmp(source, "https://", strlen("https://"));
}

int source_check(enum instruction_kind kind, const char *source, struct error *err)
{
    const size_t length = strcspn(source, "#?");
    const bool is_git = !strncmp(source, "git@", strlen("git@")) ||
                        !strncmp(source, "git://", strlen("git://")) ||
                        !strncmp(source, "ssh://", strlen("ssh://")) ||
                        (source_is_url(source) && !strncmp(source + length - 4, ".git", 4));

    if (kind == INSTRUCTION_COPY && source_is_url(source))
        return fail(err, ERROR_BAD_USAGE, "COPY cannot fetch a URL: use ADD");
    if (kind == INSTRUCTION_ADD && is_git)
        return fail(err, ERROR_NOT_SUPPORTED,
                    "ADD of a Git repository is not supported: use RUN git clone");
    return 0;
}

void dockerfile_free(struct dockerfile *file)
{
    for (size_t i = 0; i < file->count; i++) {
        free(file->instructions[i].text);
        json_release(&file->instructions[i].flags);
        json_release(&file->instructions[i].words);
        json_release(&file->instructions[i].heredocs);
    }
    free(file->instructions);
    *file = (struct dockerfile){0};
}

struct instruction *dockerfile_append(struct dockerfile *file, unsigned line, struct error *err)
{
    if (file->count == DOCKERFILE_INSTRUCTIONS_MAX) {
        error_set(err, ERROR_TOO_LARGE, "there are more than %d instructions",
                  DOCKERFILE_INSTRUCTIONS_MAX);
        return NULL;
    }
    if ((file->count & (file->count + 1)) == 0)
        file->instructions =
            memory_resize(file->instructions, 2 * file->count + 1, sizeof(*file->instructions));
    file->instructions[file->count] = (struct instruction){.line = line,
                                                           .flags = json_new_array(),
                                                           .words = json_new_array(),
                                                           .heredocs = json_new_array(),
                                                           .archive = -1};
    return &file->instructions[file->count++];
}

int instruction_fail_usage(const struct instruction *instruction, struct error *err)
{
    return fail(err, ERROR_BAD_USAGE, "%s needs %s", kinds[instruction->kind].name,
                kinds[instruction->kind].usage);
}

static int check_word(const struct instruction *instruction, size_t index,
                      const struct expander *expander, struct error *err)
{
    const enum instruction_kind kind = instruction->kind;
    json_object *heredoc = instruction_heredoc(instruction, instruction_word(instruction, index));
    const bool is_last = index + 1 == json_length(instruction->words);

    if (heredoc && is_last)
        return fail(err, ERROR_BAD_USAGE, "the destination cannot be a here-document");
    if (heredoc && !json_get_flag(heredoc, "expands"))
        return 0;
    SCOPED_FREE char *word = heredoc
                                 ? expand_document(expander, json_get_text(heredoc, "content"), err)
                                 : expand_word(expander, instruction_word(instruction, index), err);
    if (!word)
        return -1;
    if (heredoc)
        return 0;
    if (kind == INSTRUCTION_ADD || kind == INSTRUCTION_COPY)
        return is_last ? 0 : source_check(kind, word, err);
    return expand_is_unknown(expander, word) ? 0
                                             : stage_settings_check_word(kind, index, word, err);
}

int instruction_check(const struct instruction *instruction, const struct expander *expander,
                      struct error *err)
{
    const enum instruction_kind kind = instruction->kind;
    const size_t count = json_length(instruction->words);
    const bool has_pairs = kind == INSTRUCTION_ENV || kind == INSTRUCTION_LABEL;

    if (json_length(instruction->flags) > INSTRUCTION_FLAGS_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d flags", INSTRUCTION_FLAGS_MAX);
    SCOPED_JSON json_object *flags = flags_read(instruction, expander, err);
    if (!flags)
        return -1;
    if (count < kinds[kind].words_min || count > kinds[kind].words_max || (has_pairs && count % 2))
        return instruction_fail_usage(instruction, err);
    for (size_t i = 0; kinds[kind].expands && i < count; i++) {
        if (check_word(instruction, i, expander, err) < 0)
            return -1;
    }
    return 0;
}

static int check_stage_name(const struct dockerfile *file, const char *name, struct error *err)
{
    if (!islower((unsigned char)*name) ||
        name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_.-")])
        return fail(err, ERROR_BAD_USAGE,
                    "'%.100s' is not a stage's name: a letter, and then letters, digits, '_', '.' "
                    "and '-'",
                    name);
    for (const struct instruction *each = file->instructions;
         each < file->instructions + file->count - 1; each++) {
        if (each->kind == INSTRUCTION_FROM && !strcmp(instruction_word(each, 1) ?: "", name))
            return fail(err, ERROR_BAD_USAGE, "line %u has a stage named '%.100s' already",
                        each->line, name);
    }
    return 0;
}

int dockerfile_check_order(struct dockerfile *file, struct error *err)
{
    const struct instruction *last = &file->instructions[file->count - 1];

    if (last->kind != INSTRUCTION_FROM)
        return file->stage_count > 0 || last->kind == INSTRUCTION_ARG
                   ? 0
                   : fail(err, ERROR_BAD_USAGE, "only ARG may come before the first FROM");
    if (++file->stage_count > DOCKERFILE_STAGES_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d stages", DOCKERFILE_STAGES_MAX);
    return instruction_word(last, 1) ? check_stage_name(file, instruction_word(last, 1), err) : 0;
}

struct instruction *dockerfile_add(struct dockerfile *file, enum instruction_kind kind,
                                   const char *const *flags, const char *const *words, bool is_exec,
                                   struct error *err)
{
    const struct expander literal = {.is_literal = true, .steps = &(uint64_t){0}};
    struct instruction *added = dockerfile_append(file, (unsigned)file->count + 1, err);
    SCOPED_BUFFER struct buffer text = {0};

    if (!added)
        return NULL;
    buffer_printf(&text, "%s", kinds[kind].name);
    for (; flags && *flags; flags++) {
        buffer_printf(&text, " --%s", *flags);
        json_append_text(added->flags, *flags);
    }
    for (; *words; words++) {
        buffer_printf(&text, " %s", *words);
        json_append_text(added->words, *words);
    }
    added->kind = kind;
    added->is_exec = is_exec;
    added->text = TAKE(text.data);
    return instruction_check(added, &literal, err) < 0 || dockerfile_check_order(file, err) < 0
               ? NULL
               : added;
}
