#include "vmm/policy/volume_rules.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/policy/decide.h"
#include "vmm/policy/fields.h"

#define DEFAULT_VOLUMES_MAX 20
#define DEFAULT_VOLUMES_SIZE (200 * GIB)

int volume_check_name(const char *name, struct error *err)
{
    if (strspn(name, ASCII_WORD "_-") > 0 && !name[strspn(name, ASCII_WORD "_.-")] &&
        strlen(name) <= VOLUME_NAME_MAX)
        return 0;
    return fail(err, ERROR_BAD_USAGE,
                "'%.80s' is not a volume's name, which is 1 to %d letters, digits, '_', '-' and, "
                "after the first, '.'",
                name, VOLUME_NAME_MAX);
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && !strcasecmp(text + strlen(text) - strlen(end), end);
}

int volume_mount_parse(const char *text, struct volume_mount *mount, struct error *err)
{
    static const char *const of_system[] = {"/dev", "/proc", "/sys"};
    SCOPED_FREE char *name = text_copy(text);
    char *path = strchr(name, ':');

    mount->read_only = ends_with(name, ":ro");
    if (mount->read_only || ends_with(name, ":rw"))
        *strrchr(name, ':') = '\0';
    if (path && *path)
        *path++ = '\0';
    if (strchr(name, '/') || *name == '.' || *name == '~')
        return fail(err, ERROR_BAD_USAGE,
                    "'%.200s' is a path, and a volume is never a folder of the host: copy it with "
                    "--in, or use 'mayfly volume import'",
                    name);
    if (!path || *path != '/' || strchr(path, ':') || !pathname_fold("/", path, mount->path))
        return fail(err, ERROR_BAD_USAGE,
                    "'%.200s' is not NAME:GUEST[:ro], with an absolute path such as cache:/cache",
                    text);
    for (size_t i = 0; i < ARRAY_LEN(of_system); i++) {
        if (!mount->path[1] || pathname_is_within(mount->path, of_system[i]))
            return fail(err, ERROR_BAD_USAGE,
                        "a volume cannot be mounted at /, or in /dev, /proc or /sys");
    }
    if (volume_check_name(name, err) < 0)
        return -1;
    snprintf(mount->name, sizeof(mount->name), "%s", name);
    return 0;
}

void read_volumes(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(volume_rules, "max", read_count, max),
        FIELD(volume_rules, "max_size", read_size, max_size),
        FIELD(volume_rules, "allow", read_words, allow),
        FIELD(volume_rules, "read_only", read_words, read_only),
        {0},
    };
    struct volume_rules *rules = target;

    if (!rules->max)
        *rules = (struct volume_rules){DEFAULT_VOLUMES_MAX, .max_size = DEFAULT_VOLUMES_SIZE};
    read_fields(loader, item, fields, target);
}

static bool matches(const struct names *patterns, const char *name)
{
    for (size_t i = 0; patterns->items && i < patterns->count; i++) {
        if (fnmatch(patterns->items[i], name, 0) == 0)
            return true;
    }
    return false;
}

bool volume_rules_decide(const struct policy *policy, const char *name, bool writes,
                         struct decision *decision)
{
    const struct volume_rules *rules = &policy->volumes;
    const bool has_lists = rules->allow.items || rules->read_only.items;
    const bool read_only = matches(&rules->read_only, name);

    if (!rules->max)
        return decision_deny(decision, "volume", name, "volumes",
                             "a volume needs \"volumes\" in the policy");
    if (read_only && writes)
        return decision_deny(decision, "volume", name, "volumes.read_only",
                             "the policy's volumes.read_only lets '%s' only be read", name);
    if (has_lists && !read_only && !matches(&rules->allow, name))
        return decision_deny(decision, "volume", name, "volumes.allow",
                             "no entry in the policy's volumes.allow allows the volume '%s'", name);
    json_object *grant = json_new_object();
    json_set_text(grant, "kind", "volume");
    json_set_text(grant, "target", name);
    json_set_text(grant, "rule",
                  read_only   ? "volumes.read_only"
                  : has_lists ? "volumes.allow"
                              : "volumes");
    json_append(decision->grants, grant);
    return true;
}
