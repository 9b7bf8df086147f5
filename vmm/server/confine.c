#include "vmm/server/confine.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/jail/networked.h"
#include "vmm/sandbox/store.h"
#include "vmm/server/cgroups.h"
#include "vmm/server/front.h"
#include "vmm/server/grants.h"
#include "vmm/server/spawner.h"

extern const struct seccomp_filter seccomp_serve;

static struct child spawner = {.pidfd = -1};

static void grant_state_file(enum grant kind, const char *state, const char *name)
{
    char path[PATH_MAX + NAME_MAX + 1];

    snprintf(path, sizeof(path), "%s/%s", state, name);
    grants_add_path(kind, path);
}

static void grant_shipped_file(enum grant kind, const char *name)
{
    char path[PATH_MAX];
    struct error ignored;

    /* Whatever needs a file that is missing reports that. */
    if (paths_shipped(name, path, &ignored) == 0)
        grants_add_path(kind, path);
}

/* What the server writes comes first, so that a policy in one of those places is refused. */
static int gather_grants(const struct key_sources *keys, const struct listener *listener,
                         struct error *err)
{
    char state[PATH_MAX];
    char default_log[PATH_MAX];

    if (paths_state(state, err) < 0 ||
        audit_locate(&(struct audit_settings){0}, default_log, err) < 0)
        return -1;
    grants_add_path(GRANT_WRITE, default_log);
    grants_add_path(GRANT_WRITE, service.audit_file);
    grants_add_path(GRANT_KEYS, keys->keys_file);
    grants_add_path(GRANT_WRITE, listener_path(listener));
    grant_state_file(GRANT_WRITE, state, RESERVE_FILE);
    grant_state_file(GRANT_WRITE, state, STORE_FOLDER ".lock");
    grant_state_file(GRANT_IMAGE, state, "images");
    grant_shipped_file(GRANT_IMAGE, IMAGE_DEFAULT ".sqfs");
    grant_shipped_file(GRANT_READ, IMAGE_DEFAULT ".json");
    grant_shipped_file(GRANT_READ, "openapi.json");
    grants_add_path(GRANT_READ, service.audit_key_file);
    for (size_t i = 0;; i++) {
        SCOPED_TENANT struct tenant *tenant = tenants_at(i);
        if (!tenant)
            return 0;
        if (grants_add_policy(tenant->policy, err) < 0)
            return fail_within(err, "the policy of the key '%s'", tenant->name);
    }
}

/* A granted file that exists now gets a rule of its own, which saves each request to the spawner
 * until the file is replaced. */
static int allow_granted(struct file_rules *rules, enum grant kind, enum file_access access,
                         struct error *err)
{
    SCOPED_JSON json_object *paths = grants_list_paths(kind);

    for (size_t i = 0; i < json_length(paths); i++) {
        if (file_rules_allow(rules, json_text(json_object_array_get_idx(paths, i)), access, err) <
            0)
            return -1;
    }
    return 0;
}

static int allow_state_folder(struct file_rules *rules, const char *name, enum file_access access,
                              struct error *err)
{
    SCOPED_FD int folder = paths_open_state(name, err);

    return folder < 0 ? -1 : file_rules_allow(rules, fd_path(folder).text, access, err);
}

static int allow_files(struct file_rules *rules, struct error *err)
{
    struct error ignored;
    /* Made now, so that it gets a rule among the granted paths. */
    SCOPED_FD int images = paths_open_state("images", &ignored);

    (void)images;
    for (const char *const *name = server_folders; *name; name++) {
        if (allow_state_folder(rules, *name, ACCESS_WRITE_FOLDER, err) < 0)
            return -1;
    }
    /* The folders in /proc stay closed, since a descriptor for one can send its process signals. */
    if (allow_state_folder(rules, ".", ACCESS_LIST, err) < 0 ||
        file_rules_allow(rules, "/proc", ACCESS_READ_FILES, err) < 0 ||
        file_rules_allow(rules, "/sys/fs/cgroup", ACCESS_READ, err) < 0 ||
        file_rules_allow(rules, cgroups_folder(), ACCESS_WRITE_FOLDER, err) < 0 ||
        file_rules_allow(rules, "/etc/passwd", ACCESS_READ, err) < 0 ||
        allow_granted(rules, GRANT_READ, ACCESS_READ, err) < 0 ||
        allow_granted(rules, GRANT_KEYS, ACCESS_READ, err) < 0 ||
        allow_granted(rules, GRANT_IMAGE, ACCESS_READ, err) < 0)
        return -1;
    return allow_granted(rules, GRANT_WRITE, ACCESS_WRITE_FILE, err);
}

int server_confine(const struct key_sources *keys, const struct listener *listener,
                   struct error *err)
{
    SCOPED_FILE_RULES struct file_rules rules = FILE_RULES_NONE;

    if (gather_grants(keys, listener, err) < 0 || file_rules_begin(&rules, err) < 0 ||
        allow_files(&rules, err) < 0 || spawner_start(keys, &spawner, err) < 0 ||
        cgroups_place_spawner(spawner.pid, err) < 0)
        return -1;
    const int layers = jail_confine_networked(&rules, &seccomp_serve, err);
    return layers < 0 ? fail_within(err, "cannot confine the server") : layers;
}

int server_check_spawner(struct error *err)
{
    if (fd_wait(spawner.pidfd, POLLIN, 0) < 0)
        return 0;
    return fail(err, ERROR_HOST_ERROR, "the server's spawner process was killed, or crashed");
}
