#include "vmm/image/build/stage_settings.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/unicode.h"
#include "vmm/base/units.h"
#include "vmm/image/build/flags.h"

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
/* The history shares an image's record with its settings, so it keeps only so much. */
#define HISTORY_TEXT_MAX 200
#define HISTORY_ENTRIES_MAX 500
/* What the bound on expansions counts for each port of EXPOSE. */
#define PORT_STEPS 200

json_object *stage_settings_config(const struct stage_settings *settings)
{
    return json_get(settings->document, "config", json_type_object);
}

const char *stage_settings_workdir(const struct stage_settings *settings)
{
    return json_get_text(stage_settings_config(settings), "WorkingDir") ?: "/";
}

/* Returns the member, after replacing one that is missing or of another type. */
static json_object *member(json_object *object, const char *key, json_type type)
{
    if (!json_get(object, key, type))
        json_set(object, key, type == json_type_array ? json_new_array() : json_new_object());
    return json_get(object, key, type);
}

/* Maps the names in the config's Env to their values, in its order. */
static json_object *read_environment(const struct stage_settings *settings)
{
    json_object *list = json_get(stage_settings_config(settings), "Env", json_type_array);
    json_object *by_name = json_new_object();

    for (size_t i = 0; i < json_length(list); i++) {
        const char *variable = json_text(json_object_array_get_idx(list, i)) ?: "";
        SCOPED_FREE char *name = text_copy_n(variable, strcspn(variable, "="));

        if (*name && variable[strlen(name)])
            json_set_text(by_name, name, variable + strlen(name) + 1);
    }
    return by_name;
}

static void append_variable(json_object *list, const char *name, json_object *value)
{
    SCOPED_FREE char *variable = text_format("%s=%s", name, json_text(value));

    json_append_text(list, variable);
}

static void write_environment(struct stage_settings *settings, json_object *by_name)
{
    json_object *list = json_new_array();

    json_object_object_foreach (by_name, name, value) {
        append_variable(list, name, value);
        json_set(settings->variables, name, json_object_get(value));
    }
    json_set(stage_settings_config(settings), "Env", list);
}

void stage_settings_init(struct stage_settings *settings, json_object *document,
                         json_object *arguments)
{
    *settings = (struct stage_settings){
        .document = document, .arguments = arguments ? json_copy(arguments) : json_new_object()};
    settings->variables = json_copy(settings->arguments);
    member(document, "config", json_type_object);

    SCOPED_JSON json_object *environment = read_environment(settings);
    if (!json_get_text(environment, "PATH"))
        json_set_text(environment, "PATH", DEFAULT_PATH);
    write_environment(settings, environment);
}

void stage_settings_free(struct stage_settings *settings)
{
    json_release(&settings->document);
    json_release(&settings->arguments);
    json_release(&settings->variables);
}

json_object *stage_settings_visible_arguments(const struct stage_settings *settings)
{
    SCOPED_JSON json_object *environment = read_environment(settings);
    json_object *list = json_new_array();

    json_object_object_foreach (settings->arguments, name, value) {
        if (!json_get_text(environment, name))
            append_variable(list, name, value);
    }
    return list;
}

json_object *stage_settings_shell_command(const struct stage_settings *settings, const char *line)
{
    json_object *shell = json_get(stage_settings_config(settings), "Shell", json_type_array);
    json_object *command = json_new_array();

    for (size_t i = 0; i < json_length(shell); i++)
        json_append_text(command, json_text(json_object_array_get_idx(shell, i)) ?: "");
    if (json_length(command) == 0) {
        json_append_text(command, "/bin/sh");
        json_append_text(command, "-c");
    }
    json_append_text(command, line);
    return command;
}

void stage_settings_add_history(struct stage_settings *settings, const char *text, bool has_layer)
{
    json_object *history = member(settings->document, "history", json_type_array);
    SCOPED_BUFFER struct buffer valid = {0};

    if (json_length(history) >= HISTORY_ENTRIES_MAX)
        return;
    json_object *entry = json_new_object();
    unicode_append_valid(&valid, text, MIN(strlen(text), HISTORY_TEXT_MAX));
    json_set_text(entry, "created_by", valid.data);
    if (!has_layer)
        json_set_flag(entry, "empty_layer", true);
    json_append(history, entry);
}

struct port_range {
    unsigned long first;
    unsigned long last;
    const char *protocol;
};

/* [[ADDRESS:]HOST_PORT:]PORT[-PORT][/PROTOCOL], of which an image keeps only the end. */
static int parse_ports(const char *word, struct port_range *range, struct error *err)
{
    static const char *const protocols[] = {"tcp", "udp", "sctp"};
    const char *start = strrchr(word, ':') ? strrchr(word, ':') + 1 : word;
    char *end;

    range->last = range->first = strtoul(start, &end, 10);
    if (*end == '-' && isdigit((unsigned char)end[1]))
        range->last = strtoul(end + 1, &end, 10);
    range->protocol = *end ? NULL : protocols[0];
    for (size_t i = 0; *end == '/' && i < ARRAY_LEN(protocols); i++) {
        if (!strcasecmp(end + 1, protocols[i]))
            range->protocol = protocols[i];
    }
    if (!isdigit((unsigned char)*start) || !range->protocol || range->last < range->first ||
        range->last > UINT16_MAX)
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not PORT[-PORT][/PROTOCOL]", word);
    return 0;
}

