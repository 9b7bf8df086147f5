#include "vmm/image/build/flags.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/units.h"
#include "vmm/image/build/file_mode.h"
#include "vmm/image/reference.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Checks a value, and sets the member `key` of `into`. */
typedef int value_reader(json_object *into, const char *key, const char *value, struct error *err);

static int read_text(json_object *into, const char *key, const char *value, struct error *err)
{
    (void)err;
    if (*value)
        json_set_text(into, key, value);
    return 0;
}

static int read_boolean(json_object *into, const char *key, const char *value, struct error *err)
{
    const bool is_true = !strcasecmp(value, "true") || !strcmp(value, "1");

    if (!is_true && strcasecmp(value, "false") != 0 && strcmp(value, "0") != 0)
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not true or false", value);
    json_set_flag(into, key, is_true);
    return 0;
}

static int read_opposite(json_object *into, const char *key, const char *value, struct error *err)
{
    if (read_boolean(into, key, value, err) < 0)
        return -1;
    json_set_flag(into, key, !json_get_flag(into, key));
    return 0;
}

static int read_number(json_object *into, const char *key, const char *value, struct error *err)
{
    const bool is_mode = !strcmp(key, "mode");
    char *end;
    const unsigned long long number = strtoull(value, &end, is_mode ? 8 : 10);

    if (!isdigit((unsigned char)*value) || *end || number > (is_mode ? 07777 : INT32_MAX))
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not %s", value,
                    is_mode ? "an octal mode" : "a whole number");
    json_set_int(into, key, (int64_t)number);
    return 0;
}

static int read_duration(json_object *into, const char *key, const char *value, struct error *err)
{
    int64_t duration;

    if (units_parse_duration(value, &duration, err) < 0)
        return -1;
    json_set_int(into, key, duration);
    return 0;
}

static int read_size(json_object *into, const char *key, const char *value, struct error *err)
{
    uint64_t size;

    if (units_parse_size(value, &size, err) < 0)
        return -1;
    json_set_int(into, key, (int64_t)MIN(size, INT64_MAX));
    return 0;
}

static int read_chmod(json_object *into, const char *key, const char *value, struct error *err)
{
    if (*value && !file_mode_apply(value, &(mode_t){0}))
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not a mode such as 755 or u=rwX,go=rX",
                    value);
    return read_text(into, key, value, err);
}

