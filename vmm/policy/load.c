/* Reads a policy's files, the base first. */
#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/spawner.h"
#include "vmm/policy/fields.h"

#define FILE_SIZE_MAX (4 * MIB)
#define FILES_MAX 8

/* The files being read: the policy itself, its base, and so on. */
struct chain {
    const char *files[FILES_MAX];
    size_t depth;
    struct sha256 hash;
    bool all_parsed; /* every file so far could be parsed */
};

static void read_file(struct loader *loader, struct chain *chain, const char *path, unsigned line);

static void read_base(struct loader *loader, struct chain *chain, json_object *document)
{
    const char *base = json_get_text(document, "extends");
    const char *file = loader->faults->file;

    if (!base)
        return;
    if (*base != '/' && json_get_text(document, "base_folder"))
        base = loader_format(loader, "%s/%s", loader->folder, base);
    else if (*base != '/')
        base = loader_format(loader, "%.*s%s", (int)(pathname_last(file) - file), file, base);
    read_file(loader, chain, base, document_key_line(document, "extends"));
    loader->faults->file = file;
}

/* Adds the file to the chain and reads its text, or says why not. */
static int open_file(struct loader *loader, struct chain *chain, const char *path,
                     struct buffer *text, struct error *err)
{
    char resolved[PATH_MAX];
    char copy[PATH_MAX];

    if (buffer_read_file(text, path, FILE_SIZE_MAX, err) < 0)
        return -1;
    if (!pathname_resolve(path, resolved))
        return fail_errno(err, "cannot find %s", path);
    for (size_t i = 0; i < chain->depth; i++) {
        if (!strcmp(chain->files[i], resolved))
            return fail(err, ERROR_BAD_POLICY, "extends goes round in a circle, back to %s", path);
    }
    if (chain->depth == FILES_MAX)
        return fail(err, ERROR_BAD_POLICY, "extends makes a chain of over %d files", FILES_MAX);
    chain->files[chain->depth++] = loader_format(loader, "%s", resolved);
    json_append_text(loader->own_files, resolved);
    loader_trace(loader, path);
    snprintf(copy, sizeof(copy), "%s", path);
    if (!pathname_resolve(dirname(copy), resolved))
        return fail_errno(err, "cannot find the folder of %s", path);
    loader->folder = loader_format(loader, "%s", resolved);
    return 0;
}

/* `line` is the line of "extends" in the file that names this one. */
static void read_file(struct loader *loader, struct chain *chain, const char *path, unsigned line)
{
    SCOPED_BUFFER struct buffer text = {0};
    struct item top = {.line = 1};
    struct error err;

    chain->all_parsed = false;
    if (open_file(loader, chain, path, &text, &err) < 0) {
        faults_add(loader->faults, line, "%s", err.message);
        return;
    }
    loader->faults->file = path;
    if (document_parse_source(text.data, text.size, &top.value, loader->faults) < 0)
        return;
    loader_keep(loader, top.value);
    if (!json_object_is_type(top.value, json_type_object)) {
        faults_add(loader->faults, 1, "a policy must be a JSON object");
        return;
    }
    chain->all_parsed = true;
    if (json_get_text(top.value, "base_folder")) {
        const struct item member = item_member(&top, "base_folder");
        read_path(loader, &member, &loader->folder);
    }
    const char *folder = loader->folder;
    read_base(loader, chain, top.value);
    sha256_add(&chain->hash, text.data, text.size);
    loader->folder = folder;
    if (!json_object_object_get_ex(top.value, "version", NULL))
        faults_add(loader->faults, 1, "the policy lacks \"version\": %d", POLICY_VERSION);
    read_settings(loader, &top, loader->policy);
}

static void check_merged(struct loader *loader)
{
    const struct policy *policy = loader->policy;

    if (policy->engines.count == 0)
        faults_note(loader->faults, 0, "no engines are listed, so nothing can run");
    if (policy->images.count == 0)
        faults_note(loader->faults, 0, "no images are listed, so nothing can run");
    for (size_t i = 0; policy->approvals.hook.count > 0 && i < policy->outputs.count; i++) {
        if (pathname_is_within(policy->approvals.hook_folder, policy->outputs.items[i]))
            faults_note(loader->faults, 0,
                        "outputs[%zu] lets a task write into the folder where the approval hook "
                        "runs on the host, and the hook may load code from there",
                        i);
    }
    check_tools(loader);
    check_sequences(loader);
    check_egress(loader, policy->egress, NULL);
}

static struct names list_paths(struct loader *loader, json_object *paths)
{
    struct names names = {.count = json_object_array_length(paths)};

    loader_keep(loader, paths);
    names.items = loader_allocate(loader, (names.count + 1) * sizeof(char *));
    for (size_t i = 0; i < names.count; i++)
        names.items[i] = json_text(json_object_array_get_idx(paths, i));
    return names;
}

struct policy *policy_check(const char *path, struct faults *faults)
{
    SCOPED_POLICY struct policy *policy = memory_new(1, sizeof(*policy));
    SCOPED_JSON json_object *tool_names = json_new_object();
    struct loader loader = {policy, faults, .own_files = json_new_array(),
                            .routes = json_new_array(), .tool_names = tool_names};
    struct chain chain = {0};
    size_t errors = faults->errors;

    policy->approvals.timeout = APPROVAL_TIMEOUT_DEFAULT;
    faults->file = path;
    sha256_begin(&chain.hash);
    read_file(&loader, &chain, path, 0);
    /* Without its base, a policy would show faults that it does not have. */
    if (chain.all_parsed)
        check_merged(&loader);
    faults->file = path;
    policy->path = chain.files[0];
    policy->files =
        (struct names){loader_allocate(&loader, sizeof(chain.files) + sizeof(char *)), chain.depth};
    memcpy(policy->files.items, chain.files, sizeof(chain.files));
    policy->hash = sha256_end(&chain.hash);
    policy->own_files = list_paths(&loader, loader.own_files);
    policy->routes = list_paths(&loader, loader.routes);
    return faults->errors == errors ? TAKE(policy) : NULL;
}

struct policy *policy_load(const char *path, struct error *err)
{
    SCOPED_FAULTS struct faults faults = {0};

    /* The confined server can read a policy, and use what it names, once its spawner has. */
    if (spawner_is_attached() && spawner_call(&SPAWNER_CALL(SPAWNER_LOAD_POLICY, {path}), err) < 0)
        return NULL;
    struct policy *policy = policy_check(path, &faults);
    const struct fault *first = faults.items;

    if (policy)
        return policy;
    while (first->is_note)
        first++;
    fault_describe(first, ERROR_BAD_POLICY, err);
    if (faults.errors > 1)
        error_prefix(err, "the first of %zu faults, which 'mayfly policy check' lists",
                     faults.errors);
    return NULL;
}

void policy_free(struct policy **policy)
{
    if (!*policy)
        return;
    for (struct tool *tool = (*policy)->tools; tool; tool = tool->next)
        tool_free(tool);
    allocations_free((*policy)->allocations);
    free(TAKE(*policy));
}
