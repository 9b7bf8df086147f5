#include "vmm/copy/collisions.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/real_path.h"

static int fail_inputs(const char *path, const char *first, const char *second, struct error *err)
{
    return fail(err, ERROR_BAD_USAGE,
                "two files would be %.300s, from %.300s and %.300s: give one of them another name",
                path, first, second);
}

int collisions_check_input_paths(const struct copy_path *inputs, size_t count, const char *workdir,
                                 bool folders_merge, struct error *err)
{
    SCOPED_JSON json_object *seen = json_new_object();
    char path[PATH_MAX];

    for (size_t i = 0; i < count; i++) {
        const struct copy_path *input = &inputs[i];
        int64_t first;

        if (!pathname_fold(workdir, input->guest, path))
            return fail(err, ERROR_BAD_USAGE, "a path in the guest is over %d bytes long",
                        PATH_MAX - 1);
        if (json_get_int(seen, path, 0, INT64_MAX, &first) &&
            (!folders_merge || !copy_path_is_folder(input) || !copy_path_is_folder(&inputs[first])))
            return fail_inputs(path, inputs[first].host, input->host, err);
        json_set_int(seen, path, (int64_t)i);
    }
    return 0;
}

int collisions_check_output_paths(const struct copy_path *outputs, size_t count,
                                  const struct copy_path *changes, struct error *err)
{
    SCOPED_JSON json_object *seen = json_new_object();
    char path[PATH_MAX];

    for (size_t i = 0; i < count + (changes != NULL); i++) {
        const struct copy_path *output = i < count ? &outputs[i] : changes;

        if (output->inline_file.is_set)
            continue;
        if (!copy_path_real(output, path))
            return fail_errno(err, "cannot tell where %s leads", output->host);
        if (json_get_flag(seen, path))
            return fail(err, ERROR_BAD_USAGE, "two outputs would go to %s: write GUEST:HOST",
                        output->host);
        json_set_flag(seen, path, true);
    }
    return 0;
}

/* The entry at the absolute `path`, in a copy whose root is `root`; or NULL. */
static const struct manifest_entry *find_at(const struct manifest *manifest, const char *root,
                                            const char *path)
{
    if (!pathname_is_within(path, root))
        return NULL;
    path += strlen(root);
    return manifest_find(manifest, path + (*path == '/'));
}

/* `inner`'s root is at or below `outer`'s. Identical entries do not collide. */
static int check_overlap(const struct copy_report *outer, const struct copy_report *inner,
                         struct error *err)
{
    char path[PATH_MAX];

    for (size_t i = 0; i < inner->manifest.count; i++) {
        const struct manifest_entry *entry = &inner->manifest.entries[i];

        if (!pathname_fold(inner->manifest.root, entry->path, path))
            return fail_errno(err, "cannot tell where %s went", inner->copy_path->host);
        const struct manifest_entry *other = find_at(&outer->manifest, outer->manifest.root, path);
        if (other && !(entry->kind == ENTRY_FOLDER && other->kind == ENTRY_FOLDER) &&
            !manifest_entries_match(entry, other))
            return fail_inputs(path, outer->copy_path->host, inner->copy_path->host, err);
    }
    return 0;
}

static int by_root(const void *left, const void *right)
{
    return tree_compare_paths(((const struct copy_report *)left)->manifest.root,
                              ((const struct copy_report *)right)->manifest.root);
}

int collisions_check_inputs(const struct copy_report *inputs, size_t count, struct error *err)
{
    if (count < 2)
        return 0;
    SCOPED_FREE struct copy_report *sorted = memory_new(count, sizeof(*sorted));
    /* In this order, the copies that went into a folder come straight after that folder's own. */
    qsort(memcpy(sorted, inputs, count * sizeof(*sorted)), count, sizeof(*sorted), by_root);
    for (size_t outer = 0; outer < count; outer++) {
        for (size_t inner = outer + 1;
             inner < count &&
             pathname_is_within(sorted[inner].manifest.root, sorted[outer].manifest.root);
             inner++) {
            if (check_overlap(&sorted[outer], &sorted[inner], err) < 0)
                return -1;
        }
    }
    return 0;
}

/* A path that cannot be resolved counts as written, so that nothing is replaced unnoticed. */
bool collisions_is_output(const struct copy_report *earlier, size_t count,
                          const struct copy_path *output, const char *path)
{
    char root[PATH_MAX];
    char host[PATH_MAX];

    if (count == 0)
        return false;
    if (!copy_path_real(output, root) || !pathname_fold(root, path, host))
        return true;
    for (const struct copy_report *report = earlier; report < earlier + count; report++) {
        if (!copy_path_real(report->copy_path, root))
            return true;
        const struct manifest_entry *entry = find_at(&report->manifest, root, host);
        if (entry && entry->kept && entry->kind != ENTRY_FOLDER)
            return true;
    }
    return false;
}