static bool is_signal(const char *word)
{
    const char *name = word + (strncasecmp(word, "SIG", 3) ? 0 : 3);
    char *end;
    const unsigned long number = strtoul(word, &end, 10);

    for (int each = 1; each < NSIG; each++) {
        if (sigabbrev_np(each) && !strcasecmp(name, sigabbrev_np(each)))
            return true;
    }
    return (!*end && number > 0 && number < NSIG) || !strncasecmp(name, "RTMIN", 5) ||
           !strncasecmp(name, "RTMAX", 5);
}

int stage_settings_check_word(enum instruction_kind kind, size_t index, const char *word,
                              struct error *err)
{
    const bool is_name = (kind == INSTRUCTION_ENV || kind == INSTRUCTION_LABEL) && index % 2 == 0;

    if (kind == INSTRUCTION_EXPOSE && *word && !strpbrk(word, " \t"))
        return parse_ports(word, &(struct port_range){0}, err);
    if (kind == INSTRUCTION_STOPSIGNAL && !is_signal(word))
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not a signal", word);
    if ((is_name || kind == INSTRUCTION_ARG) && (!*word || *word == '='))
        return fail(err, ERROR_BAD_USAGE, "a name is empty");
    if (is_name && kind == INSTRUCTION_ENV && strchr(word, '='))
        return fail(err, ERROR_BAD_USAGE, "the name '%.100s' has an '='", word);
    if (!*word && (kind == INSTRUCTION_VOLUME || kind == INSTRUCTION_FROM))
        return fail(err, ERROR_BAD_USAGE, "%s has an empty word", instruction_name(kind));
    return 0;
}

static char *expand_at(const struct instruction *instruction, size_t index,
                       const struct expander *expander, struct error *err)
{
    SCOPED_FREE char *word = expand_word(expander, instruction_word(instruction, index), err);

    return !word || stage_settings_check_word(instruction->kind, index, word, err) < 0 ? NULL
                                                                                       : TAKE(word);
}

static int set_pairs(json_object *into, const struct instruction *instruction,
                     const struct expander *expander, struct error *err)
{
    for (size_t i = 0; i < json_length(instruction->words); i += 2) {
        SCOPED_FREE char *name = expand_at(instruction, i, expander, err);
        SCOPED_FREE char *value = name ? expand_at(instruction, i + 1, expander, err) : NULL;

        if (!value)
            return -1;
        json_set_text(into, name, value);
    }
    return 0;
}

/* Every value is expanded with the variables as they were before the instruction. */
static int set_environment(struct stage_settings *settings, const struct instruction *instruction,
                           const struct expander *expander, struct error *err)
{
    SCOPED_JSON json_object *environment = read_environment(settings);

    if (set_pairs(environment, instruction, expander, err) < 0)
        return -1;
    write_environment(settings, environment);
    return 0;
}

/* A default that does not apply is not expanded, so that its ${NAME?} does not fail. */
static int declare_arguments(struct stage_settings *settings, const struct instruction *instruction,
                             const struct expander *expander,
                             const struct argument_sources *sources, struct error *err)
{
    SCOPED_JSON json_object *environment = read_environment(settings);

    for (size_t i = 0; i < json_length(instruction->words); i++) {
        const char *word = instruction_word(instruction, i);
        const char *sign = strchr(word, '=');
        SCOPED_FREE char *written = text_copy_n(word, strcspn(word, "="));
        SCOPED_FREE char *name = expand_word(expander, written, err);

        if (!name || stage_settings_check_word(INSTRUCTION_ARG, i, name, err) < 0)
            return -1;
        const char *given = json_get_text(sources->given, name);
        SCOPED_FREE char *value =
            sign && !given ? expand_word(expander, sign + 1, err)
                           : text_copy(given ? given : json_get_text(sources->global, name));
        if (!value && sign)
            return -1;
        if (value)
            json_set_text(settings->arguments, name, value);
        if (value && !json_get_text(environment, name))
            json_set_text(settings->variables, name, value);
    }
    return 0;
}

static int expose(json_object *ports, char *words, const struct expander *expander,
                  struct error *err)
{
    struct port_range range;
    char name[32];

    for (const char *word; (word = strsep(&words, " \t"));) {
        if (*word && (parse_ports(word, &range, err) < 0 ||
                      expand_charge(expander, (range.last - range.first) * PORT_STEPS, err) < 0))
            return -1;
        for (; *word && range.first <= range.last; range.first++) {
            snprintf(name, sizeof(name), "%lu/%s", range.first, range.protocol);
            json_set(ports, name, json_new_object());
        }
    }
    return 0;
}

