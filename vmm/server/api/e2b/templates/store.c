#include "vmm/server/api/e2b/templates/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/image/private.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"
#include "vmm/server/api/e2b/templates/build_log.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/api/e2b/templates/uploads.h"
#include "vmm/server/front.h"
#include "vmm/server/host_disk.h"
#include "vmm/server/log.h"
#include "vmm/server/private_images.h"

#define RECORD_VERSION 1
#define DEFAULT_MAX 100
#define DEFAULT_MAX_SIZE (10 * GIB)
#define DEFAULT_BUILD_TIME (3600 * SECOND)
#define ID_DIGITS 20

struct template_limits template_limits(const struct policy *policy)
{
    return (struct template_limits){policy->templates.max ?: DEFAULT_MAX,
                                    policy->templates.max_size ?: DEFAULT_MAX_SIZE,
                                    (int64_t)policy->templates.timeout ?: DEFAULT_BUILD_TIME};
}

int template_check_grant(const struct policy *policy, struct error *err)
{
    if (policy->build && policy->sessions_max > 0)
        return 0;
    return fail(err, ERROR_DENIED,
                "denied: templates need \"build\": true and \"sessions\" in the policy");
}

struct image_options template_image_options(const struct tenant *tenant)
{
    return (struct image_options){.owner = tenant->volume_owner,
                                  .quota = template_limits(tenant->policy).max_size};
}

int template_audit(const struct tenant *tenant, const char *peer, const char *action,
                   json_object *template, const char *build, json_object *details,
                   struct error *err)
{
    SCOPED(audit_context_close) struct audit_context audit = AUDIT_CONTEXT_NONE;
    SCOPED_JSON json_object *event = details ? details : json_new_object();
    struct sandbox_request caller = front_request(tenant);

    caller.peer = peer;
    json_set_text(event, "action", action);
    json_set_text(event, "name", json_get_text(template, "name"));
    json_set_text(event, "build", build);
    if (audit_context_join(&audit, &caller, json_get_text(template, "id") ?: "template", err) < 0 ||
        audit_context_write(&audit, "template", TAKE(event), err) < 0)
        return -1;
    return audit_sync(&audit.log, err);
}

int template_folder(const struct tenant *tenant, const char *name, struct error *err)
{
    SCOPED_FREE char *path = text_format(TEMPLATES_FOLDER "/%s/%s", tenant->volume_owner, name);

    return paths_open_state(path, err);
}

int template_store_open(struct template_store *store, const struct tenant *tenant, bool makes,
                        struct error *err)
{
    char state[PATH_MAX];

    *store = (struct template_store){tenant, -1};
    if (paths_state(state, err) < 0)
        return -1;
    SCOPED_FREE char *path = text_format("%s/" TEMPLATES_FOLDER "/%s", state, tenant->volume_owner);
    if (!makes && access(path, F_OK) < 0 && errno == ENOENT)
        return 0;
    store->folder = template_folder(tenant, "templates", err);
    if (store->folder >= 0 && TEMP_FAILURE_RETRY(flock(store->folder, LOCK_EX)) < 0)
        return fail_errno(err, "cannot lock the key's templates");
    return store->folder < 0 ? -1 : 0;
}

void template_store_close(struct template_store *store)
{
    fd_close(&store->folder);
}

static bool is_id(const char *text)
{
    return strlen(text) == ID_DIGITS && strspn(text, "0123456789abcdef") == ID_DIGITS;
}

/* An id follows from the owner and the name, so no index is needed. */
static struct sha256_digest id_of(const struct template_store *store, const char *name)
{
    SCOPED_FREE char *text = text_format("%s/%s", store->tenant->volume_owner, name);
    struct sha256_digest id = sha256_of(text, strlen(text));

    id.hex[ID_DIGITS] = '\0';
    return id;
}