static int read_checksum(json_object *into, const char *key, const char *value, struct error *err)
{
    SCOPED_FREE char *lower = text_copy(value);

    for (char *at = lower; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    if (!image_digest_hex(lower))
        return fail(err, ERROR_NOT_SUPPORTED, "it must be sha256: and 64 hexadecimal digits");
    return read_text(into, key, lower, err);
}

static int read_choice(json_object *into, const char *key, const char *value, struct error *err)
{
    const struct {
        const char *key;
        const char *const *values;
    } choices[] = {
        {"network", WORDS("default", "none")},
        {"security", WORDS("sandbox")},
        {"sharing", WORDS("shared", "private", "locked")},
        {"type", WORDS("bind", "cache", "secret", "tmpfs")},
    };

    for (size_t i = 0; i < ARRAY_LEN(choices); i++) {
        for (size_t j = 0; !strcmp(key, choices[i].key) && choices[i].values[j]; j++) {
            if (!strcasecmp(value, choices[i].values[j]))
                return read_text(into, key, choices[i].values[j], err);
        }
    }
    return fail(err, ERROR_NOT_SUPPORTED, "'%.100s' is not supported", value);
}

enum mount_type {
    BIND = 1,
    CACHE = 2,
    SECRET = 4,
    TMPFS = 8,
    ANY = 15
};

static const struct mount_option {
    const char *name;
    const char *key;
    value_reader *read;
    unsigned types;
} mount_options[] = {
    {"type", "type", read_choice, ANY},
    {"target", "target", read_text, ANY},
    {"dst", "target", read_text, ANY},
    {"destination", "target", read_text, ANY},
    {"source", "source", read_text, BIND | SECRET},
    {"src", "source", read_text, BIND | SECRET},
    {"from", "from", read_text, BIND},
    {"ro", "read_only", read_boolean, ANY},
    {"readonly", "read_only", read_boolean, ANY},
    {"rw", "read_only", read_opposite, ANY},
    {"readwrite", "read_only", read_opposite, ANY},
    {"id", "id", read_text, CACHE | SECRET},
    {"sharing", "sharing", read_choice, CACHE},
    {"mode", "mode", read_number, CACHE | SECRET},
    {"uid", "uid", read_number, CACHE | SECRET},
    {"gid", "gid", read_number, CACHE | SECRET},
    {"required", "required", read_boolean, SECRET},
    {"env", "env", read_text, SECRET},
    {"size", "size", read_size, TMPFS},
};

/* Returns the option's row in the table. */
static const struct mount_option *read_mount_option(json_object *mount, char *field,
                                                    const struct expander *expander,
                                                    struct error *err)
{
    const char *name = strsep(&field, "=");
    const char *value = field ? field : "true";

    for (size_t i = 0; i < ARRAY_LEN(mount_options); i++) {
        const struct mount_option *option = &mount_options[i];

        if (strcasecmp(name, option->name) != 0)
            continue;
        if (!field && option->read == read_text)
            error_set(err, ERROR_BAD_USAGE, "it needs a value");
        else if ((option->read != read_text && expand_is_unknown(expander, value)) ||
                 option->read(mount, option->key, value, err) == 0)
            return option;
        error_prefix(err, "%s", option->name);
        return NULL;
    }
    error_set(err, ERROR_NOT_SUPPORTED, "'%.100s' is not an option of a mount", name);
    return NULL;
}

static void set_default(json_object *mount, const char *key, json_object *value)
{
    if (json_object_object_get(mount, key))
        json_release(&value);
    else
        json_set(mount, key, value);
}

static int complete_mount(json_object *mount, const bool is_given[ARRAY_LEN(mount_options)],
                          struct error *err)
{
    set_default(mount, "type", json_object_new_string("bind"));
    const char *name = json_get_text(mount, "type");
    const enum mount_type type = *name == 'b'   ? BIND
                                 : *name == 'c' ? CACHE
                                 : *name == 's' ? SECRET
                                                : TMPFS;

    for (size_t i = 0; i < ARRAY_LEN(mount_options); i++) {
        if (is_given[i] && !(mount_options[i].types & type))
            return fail(err, ERROR_NOT_SUPPORTED, "'%s' is not supported for a %s mount",
                        mount_options[i].name, name);
    }
    if (!json_get_text(mount, "target") &&
        !(type == SECRET && (json_get_text(mount, "id") || json_get_text(mount, "source"))))
        return fail(err, ERROR_BAD_USAGE, "a %s mount needs %s", name,
                    type == SECRET ? "an id or a target" : "a target");
    set_default(mount, "read_only", json_object_new_boolean(type == BIND || type == SECRET));
    if (type == CACHE || type == SECRET)
        set_default(mount, "mode", json_object_new_int(type == CACHE ? 0755 : 0400));
    return 0;
}

static int read_mount(json_object *flags, const char *value, const struct expander *expander,
                      struct error *err)
{
    SCOPED_FREE char *fields = text_copy(value);
    SCOPED_JSON json_object *mount = json_new_object();
    bool is_given[ARRAY_LEN(mount_options)] = {0};

    for (char *rest = fields, *field; (field = strsep(&rest, ","));) {
        if (!*field)
            continue;
        const struct mount_option *option = read_mount_option(mount, field, expander, err);
        if (!option)
            return -1;
        is_given[option - mount_options] = true;
    }
    /* The first row is that of the type, which a variable has hidden. */
    if (is_given[0] && !json_get_text(mount, "type"))
        return 0;
    if (complete_mount(mount, is_given, err) < 0)
        return -1;
    set_default(flags, "mounts", json_new_array());
    json_append(json_get(flags, "mounts", json_type_array), TAKE(mount));
    return 0;
}

#define OF(kind) (1U << INSTRUCTION_##kind)

static const struct flag {
    const char *name;
    value_reader *read; /* NULL for --mount */
    unsigned instructions;
} known_flags[] = {
    {"platform", read_text, OF(FROM)},
    {"mount", NULL, OF(RUN)},
    {"network", read_choice, OF(RUN)},
    {"security", read_choice, OF(RUN)},
    {"from", read_text, OF(COPY)},
    {"chown", read_text, OF(COPY) | OF(ADD)},
    {"chmod", read_chmod, OF(COPY) | OF(ADD)},
    {"link", read_boolean, OF(COPY) | OF(ADD)},
    {"checksum", read_checksum, OF(ADD)},
    {"unpack", read_boolean, OF(ADD)},
    {"interval", read_duration, OF(HEALTHCHECK)},
    {"timeout", read_duration, OF(HEALTHCHECK)},
    {"start-period", read_duration, OF(HEALTHCHECK)},
    {"start-interval", read_duration, OF(HEALTHCHECK)},
    {"retries", read_number, OF(HEALTHCHECK)},
};

static int read_flag(json_object *flags, const struct flag *flag, const char *given,
                     const struct expander *expander, struct error *err)
{
    if (!given && flag->read != read_boolean)
        return fail(err, ERROR_BAD_USAGE, "it needs a value, after an '='");
    SCOPED_FREE char *value = expand_word(expander, given ? given + 1 : "true", err);
    if (!value)
        return -1;
    if (!flag->read)
        return read_mount(flags, value, expander, err);
    /* Left out, it would make COPY read the context. */
    if (!*value && !strcmp(flag->name, "from"))
        return fail(err, ERROR_BAD_USAGE, "it is empty");
    return expand_is_unknown(expander, value) ? 0 : flag->read(flags, flag->name, value, err);
}

static const struct flag *find_flag(enum instruction_kind kind, const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(known_flags); i++) {
        if (known_flags[i].instructions & 1U << kind && !strcmp(known_flags[i].name, name))
            return &known_flags[i];
    }
    return NULL;
}

json_object *flags_read(const struct instruction *instruction, const struct expander *expander,
                        struct error *err)
{
    SCOPED_JSON json_object *flags = json_new_object();
    bool is_given[ARRAY_LEN(known_flags)] = {0};

    for (size_t i = 0; i < json_length(instruction->flags); i++) {
        const char *text = json_text(json_object_array_get_idx(instruction->flags, i));
        SCOPED_FREE char *name = text_copy_n(text, strcspn(text, "="));
        const struct flag *flag = find_flag(instruction->kind, name);

        if (!flag)
            error_set(err, ERROR_NOT_SUPPORTED, "it is not supported");
        else if (flag->read && is_given[flag - known_flags])
            error_set(err, ERROR_BAD_USAGE, "it is given twice");
        else if (read_flag(flags, flag, strchr(text, '='), expander, err) == 0) {
            is_given[flag - known_flags] = true;
            continue;
        }
        error_prefix(err, "%s --%.100s", instruction_name(instruction->kind), name);
        return NULL;
    }
    return TAKE(flags);
}
