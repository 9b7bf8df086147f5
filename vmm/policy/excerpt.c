#include "vmm/policy/excerpt.h"

#include <stdio.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/policy/fields.h"

json_object *policy_excerpt(const struct policy *policy)
{
    json_object *excerpt = json_new_object();
    json_object *sequences = json_new_array();
    json_object *secret_files = json_new_array();

    for (const struct sequence *each = policy->sequences; each; each = each->next) {
        json_object *rule = json_new_object();
        json_set(rule, "after", json_new_text_array(each->after.items));
        json_set(rule, "deny", json_new_text_array(each->deny.items));
        json_set(rule, "approve", json_new_text_array(each->approve.items));
        json_append(sequences, rule);
    }
    for (const struct secret *each = policy->secrets; each; each = each->next) {
        if (each->from_file)
            json_append_text(secret_files, each->from_file);
    }
    json_set_text(excerpt, "path", policy->path);
    json_set_text(excerpt, "sha256", policy->hash.hex);
    json_set_int(excerpt, "task_expiry", (int64_t)policy->task_expiry);
    json_set(excerpt, "sequences", sequences);
    json_set(excerpt, "inputs", json_new_text_array(policy->inputs.items));
    json_set(excerpt, "outputs", json_new_text_array(policy->outputs.items));
    json_set(excerpt, "own_files", json_new_text_array(policy->own_files.items));
    json_set(excerpt, "routes", json_new_text_array(policy->routes.items));
    json_set(excerpt, "secret_files", secret_files);
    json_set_text(excerpt, "audit_file", policy->audit.file);
    json_set_text(excerpt, "audit_key_file", policy->audit.key_file);
    return excerpt;
}

static struct names read_names(struct loader *loader, json_object *object, const char *key)
{
    json_object *list = json_get(object, key, json_type_array);
    struct names names = {loader_allocate(loader, (json_length(list) + 1) * sizeof(char *)), 0};

    for (size_t i = 0; i < json_length(list); i++) {
        names.items[names.count] = json_text(json_object_array_get_idx(list, i));
        names.count += names.items[names.count] != NULL;
    }
    return names;
}

struct policy *policy_from_excerpt(json_object *excerpt)
{
    json_object *rules = json_get(excerpt, "sequences", json_type_array);
    const char *hash = json_get_text(excerpt, "sha256");
    int64_t expiry;

    if (!excerpt)
        return NULL;
    struct policy *policy = memory_new(1, sizeof(*policy));
    struct loader loader = {.policy = policy};
    loader_keep(&loader, json_object_get(excerpt));
    policy->path = json_get_text(excerpt, "path");
    snprintf(policy->hash.hex, sizeof(policy->hash.hex), "%s", hash ? hash : "");
    if (json_get_int(excerpt, "task_expiry", 0, INT64_MAX, &expiry))
        policy->task_expiry = (uint64_t)expiry;
    policy->inputs = read_names(&loader, excerpt, "inputs");
    policy->outputs = read_names(&loader, excerpt, "outputs");
    policy->own_files = read_names(&loader, excerpt, "own_files");
    policy->routes = read_names(&loader, excerpt, "routes");
    policy->audit.file = json_get_text(excerpt, "audit_file");
    policy->audit.key_file = json_get_text(excerpt, "audit_key_file");

    for (const char **file = read_names(&loader, excerpt, "secret_files").items; *file; file++) {
        struct secret *secret = loader_allocate(&loader, sizeof(*secret));
        *secret = (struct secret){.from_file = *file, .next = policy->secrets};
        policy->secrets = secret;
    }
    for (size_t i = json_length(rules); i-- > 0;) {
        json_object *rule = json_object_array_get_idx(rules, i);
        struct sequence *sequence = loader_allocate(&loader, sizeof(*sequence));
        *sequence = (struct sequence){.after = read_names(&loader, rule, "after"),
                                      .deny = read_names(&loader, rule, "deny"),
                                      .approve = read_names(&loader, rule, "approve"),
                                      .next = policy->sequences};
        policy->sequences = sequence;
    }
    return policy;
}
