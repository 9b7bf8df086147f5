#include "vmm/cli/run_options.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/units.h"
#include "vmm/base/usage.h"
#include "vmm/cli/actions.h"

int word_list_add(struct word_list *list, const char *word, struct error *err)
{
    /* The array, with its final NULL, is full whenever the count is 0 or a power of two. */
    if (powerof2(list->count)) {
        const char **grown = reallocarray(list->words, 2 * list->count + 2, sizeof(*grown));
        if (!grown)
            return fail_memory(err);
        list->words = grown;
    }
    list->words[list->count++] = word;
    list->words[list->count] = NULL;
    return 0;
}

void run_options_free(struct run_options *options)
{
    for (size_t i = 0; i < options->copy_path_count; i++)
        copy_path_close(&options->copy_paths[i]);
    free(options->copy_paths);
    policy_free(&options->policy);
    free(options->labels.words);
    free(options->allow.words);
    free(options->secrets.words);
    free(options->env.words);
    free(options->exclude.words);
    free(options->inputs.words);
    free(options->outputs.words);
}

static int read_flag(bool *flag, const char *value, struct error *err)
{
    (void)value;
    (void)err;
    *flag = true;
    return 0;
}

static int read_text(const char **text, const char *value, struct error *err)
{
    *text = value;
    return *value ? 0 : fail(err, ERROR_BAD_USAGE, "the value is empty");
}

/* For options that restrict the caller, such as --policy. Repeating one is an error, so arguments
 * appended after an orchestrator's own cannot override them. */
static int read_once(const char **text, const char *value, struct error *err)
{
    return *text ? fail(err, ERROR_BAD_USAGE, "it is given twice") : read_text(text, value, err);
}

static int read_size(uint64_t *bytes, const char *value, struct error *err)
{
    if (units_parse_size(value, bytes, err) < 0)
        return -1;
    return *bytes ? 0 : fail(err, ERROR_BAD_USAGE, "the size must be more than 0");
}

static int read_duration(int64_t *span, const char *value, struct error *err)
{
    if (units_parse_duration(value, span, err) < 0)
        return -1;
    return *span ? 0 : fail(err, ERROR_BAD_USAGE, "the time must be more than 0");
}

static int read_timeout(int64_t *span, const char *value, struct error *err)
{
    *span = NO_DEADLINE;
    return strcasecmp(value, "none") ? read_duration(span, value, err) : 0;
}

static int read_cpus(unsigned *cpus, const char *value, struct error *err)
{
    unsigned long number = value[strspn(value, "0123456789")] ? 0 : strtoul(value, NULL, 10);

    if (number < 1 || number > VM_CPUS_MAX)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a whole number from 1 to %d", value,
                    VM_CPUS_MAX);
    *cpus = (unsigned)number;
    return 0;
}

static int read_host(struct word_list *list, const char *value, struct error *err)
{
    struct requested_host requested_host;

    return requested_host_parse(value, false, &requested_host, err) < 0
               ? -1
               : word_list_add(list, value, err);
}

static int read_secret(struct word_list *list, const char *value, struct error *err)
{
    struct requested_host requested_host;

    return requested_host_parse(value, true, &requested_host, err) < 0
               ? -1
               : word_list_add(list, value, err);
}

/* Defines an option's `apply`, which reads its value into one member. */
#define SETTER(name, read, member)                                                                 \
    static int name(struct run_options *options, const char *value, struct error *err)             \
    {                                                                                              \
        return read(&options->member, value, err);                                                 \
    }

SETTER(set_json, read_flag, json)
SETTER(set_image, read_text, request.image)
SETTER(set_engine, read_text, request.engine)
SETTER(set_connect, read_once, connect)
SETTER(add_input, word_list_add, inputs)
SETTER(add_output, word_list_add, outputs)
SETTER(set_changes, read_text, changes)
SETTER(set_overwrite, read_flag, overwrite)
SETTER(add_exclude, word_list_add, exclude)
SETTER(add_env, word_list_add, env)
SETTER(add_allow, read_host, allow)
SETTER(add_secret, read_secret, secrets)
SETTER(set_workdir, read_text, request.workdir)
SETTER(set_user, read_text, request.user)
SETTER(set_timeout, read_timeout, request.timeout)
SETTER(set_cpu_time, read_duration, request.cpu_time)
SETTER(set_memory, read_size, request.vm_size.memory)
SETTER(set_disk, read_size, request.vm_size.disk)
SETTER(set_cpus, read_cpus, request.vm_size.cpus)
SETTER(set_max_output, read_size, request.io.max_output)
SETTER(set_terminal, read_flag, request.io.terminal)
SETTER(set_no_stdin, read_flag, no_stdin)
SETTER(set_weak_jail, read_flag, request.allow_weak_jail)
SETTER(set_cold, read_flag, request.cold)
SETTER(set_policy, read_once, policy_file)
SETTER(set_audit, read_once, request.audit_file)
SETTER(set_audit_key, read_once, request.audit_key_file)
SETTER(set_task, read_once, request.task)
SETTER(add_label, word_list_add, labels)
SETTER(set_dry_run, read_flag, request.dry_run)
SETTER(set_help, read_flag, help)

