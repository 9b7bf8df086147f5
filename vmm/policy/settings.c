/* Reads the top-level keys of a policy's file, and the small objects among them. */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/image/reference.h"
#include "vmm/jail/jail.h"
#include "vmm/policy/fields.h"

static void read_ignored_text(struct loader *loader, const struct item *item, void *target)
{
    const char *text;

    (void)target;
    read_text(loader, item, &text);
}

static void read_version(struct loader *loader, const struct item *item, void *target)
{
    (void)target;
    item_require(loader, item,
                 !json_object_is_type(item->value, json_type_string) &&
                     !json_object_is_type(item->value, json_type_boolean) &&
                     json_object_get_double(item->value) == POLICY_VERSION,
                 "1, the only format that this mayfly reads");
}

static void read_engine(struct loader *loader, const struct item *item, void *target)
{
    static const char *engines[] = {"kvm", "qemu", "libvirt"};
    const char *name = json_text(item->value);

    if (item_require(loader, item,
                     name && names_find(&(struct names){engines, ARRAY_LEN(engines)}, name) >= 0,
                     "kvm, qemu or libvirt"))
        *(const char **)target = name;
}

static void read_engines(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_engine, target);
}

static void read_jail(struct loader *loader, const struct item *item, void *target)
{
    const size_t count = item_is_list(loader, item) ? json_object_array_length(item->value) : 0;
    unsigned *layers = target;

    *layers = 0;
    for (size_t i = 0; i < count; i++) {
        const struct item element = item_element(item, i);
        const char *name = json_text(element.value);
        unsigned layer = 0;

        for (unsigned bit = 0; name && bit < JAIL_LAYER_COUNT; bit++)
            layer |= strcmp(name, jail_layer_names[bit]) ? 0 : 1U << bit;
        item_require(loader, &element, layer != 0, "seccomp, privileges, namespaces or landlock");
        *layers |= layer;
    }
}

static void read_image(struct loader *loader, const struct item *item, void *target)
{
    const char *const *name = target;
    struct image_reference reference;
    struct error err;

    read_word(loader, item, target);
    if (*name && !strpbrk(*name, "*?") && image_reference_parse(&reference, *name, &err) < 0)
        faults_add(loader->faults, item->line, "%s: %s", item->name, err.message);
}

static void read_images(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_image, target);
}

static void read_folder(struct loader *loader, const struct item *item, void *target)
{
    const char *const *path = target;
    struct stat info;

    read_path(loader, item, target);
    if (*path && stat(*path, &info) < 0)
        faults_note(loader->faults, item->line, "%s is %s: %s", item->name, *path, strerror(errno));
}

static void read_folders(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_folder, target);
}

/* Requires a unit: a bare number would mean seconds, but its author probably means days. */
static void read_period(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);

    if (item_require(loader, item, text && strpbrk(text, "smhdSMHD"),
                     "a duration with its unit, such as \"90d\""))
        read_duration(loader, item, target);
}

static void read_retention(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);
    struct error ignored;
    int64_t retention = 0;

    if (item_require(loader, item, text && audit_parse_retention(text, &retention, &ignored) == 0,
                     "a duration with its unit, such as \"90d\" (\"m\" alone is refused: it is "
                     "minutes, not months)"))
        *(uint64_t *)target = (uint64_t)retention;
}

static void read_tasks(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(policy, "max_calls", read_count, caps.calls),
        FIELD(policy, "max_calls_per_minute", read_count, caps.calls_per_minute),
        FIELD(policy, "expire", read_period, task_expiry),
        {0},
    };

    read_fields(loader, item, fields, target);
}

static void read_hook(struct loader *loader, const struct item *item, void *target)
{
    struct approval_settings *settings = target;

    read_command(loader, item, &settings->hook);
    settings->hook_folder = loader->folder;
    loader_own_command(loader, item, &settings->hook);
}

static void read_approvals(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(approval_settings, "timeout", read_duration, timeout),
        WHOLE("hook", read_hook),
        {0},
    };

    read_fields(loader, item, fields, target);
}

static void read_detail(struct loader *loader, const struct item *item, bool *full, bool *hash)
{
    const char *text = json_text(item->value);

    *full = text && !strcmp(text, "full");
    *hash = text && !strcmp(text, "hash");
    item_require(loader, item, *full || *hash, "\"hash\" or \"full\"");
}

