#include "vmm/server/host_disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"

/* room.h asks a writer to leave a quarter of what it holds, up to 1 GiB. A key that is within its
 * share holds at most half, so its writers leave at most an eighth. */
#define HEADROOM_FRACTION 8
#define HEADROOM_MAX (1 * GIB)

static uint64_t headroom(uint64_t spare, uint64_t charged)
{
    return MIN((spare + charged) / HEADROOM_FRACTION, HEADROOM_MAX);
}

/* The extra half covers the slack, and the time that it takes to react. */
bool host_disk_is_short(uint64_t spare, uint64_t charged)
{
    return spare < headroom(spare, charged) * 3 / 2;
}

uint64_t host_disk_slack(uint64_t spare, uint64_t charged)
{
    return headroom(spare, charged) / 8;
}

static int64_t size_of(int folder, const char *path)
{
    struct stat info;

    return fstatat(folder, path, &info, 0) == 0 ? info.st_blocks * S_BLKSIZE : 0;
}

static void charge(json_object *sizes, const char *key_id, int64_t size)
{
    if (key_id)
        json_set_int(sizes, key_id, spec_number(sizes, key_id) + size);
}

/* Not store_open(), which would parse every running sandbox's spec, and may wait for the log. */
static void charge_saved(json_object *sizes, int store, const char *id)
{
    SCOPED_FREE char *whole = text_format("%s/" STORE_SNAPSHOT, id);
    SCOPED_FREE char *unfinished = text_format("%s/" STORE_UNFINISHED, id);
    const int64_t size = size_of(store, whole) + size_of(store, unfinished);
    struct error ignored;

    if (size == 0)
        return;
    SCOPED_FD int folder = openat(store, id, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    SCOPED_JSON json_object *spec = store_read(folder, STORE_SPEC, &ignored);
    charge(sizes, json_get_text(spec, "key_id"), size);
}

/* The name of each file begins with its key's id and a hyphen. */
static void charge_runs(json_object *sizes, int runs, const char *name)
{
    SCOPED_FREE char *key_id = text_copy_n(name, strcspn(name, "-"));

    charge(sizes, key_id, size_of(runs, name));
}

static void charge_templates(json_object *sizes, int templates, const char *owner)
{
    SCOPED_FREE char *path = text_format("%s/" TEMPLATES_USAGE_FILE, owner);
    struct error ignored;
    SCOPED_JSON json_object *usage = store_read(templates, path, &ignored);

    charge(sizes, json_get_text(usage, "key_id"), spec_number(usage, "size"));
}

static json_object *measure(int folder, void (*charge_one)(json_object *, int, const char *))
{
    json_object *sizes = json_new_object();
    DIR *listing = opendir(fd_path(folder).text);

    if (!listing)
        return sizes;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *found; (found = readdir(listing));) {
        if (found->d_name[0] != '.')
            charge_one(sizes, folder, found->d_name);
    }
    closedir(listing);
    return sizes;
}

json_object *host_disk_measure_saved(int store)
{
    return measure(store, charge_saved);
}

json_object *host_disk_measure_runs(int runs)
{
    return measure(runs, charge_runs);
}

json_object *host_disk_measure_templates(int templates)
{
    return measure(templates, charge_templates);
}