static int fail_abandoned_builds(const struct template_store *store, json_object *template,
                                 struct error *err)
{
    for (size_t i = 0; i < record_build_count(template); i++) {
        json_object *build = record_build_at(template, i);
        const char *id = json_get_text(build, "id");

        if (!record_has_status(build, BUILD_STATUS_BUILDING) ||
            build_log_is_open(store->tenant, id))
            continue;
        json_object *reason = record_new_reason("the server stopped during the build", NULL);
        record_finish(template, build, reason);
        if (template_audit(store->tenant, NULL, "error", template, id, json_copy(reason), err) <
                0 ||
            template_save(store, template, err) < 0)
            return -1;
    }
    return 0;
}

static json_object *read_record(const struct template_store *store, const char *id,
                                struct error *err)
{
    SCOPED_JSON json_object *template = store_read(store->folder, id, err);

    if (!template || spec_number(template, "version") != RECORD_VERSION) {
        error_set(err, ERROR_HOST_ERROR,
                  "the record of the template %s cannot be read, or is from a later release", id);
        return NULL;
    }
    return fail_abandoned_builds(store, template, err) < 0 ? NULL : TAKE(template);
}

json_object *template_find(const struct template_store *store, const char *word, struct error *err)
{
    SCOPED_FREE char *name = record_fold_name(word, strcspn(word, ":"));
    const struct sha256_digest named = id_of(store, name);

    if (store->folder >= 0 && is_id(name) && store_has(store->folder, name))
        return read_record(store, name, err);
    if (store->folder >= 0 && store_has(store->folder, named.hex))
        return read_record(store, named.hex, err);
    error_set(err, ERROR_NOT_FOUND, "the template '%.140s' was not found", name);
    return NULL;
}

static int is_record(const struct dirent *entry)
{
    return is_id(entry->d_name);
}

static int newest_first(const void *first, const void *second)
{
    const int64_t one = spec_number(*(json_object *const *)first, "created");
    const int64_t other = spec_number(*(json_object *const *)second, "created");

    return (one < other) - (one > other);
}

json_object *template_list(const struct template_store *store, struct error *err)
{
    SCOPED_JSON json_object *list = json_new_array();
    SCOPED_FREE struct dirent **entries = NULL;
    const int count =
        store->folder < 0 ? 0 : scandirat(store->folder, ".", &entries, is_record, alphasort);
    int status = count < 0 ? fail_errno(err, "cannot list the key's templates") : 0;

    for (int i = 0; i < count; i++) {
        json_object *template = status < 0 ? NULL : read_record(store, entries[i]->d_name, err);

        status = template ? 0 : -1;
        json_append(list, template);
        free(entries[i]);
    }
    if (status < 0)
        return NULL;
    json_object_array_sort(list, newest_first);
    return TAKE(list);
}

/* A name whose builds have all failed gives way, or else typing mistakes would fill the quota. */
static int make_room(const struct template_store *store, struct error *err)
{
    SCOPED_JSON json_object *all = template_list(store, err);
    const uint64_t max = template_limits(store->tenant->policy).max;
    size_t count = json_length(all);

    if (!all)
        return -1;
    for (size_t i = count; i-- > 0 && count >= max;) {
        json_object *template = json_object_array_get_idx(all, i);

        if (record_is_in_use(template))
            continue;
        if (template_remove(store, template, err) < 0)
            return -1;
        count--;
    }
    if (count < max)
        return 0;
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "the key has as many templates as the policy's sessions.templates.max of %" PRIu64
                " allows: delete one",
                max);
}

json_object *template_find_or_add(const struct template_store *store, const char *name,
                                  struct error *err)
{
    json_object *template = template_find(store, name, err);

    if (template || err->code != ERROR_NOT_FOUND || make_room(store, err) < 0)
        return template;
    template = json_new_object();
    json_set_int(template, "version", RECORD_VERSION);
    json_set_text(template, "id", id_of(store, name).hex);
    json_set_text(template, "name", name);
    json_set_int(template, "created", calendar_now());
    json_set(template, "builds", json_new_array());
    json_set(template, "tags", json_new_object());
    return template;
}