/* For the instructions that take each word by itself. */
static int set_word(struct stage_settings *settings, enum instruction_kind kind, char *word,
                    const struct expander *expander, struct error *err)
{
    json_object *config = stage_settings_config(settings);
    char path[PATH_MAX];

    if (kind == INSTRUCTION_EXPOSE)
        return expose(member(config, "ExposedPorts", json_type_object), word, expander, err);
    if (kind == INSTRUCTION_VOLUME)
        json_set(member(config, "Volumes", json_type_object), word, json_new_object());
    else if (kind != INSTRUCTION_WORKDIR)
        json_set_text(config, kind == INSTRUCTION_USER ? "User" : "StopSignal", word);
    else if (pathname_fold(stage_settings_workdir(settings), word, path))
        json_set_text(config, "WorkingDir", path);
    else
        return fail(err, ERROR_TOO_LARGE, "the path is over %d bytes long", PATH_MAX - 1);
    return 0;
}

static int set_words(struct stage_settings *settings, const struct instruction *instruction,
                     const struct expander *expander, struct error *err)
{
    for (size_t i = 0; i < json_length(instruction->words); i++) {
        SCOPED_FREE char *word = expand_at(instruction, i, expander, err);

        if (!word || set_word(settings, instruction->kind, word, expander, err) < 0)
            return -1;
    }
    return 0;
}

/* An ENTRYPOINT clears a CMD that came with the base image. */
static void set_command(struct stage_settings *settings, const struct instruction *instruction)
{
    json_object *config = stage_settings_config(settings);
    const bool is_cmd = instruction->kind == INSTRUCTION_CMD;

    json_set(config, is_cmd ? "Cmd" : "Entrypoint",
             instruction->is_exec || !instruction_word(instruction, 0)
                 ? json_copy(instruction->words)
                 : stage_settings_shell_command(settings, instruction_word(instruction, 0)));
    settings->has_own_cmd |= is_cmd;
    if (!settings->has_own_cmd)
        json_object_object_del(config, "Cmd");
}

static int set_healthcheck(struct stage_settings *settings, const struct instruction *instruction,
                           const struct expander *expander, struct error *err)
{
    static const char *const names[][2] = {{"interval", "Interval"},
                                           {"timeout", "Timeout"},
                                           {"start-period", "StartPeriod"},
                                           {"start-interval", "StartInterval"},
                                           {"retries", "Retries"}};
    SCOPED_JSON json_object *flags = flags_read(instruction, expander, err);
    const size_t count = json_length(instruction->words);
    int64_t value;

    if (!flags)
        return -1;
    json_object *check = json_new_object();
    json_object *test = member(check, "Test", json_type_array);
    json_append_text(test, count == 0 ? "NONE" : instruction->is_exec ? "CMD" : "CMD-SHELL");
    for (size_t i = 0; i < count; i++)
        json_append_text(test, instruction_word(instruction, i));
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        if (json_get_int(flags, names[i][0], 1, INT64_MAX, &value))
            json_set_int(check, names[i][1], value);
    }
    json_set(stage_settings_config(settings), "Healthcheck", check);
    return 0;
}

static int dispatch(struct stage_settings *settings, const struct instruction *instruction,
                    const struct expander *expander, const struct argument_sources *sources,
                    struct error *err)
{
    json_object *config = stage_settings_config(settings);

    switch (instruction->kind) {
    case INSTRUCTION_ARG:
        return declare_arguments(settings, instruction, expander, sources, err);
    case INSTRUCTION_ENV:
        return set_environment(settings, instruction, expander, err);
    case INSTRUCTION_LABEL:
        return set_pairs(member(config, "Labels", json_type_object), instruction, expander, err);
    case INSTRUCTION_HEALTHCHECK:
        return set_healthcheck(settings, instruction, expander, err);
    case INSTRUCTION_CMD:
    case INSTRUCTION_ENTRYPOINT:
        set_command(settings, instruction);
        return 0;
    case INSTRUCTION_SHELL:
        json_set(config, "Shell", json_copy(instruction->words));
        return 0;
    case INSTRUCTION_MAINTAINER:
        json_set_text(settings->document, "author", instruction_word(instruction, 0));
        return 0;
    case INSTRUCTION_ONBUILD:
        json_append_text(member(config, "OnBuild", json_type_array),
                         instruction_word(instruction, 0));
        return 0;
    default:
        return set_words(settings, instruction, expander, err);
    }
}

int stage_settings_apply(struct stage_settings *settings, const struct instruction *instruction,
                         const struct expander *expander, const struct argument_sources *sources,
                         struct error *err)
{
    size_t config_size;
    size_t arguments_size;

    if (dispatch(settings, instruction, expander, sources, err) < 0)
        return -1;
    json_format(stage_settings_config(settings), false, &config_size);
    json_format(settings->arguments, false, &arguments_size);
    if (config_size + arguments_size > SETTINGS_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "the image's settings and arguments are over %s",
                    units_format_size(SETTINGS_SIZE_MAX).text);
    return expand_charge(expander, config_size + arguments_size, err);
}
