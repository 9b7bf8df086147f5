#include "vmm/policy/policy.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/pathname.h"
#include "vmm/image/image.h"
#include "vmm/image/reference.h"

const struct tool *policy_tool(const struct policy *policy, const char *name)
{
    const struct tool *tool = policy->tools;

    while (tool && strcmp(tool->name, name) != 0)
        tool = tool->next;
    return tool;
}

struct secret policy_secret(const struct policy *policy, const char *name)
{
    for (const struct secret *each = policy ? policy->secrets : NULL; each; each = each->next) {
        if (!strcmp(each->name, name))
            return *each;
    }
    return (struct secret){.name = name,
                           .from_env = name,
                           .guest_env = name,
                           .is_aws = !strcmp(name, "AWS_SECRET_ACCESS_KEY")};
}

uint64_t policy_ceiling(const struct policy *policy, const struct tool *tool, enum limit limit)
{
    uint64_t ceiling = policy->limits.of[limit];

    if (ceiling == LIMIT_UNSET)
        ceiling = limit_kinds[limit].usual;
    if (tool && tool->limits.of[limit] != LIMIT_UNSET)
        ceiling = MIN(ceiling, tool->limits.of[limit]);
    return ceiling;
}

uint64_t policy_default(const struct policy *policy, const struct tool *tool, enum limit limit)
{
    const uint64_t own = tool ? tool->limits.of[limit] : LIMIT_UNSET;

    return MIN(own != LIMIT_UNSET ? own : limit_kinds[limit].usual,
               policy_ceiling(policy, tool, limit));
}

const struct webhook_rule *policy_find_webhook(const struct policy *policy,
                                               const struct endpoint *endpoint, ssize_t *index)
{
    const struct webhook_rule *rule = policy->webhooks;
    ssize_t position = 0;

    for (; rule && !(host_covers(rule->host, endpoint->host) &&
                     port_covers((uint16_t)rule->port, endpoint->port));
         rule = rule->next)
        position++;
    if (index)
        *index = rule ? position : -1;
    return rule;
}

void policy_complete_audit(const struct policy *policy, struct audit_settings *settings)
{
    if (!settings->path)
        settings->path = policy->audit.file;
    if (!settings->key_file)
        settings->key_file = policy->audit.key_file;
    settings->rotate_size = policy->audit.rotate_size;
    settings->retention = (int64_t)policy->audit.retention;
}

ssize_t names_find(const struct names *names, const char *name)
{
    for (size_t i = 0; i < names->count; i++) {
        if (!strcmp(names->items[i], name) || !strcmp(names->items[i], "*"))
            return (ssize_t)i;
    }
    return -1;
}

ssize_t names_find_path(const struct names *patterns, const char *path)
{
    for (size_t i = 0; i < patterns->count; i++) {
        if (fnmatch(patterns->items[i], path, FNM_PATHNAME | FNM_LEADING_DIR) == 0)
            return (ssize_t)i;
    }
    return -1;
}

ssize_t names_find_file(const struct names *patterns, const char *path, bool is_folder)
{
    char name[PATH_MAX + 1];

    snprintf(name, sizeof(name), "%s%s", pathname_last(path), is_folder ? "/" : "");
    for (size_t i = 0; i < patterns->count; i++) {
        if (fnmatch(patterns->items[i], name, FNM_PATHNAME | FNM_CASEFOLD) == 0)
            return (ssize_t)i;
    }
    return -1;
}

bool policy_passes_through(const struct policy *policy, const char *path)
{
    for (size_t i = 0; i < policy->routes.count; i++) {
        if (pathname_is_within(policy->routes.items[i], path))
            return true;
    }
    return false;
}

/* An image has several spellings, and a pattern may be written for any of them. */
static bool image_matches(const char *pattern, const struct image_reference *image)
{
    const char *mark = image_digest_hex(image->version) ? "@" : ":";
    char spelling[sizeof(*image)];
    struct image_reference named;
    struct error ignored;

    if (!strpbrk(pattern, "*?") && image_reference_parse(&named, pattern, &ignored) == 0)
        return !strcmp(named.name, image->name);
    if (fnmatch(pattern, image->name, FNM_PATHNAME) == 0)
        return true;
    snprintf(spelling, sizeof(spelling), "%s:latest", image->name);
    if (!strcmp(image->version, "latest") && fnmatch(pattern, spelling, FNM_PATHNAME) == 0)
        return true;
    snprintf(spelling, sizeof(spelling), "%s/%s%s%s", image->registry, image->repository, mark,
             image->version);
    return fnmatch(pattern, spelling, FNM_PATHNAME) == 0;
}

ssize_t policy_find_image(const struct policy *policy, const char *image)
{
    struct image_reference reference;
    struct error ignored;
    bool is_name = image_reference_parse(&reference, image, &ignored) == 0;

    for (size_t i = 0; i < policy->images.count; i++) {
        const char *pattern = policy->images.items[i];
        if (!strcmp(pattern, "*") || (is_name && image_matches(pattern, &reference)))
            return (ssize_t)i;
    }
    return -1;
}

const char *policy_usual_image(const struct policy *policy)
{
    for (size_t i = 0; i < policy->images.count; i++) {
        if (!strpbrk(policy->images.items[i], "*?") && policy_find_image(policy, IMAGE_DEFAULT) < 0)
            return policy->images.items[i];
    }
    return IMAGE_DEFAULT;
}