int template_save(const struct template_store *store, json_object *template, struct error *err)
{
    json_set_int(template, "updated", calendar_now());
    if (store_write_synced(store->folder, json_get_text(template, "id"), template, err) < 0 ||
        store_sync(store->folder, ".", err) < 0)
        return fail_within(err, "cannot keep the template");
    return 0;
}

static char *uses_file(json_object *template)
{
    return text_format("%s.uses", json_get_text(template, "id"));
}

int template_remove(const struct template_store *store, json_object *template, struct error *err)
{
    SCOPED_FREE char *uses = uses_file(template);

    unlinkat(store->folder, uses, 0);
    if (unlinkat(store->folder, json_get_text(template, "id"), 0) < 0)
        return fail_errno(err, "cannot remove the template");
    for (size_t i = 0; i < record_build_count(template); i++)
        build_log_remove(store->tenant, json_get_text(record_build_at(template, i), "id"));
    return store_sync(store->folder, ".", err);
}

void template_count_use(const struct template_store *store, json_object *template)
{
    SCOPED_FREE char *name = uses_file(template);
    SCOPED_FD int file =
        openat(store->folder, name, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

    (void)!fd_write_all(file, ".", 1);
}

int64_t template_uses(const struct template_store *store, json_object *template, int64_t *last)
{
    SCOPED_FREE char *name = uses_file(template);
    struct stat info = {0};

    fstatat(store->folder, name, &info, 0);
    *last = info.st_mtim.tv_sec * SECOND + info.st_mtim.tv_nsec;
    return info.st_size;
}

int template_take_turn(const struct tenant *tenant, struct error *err)
{
    SCOPED_FD int folder = template_folder(tenant, ".", err);
    SCOPED_FD int turn =
        folder < 0 ? -1 : openat(folder, "turn", O_RDWR | O_CREAT | O_CLOEXEC, 0600);

    if (turn < 0)
        return folder < 0 ? -1 : fail_state_write(err, "cannot lock the key's images");
    if (flock(turn, LOCK_EX | LOCK_NB) < 0)
        return fail(err, ERROR_BUSY, "another build of this key is running");
    return fd_take(&turn);
}

/* An object whose keys are the ids of the builds that have a tag. */
static json_object *list_tagged(const struct tenant *tenant, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *all =
        template_store_open(&store, tenant, false, err) < 0 ? NULL : template_list(&store, err);

    if (!all)
        return NULL;
    json_object *tagged = json_new_object();
    for (size_t i = 0; i < json_length(all); i++) {
        json_object_object_foreach (spec_part(json_object_array_get_idx(all, i), "tags"), name,
                                    tag) {
            json_set_text(tagged, json_get_text(tag, "build"), name);
        }
    }
    return tagged;
}

void template_collect_images(const struct tenant *tenant)
{
    struct error err;
    SCOPED_JSON json_object *tagged = list_tagged(tenant, &err);
    SCOPED_JSON json_object *images =
        tagged ? image_private_list(tenant->volume_owner, &err) : NULL;

    if (!images)
        log_failure("template_cleanup_failed", &err);
    for (size_t i = 0; i < json_length(images); i++) {
        const char *name = json_get_text(json_object_array_get_idx(images, i), "name");

        if (name && !json_get_text(tagged, name) &&
            private_images_remove(tenant->volume_owner, name, &err) < 0)
            log_failure("template_cleanup_failed", &err);
    }
    template_note_usage(tenant);
}

void template_note_usage(const struct tenant *tenant)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *usage = json_new_object();
    struct error err;
    uint64_t images;
    SCOPED_FD int folder = template_folder(tenant, ".", &err);

    if (folder >= 0 && image_private_usage(tenant->volume_owner, &images, &err) == 0 &&
        template_store_open(&store, tenant, true, &err) == 0) {
        json_set_text(usage, "key_id", tenant->id);
        json_set_int(usage, "size", (int64_t)(images + uploads_size(tenant)));
        if (store_write(folder, TEMPLATES_USAGE_FILE, usage, &err) == 0)
            return;
    }
    log_failure("template_cleanup_failed", &err);
}