static const struct run_option shared_options[] = {
    {"--json", NULL, NULL, "print one result document instead of streaming", set_json,
     OPTIONS_COMMON},
    {"--image", NULL, "IMAGE", "the root image (the one called default)", set_image, OPTIONS_IMAGE},
    {"--engine", NULL, "NAME", "auto, kvm, qemu or libvirt ($MAYFLY_ENGINE, or auto)", set_engine,
     OPTIONS_COMMON},
    {"--connect", NULL, "URI", "the libvirt to use ($MAYFLY_CONNECT, or the user's own)",
     set_connect, OPTIONS_COMMON},
    {"--in", NULL, "HOST[:GUEST]", "copy a file or folder in; repeatable", add_input,
     OPTIONS_COMMON},
    {"--out", NULL, "GUEST[:HOST]", "copy a file or folder back; repeatable", add_output,
     OPTIONS_OUT},
    {"--changes", NULL, "[GUEST:]DIR", "put what changed in the copied-in folder in DIR",
     set_changes, OPTIONS_CHANGES},
    {"--overwrite", NULL, NULL, "fill a non-empty folder; let a failed run replace files",
     set_overwrite, OPTIONS_OUT},
    {"--exclude", NULL, "GLOB", "leave matching paths out of copies; repeatable", add_exclude,
     OPTIONS_COMMAND},
    {"--env", "-e", "NAME=VALUE", "set a variable; repeatable. None is inherited", add_env,
     OPTIONS_COMMAND},
    {"--workdir", "-w", "GUEST", "the working directory (the image's)", set_workdir,
     OPTIONS_COMMAND},
    {"--user", "-u", "USER[:GROUP]", "who runs the command (the image's user)", set_user,
     OPTIONS_COMMAND},
    {"--allow", NULL, "HOST[:PORT]", "let it reach HOST (ports 80 and 443); repeatable", add_allow,
     OPTIONS_COMMON},
    {"--secret", NULL, "NAME@HOST", "send $NAME to HOST for it, unseen by it; repeatable",
     add_secret, OPTIONS_COMMON},
    {"--timeout", NULL, "TIME", "such as 500ms, 90s, 2m or none (60s; none with -t)", set_timeout,
     OPTIONS_COMMON},
    {"--cpu-time", NULL, "TIME", "a limit on CPU time (none)", set_cpu_time, OPTIONS_COMMON},
    {"--memory", NULL, "SIZE", "such as 256M or 2G (512M)", set_memory, OPTIONS_COMMON},
    {"--disk", NULL, "SIZE", "room for all that the task writes (1G)", set_disk, OPTIONS_COMMON},
    {"--cpus", NULL, "N", "virtual CPUs (1)", set_cpus, OPTIONS_COMMON},
    {"--max-output", NULL, "SIZE", "what --json keeps of each stream (16M)", set_max_output,
     OPTIONS_COMMON},
    {"--tty", "-t", NULL, "give the command a terminal", set_terminal, OPTIONS_COMMAND},
    {"--no-stdin", "-n", NULL, "do not read standard input", set_no_stdin, OPTIONS_COMMON},
    {"--allow-weak-jail", NULL, NULL, "run QEMU even without namespaces or Landlock", set_weak_jail,
     OPTIONS_COMMON},
    {"--cold", NULL, NULL, "boot afresh instead of cloning a template", set_cold, OPTIONS_COMMON},
    {"--policy", NULL, "FILE", "deny whatever FILE does not grant ($MAYFLY_POLICY)", set_policy,
     OPTIONS_COMMON},
    {"--dry-run", NULL, NULL, "say what the request would get, and start no VM", set_dry_run,
     OPTIONS_COMMON},
    {"--task", NULL, "ID", "the task whose history this joins", set_task, OPTIONS_COMMON},
    {"--label", NULL, "KEY=VALUE", "a label for the audit log; repeatable", add_label,
     OPTIONS_COMMON},
    {"--audit", NULL, "FILE", "the audit log ($MAYFLY_AUDIT, or one in the state folder)",
     set_audit, OPTIONS_COMMON},
    {"--audit-key", NULL, "FILE", "a key for the log's chain ($MAYFLY_AUDIT_KEY_FILE)",
     set_audit_key, OPTIONS_COMMON},
    {"--help", "-h", NULL, NULL, set_help, OPTIONS_COMMON},
    {0},
};

static bool is_left_out(const struct run_syntax *syntax, const struct run_option *option)
{
    for (const char *const *name = syntax->without; name && *name; name++) {
        if (!strcmp(*name, option->name))
            return true;
    }
    return false;
}

