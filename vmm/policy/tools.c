/* Reads a policy's tools. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/pathname.h"
#include "vmm/engine/engine.h"
#include "vmm/image/image.h"
#include "vmm/policy/fields.h"

#define TOOL_NAME_MAX 64
#define TOOL_FILES_MAX 256

static void read_schema(struct loader *loader, const struct item *item, void *target)
{
    schema_free(target);
    *(struct schema **)target = schema_compile(item->value, item->line, loader->faults);
}

/* The path keeps the name that was written, which is the file's name in the guest. */
static void read_tool_file(struct loader *loader, const struct item *item, void *target)
{
    const char *resolved = NULL;
    char folded[PATH_MAX];

    read_own_path(loader, item, &resolved);
    if (!resolved)
        return;
    const char *written = json_text(item->value);
    if (!item_require(loader, item, pathname_fold(loader->folder, written, folded) && folded[1],
                      "a file or folder with a name"))
        return;
    const char *name = pathname_last(written);
    if (strcmp(name, pathname_last(folded)) != 0)
        written = folded;
    *(const char **)target = *written == '/'
                                 ? loader_format(loader, "%s", written)
                                 : loader_format(loader, "%s/%s", loader->folder, written);
    if (access(resolved, R_OK) < 0)
        faults_note(loader->faults, item->line, "%s is %s: %s, so the tool cannot run", item->name,
                    resolved, strerror(errno));
}

static void read_tool_files(struct loader *loader, const struct item *item, void *target)
{
    const struct names *files = target;

    read_list(loader, item, read_tool_file, target);
    if (!item_require(loader, item, files->count <= TOOL_FILES_MAX,
                      "at most 256 entries: name their folder instead"))
        return;
    for (size_t i = 0; i < files->count; i++) {
        for (size_t j = 0; j < i; j++) {
            if (!strcmp(pathname_last(files->items[i]), pathname_last(files->items[j])))
                faults_add(loader->faults, item->line,
                           "%s has two entries that would both be " TOOL_OWN_FOLDER "/%s",
                           item->name, pathname_last(files->items[i]));
        }
    }
}

static void read_accepted(struct loader *loader, const struct item *item, void *target)
{
    const char *const *pattern = target;

    read_word(loader, item, target);
    const char *slash = *pattern ? strchr(*pattern, '/') : NULL;
    item_require(loader, item, !slash || (slash > *pattern && !slash[1]),
                 "a pattern for a name, such as \"*.pdf\", or \"*/\" for a folder");
}

static void read_accepts(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_accepted, target);
}

static void read_returned(struct loader *loader, const struct item *item, void *target)
{
    char folded[PATH_MAX];
    const char *path;

    read_word(loader, item, &path);
    if (path && item_require(loader, item, pathname_fold(TOOL_WORKDIR, path, folded) && folded[1],
                             "a path below the guest's root"))
        *(const char **)target = loader_format(loader, "%s", folded);
}

static void read_returned_folder(struct loader *loader, const struct item *item, void *target)
{
    const char *path = json_text(item->value);

    if (!*pathname_last(path))
        read_returned(loader, item, target);
}

static void read_returns(struct loader *loader, const struct item *item, void *target)
{
    struct tool *tool = target;
    size_t errors = loader->faults->errors;

    read_list(loader, item, read_returned, &tool->returns);
    if (loader->faults->errors == errors)
        read_list(loader, item, read_returned_folder, &tool->returned_folders);
}

static void read_env(struct loader *loader, const struct item *item, void *target)
{
    struct names *env = target;

    if (!item_is_object(loader, item))
        return;
    size_t count = (size_t)json_object_object_length(item->value);
    *env = (struct names){.items = loader_allocate(loader, (count + 1) * sizeof(char *))};
    json_object_object_foreach (item->value, name, value) {
        const struct item member = item_member(item, name);
        if (!*name || strchr(name, '='))
            faults_add(loader->faults, member.line, "\"%s\" cannot name a variable", name);
        else if (item_require(loader, &member, json_text(value), "a string"))
            env->items[env->count++] = loader_format(loader, "%s=%s", name, json_text(value));
    }
}

static void read_tool_image(struct loader *loader, const struct item *item, void *target)
{
    struct tool *tool = target;

    read_word(loader, item, &tool->image);
    tool->image_origin = item_origin(loader, item);
}

static void read_tool_limits(struct loader *loader, const struct item *item, void *target)
{
    struct tool *tool = target;

    read_limits(loader, item, &tool->limits);
    tool->limits_origin = item_origin(loader, item);
}