static void read_audit_input(struct loader *loader, const struct item *item, void *target)
{
    struct policy_audit *audit = target;

    read_detail(loader, item, &audit->full_input, &audit->hash_input);
}

static void read_audit_output(struct loader *loader, const struct item *item, void *target)
{
    struct policy_audit *audit = target;

    read_detail(loader, item, &audit->full_output, &audit->hash_output);
}

static void read_audit(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(policy_audit, "file", read_own_path, file),
        FIELD(policy_audit, "key_file", read_own_path, key_file),
        WHOLE("input", read_audit_input),
        WHOLE("output", read_audit_output),
        FIELD(policy_audit, "rotate_size", read_size, rotate_size),
        FIELD(policy_audit, "retention", read_retention, retention),
        {0},
    };

    read_fields(loader, item, fields, target);
}

static void read_snapshots(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(snapshot_limits, "max", read_count, max),
        FIELD(snapshot_limits, "max_size", read_size, max_size),
        FIELD(snapshot_limits, "lifetime", read_duration, lifetime),
        {0},
    };
    struct snapshot_limits *limits = target;

    if (!limits->max)
        *limits = (struct snapshot_limits){DEFAULT_SNAPSHOTS_MAX, DEFAULT_SNAPSHOTS_SIZE, 0};
    read_fields(loader, item, fields, target);
}

static void read_templates(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(policy, "max", read_count, templates.max),
        FIELD(policy, "max_size", read_size, templates.max_size),
        FIELD(policy, "timeout", read_duration, templates.timeout),
        {0},
    };

    read_fields(loader, item, fields, target);
}

/* With 0, `sessions` grants only what runs use too: ports. */
static void read_sessions_max(struct loader *loader, const struct item *item, void *target)
{
    if (json_object_is_type(item->value, json_type_int) && json_object_get_int64(item->value) == 0)
        *(uint64_t *)target = 0;
    else
        read_count(loader, item, target);
}

static void read_sessions(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(policy, "max", read_sessions_max, sessions_max),
        FIELD(policy, "ports", read_ports, ports),
        FIELD(policy, "lifetime", read_duration, session_lifetime),
        FIELD(policy, "idle", read_duration, session_idle),
        FIELD(policy, "snapshots", read_snapshots, snapshots),
        WHOLE("templates", read_templates),
        {0},
    };
    struct policy *policy = target;

    /* Unless a base policy has set them already. */
    if (!policy->session_lifetime) {
        policy->sessions_max = DEFAULT_SESSIONS_MAX;
        policy->session_lifetime = DEFAULT_SESSION_LIFETIME;
    }
    read_fields(loader, item, fields, target);
}

static const struct field top_fields[] = {
    WHOLE("version", read_version),
    WHOLE("$schema", read_ignored_text),
    WHOLE("description", read_ignored_text),
    WHOLE("extends", read_ignored_text),
    WHOLE("base_folder", read_ignored_text),
    FIELD(policy, "engines", read_engines, engines),
    FIELD(policy, "allow_weak_jail", read_flag, weak_jail),
    FIELD(policy, "jail", read_jail, jail),
    FIELD(policy, "images", read_images, images),
    FIELD(policy, "pull", read_flag, pull),
    FIELD(policy, "build", read_flag, build),
    FIELD(policy, "limits", read_limits, limits),
    FIELD(policy, "inputs", read_folders, inputs),
    FIELD(policy, "outputs", read_folders, outputs),
    FIELD(policy, "commands", read_words, commands),
    FIELD(policy, "tools", read_tools, tools),
    FIELD(policy, "sequences", read_sequences, sequences),
    WHOLE("tasks", read_tasks),
    FIELD(policy, "approvals", read_approvals, approvals),
    FIELD(policy, "audit", read_audit, audit),
    WHOLE("sessions", read_sessions),
    FIELD(policy, "egress", read_egress, egress),
    FIELD(policy, "volumes", read_volumes, volumes),
    FIELD(policy, "secrets", read_secrets, secrets),
    FIELD(policy, "webhooks", read_webhooks, webhooks),
    FIELD(policy, "network", read_network, network),
    {0},
};

void read_settings(struct loader *loader, const struct item *item, void *target)
{
    read_fields(loader, item, top_fields, target);
}