/* Iterates over a command's options, its own first. Start *index at 0. Returns NULL at the end. */
static const struct run_option *next_option(const struct run_syntax *syntax, size_t *index)
{
    size_t own = 0;

    while (syntax->own && syntax->own[own].name)
        own++;
    if (*index < own)
        return &syntax->own[(*index)++];
    while (shared_options[*index - own].name) {
        const struct run_option *option = &shared_options[(*index)++ - own];
        if ((option->group & syntax->groups) && !is_left_out(syntax, option))
            return option;
    }
    return NULL;
}

static void print_help(const struct run_syntax *syntax)
{
    const struct run_option *option;

    fputs(syntax->usage, stdout);
    usage_begin_options();
    for (size_t index = 0; (option = next_option(syntax, &index));) {
        const char *letter = option->alias ? option->alias + strlen("-") : "";

        if (option->apply != set_help)
            usage_print_option(*letter, option->name + strlen("--"), option->value, option->help);
    }
    usage_print_title("Examples");
    usage_print_examples(syntax->examples);
}

static int fail_unknown(const struct run_syntax *syntax, const char *given, size_t length,
                        struct error *err)
{
    struct suggestion word = {given, .length = length};
    const struct run_option *option;

    for (size_t index = 0; (option = next_option(syntax, &index));)
        suggestion_offer(&word, option->name);
    return usage_fail_option(&word, syntax->command, err);
}

static bool name_equals(const char *name, const char *word, size_t length)
{
    return name && strlen(name) == length && !strncmp(name, word, length);
}

/* Applies the option at **rest, and moves *rest past it and its value. */
static int take_option(struct run_options *options, const struct run_syntax *syntax, char ***rest,
                       struct error *err)
{
    const char *word = *(*rest)++;
    size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : NULL;
    const struct run_option *option;
    size_t index = 0;

    do
        option = next_option(syntax, &index);
    while (option && !name_equals(option->name, word, length) &&
           !name_equals(option->alias, word, length));
    if (!option)
        return fail_unknown(syntax, word, length, err);
    if (value && !option->value)
        return fail(err, ERROR_BAD_USAGE, "%s takes no value", option->name);
    if (!value && option->value) {
        if (!**rest || !strcmp(**rest, "--"))
            return fail(err, ERROR_BAD_USAGE, "%s needs a value: %s", option->name, option->value);
        value = *(*rest)++;
    }
    return option->apply(options, value, err) < 0 ? fail_within(err, "%s", option->name) : 0;
}

/* After a usage error, looks for --json in the remaining arguments, so that the error is still
 * reported as JSON. */
static void find_json(struct run_options *options, char **rest)
{
    for (; *rest && strcmp(*rest, "--") != 0; rest++)
        options->json |= !strcmp(*rest, "--json");
}

static void take_environment(struct run_options *options)
{
    const struct {
        const char *variable;
        const char **setting;
    } settings[] = {
        {"MAYFLY_ENGINE", &options->request.engine},
        {"MAYFLY_POLICY", &options->policy_file},
        {"MAYFLY_AUDIT", &options->request.audit_file},
        {"MAYFLY_AUDIT_KEY_FILE", &options->request.audit_key_file},
    };

    for (size_t i = 0; i < ARRAY_LEN(settings); i++) {
        if (!*settings[i].setting)
            *settings[i].setting = setting_from_environment(settings[i].variable);
    }
}

int run_options_parse(struct run_options *options, const struct run_syntax *syntax, int argc,
                      char **argv, struct error *err)
{
    char **rest = argv + MIN(argc, 1);

    while (*rest && strcmp(*rest, "--") != 0 && !options->help) {
        if (**rest == '-') {
            if (take_option(options, syntax, &rest, err) == 0)
                continue;
            find_json(options, rest);
            return -1;
        }
        if (!syntax->takes_operand || options->operand)
            break;
        options->operand = *rest++;
    }
    if (options->help) {
        print_help(syntax);
        return 0;
    }
    rest += *rest && !strcmp(*rest, "--");
    if (*rest && syntax->takes_operand && !options->operand && !(syntax->groups & OPTIONS_COMMAND))
        options->operand = *rest++;
    if (*rest && !(syntax->groups & OPTIONS_COMMAND))
        return fail(err, ERROR_BAD_USAGE, "unexpected argument '%s'", *rest);
    options->request.command = (const char *const *)rest;
    options->request.labels = options->labels.words;
    options->request.requested_egress =
        (struct requested_egress){.allow = options->allow.words, .secrets = options->secrets.words};
    options->request.env = options->env.words;
    options->request.exclude = options->exclude.words;
    if (options->connect && engine_connect(options->connect, &options->request.engine, err) < 0)
        return -1;
    take_environment(options);
    return 0;
}