static const struct field tool_fields[] = {
    FIELD(tool, "description", read_text, description),
    FIELD(tool, "command", read_command, command),
    FIELD(tool, "files", read_tool_files, files),
    FIELD(tool, "accepts", read_accepts, accepts),
    FIELD(tool, "requires", read_accepts, required),
    WHOLE("returns", read_returns),
    FIELD(tool, "env", read_env, env),
    FIELD(tool, "user", read_word, user),
    WHOLE("image", read_tool_image),
    WHOLE("limits", read_tool_limits),
    FIELD(tool, "input_schema", read_schema, input_schema),
    FIELD(tool, "output_schema", read_schema, output_schema),
    FIELD(tool, "approval", read_flag, approval),
    FIELD(tool, "stderr", read_flag, returns_stderr),
    FIELD(tool, "max_calls", read_count, caps.calls),
    FIELD(tool, "max_calls_per_minute", read_count, caps.calls_per_minute),
    WHOLE("egress", read_tool_egress),
    {0},
};

void tool_free(struct tool *tool)
{
    schema_free(&tool->input_schema);
    schema_free(&tool->output_schema);
}

static void read_tool(struct loader *loader, const struct item *item, const char *name,
                      struct tool **slot)
{
    while (*slot && strcmp((*slot)->name, name) != 0)
        slot = &(*slot)->next;
    if (!item->value && *slot) {
        tool_free(*slot);
        *slot = (*slot)->next;
        return;
    }
    if (!item_is_object(loader, item))
        return;
    if (!*slot) {
        *slot = loader_allocate(loader, sizeof(**slot));
        **slot = (struct tool){.origin = item_origin(loader, item), .name = name};
        json_set(loader->tool_names, name, NULL);
    }
    read_fields(loader, item, tool_fields, *slot);
}

void read_tools(struct loader *loader, const struct item *item, void *target)
{
    struct tool **from = target; /* new names are appended without searching the list */

    if (!item_is_object(loader, item))
        return;
    json_object_object_foreach (item->value, name, value) {
        const struct item member = item_member(item, name);

        (void)value;
        if (strspn(name, ASCII_WORD) == 0 || name[strspn(name, ASCII_WORD "._-")] ||
            strlen(name) > TOOL_NAME_MAX)
            faults_add(loader->faults, member.line,
                       "\"%.100s\" cannot name a tool: use up to %d letters, digits, '.', '_' and "
                       "'-', beginning with a letter or digit",
                       name, TOOL_NAME_MAX);
        const bool is_new = !json_object_object_get_ex(loader->tool_names, name, NULL);
        from = is_new ? from : target;
        while (is_new && *from)
            from = &(*from)->next;
        read_tool(loader, &member, name, from);
    }
}

static void check_tool_limits(struct loader *loader, const struct tool *tool)
{
    /* The policy's ceiling may exceed these maximums. A tool's limits may not, since they are also
     * its defaults. */
    static const struct limits maximums = {{[LIMIT_OF_MEMORY] = VM_MEMORY_MAX,
                                            [LIMIT_OF_DISK] = VM_DISK_MAX,
                                            [LIMIT_OF_CPUS] = VM_CPUS_MAX,
                                            [LIMIT_OF_MAX_OUTPUT] = MAX_OUTPUT_MAX}};

    loader->faults->file = tool->limits_origin.file;
    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        uint64_t ceiling = policy_ceiling(loader->policy, NULL, limit);
        const bool impossible = maximums.of[limit] != LIMIT_UNSET && maximums.of[limit] < ceiling;

        ceiling = impossible ? maximums.of[limit] : ceiling;
        if (tool->limits.of[limit] > ceiling)
            faults_add(loader->faults, tool->limits_origin.line,
                       "tools.%s.limits.%s is %s, above %s of %s", tool->name,
                       limit_kinds[limit].name, limit_format(limit, tool->limits.of[limit]).text,
                       impossible ? "mayfly's own limit" : "the policy's ceiling",
                       limit_format(limit, ceiling).text);
    }
}

void check_tools(struct loader *loader)
{
    const struct policy *policy = loader->policy;

    for (const struct tool *tool = policy->tools; tool; tool = tool->next) {
        loader->faults->file = tool->origin.file;
        if (!tool->command.items)
            faults_add(loader->faults, tool->origin.line, "tools.%s lacks \"command\"", tool->name);
        if (tool->required.count > 0 && tool->accepts.count == 0)
            faults_add(loader->faults, tool->origin.line,
                       "tools.%s requires a file, but has no \"accepts\" that would let one in",
                       tool->name);
        if (!tool->image && policy->images.count > 0 &&
            policy_find_image(policy, IMAGE_DEFAULT) < 0)
            faults_note(loader->faults, tool->origin.line,
                        "tools.%s names no image and images lacks \"default\", so it cannot run",
                        tool->name);
        loader->faults->file = tool->image_origin.file;
        if (tool->image && policy_find_image(policy, tool->image) < 0)
            faults_add(loader->faults, tool->image_origin.line,
                       "tools.%s.image is \"%s\", which is not among the policy's images",
                       tool->name, tool->image);
        check_tool_limits(loader, tool);
        check_egress(loader, tool->egress, tool);
    }
}
