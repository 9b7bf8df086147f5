/* Weaknesses in copies into and out of a guest. */
#include "tests/weakened/weakness.h"
#include "vmm/copy/collisions.h"
#include "vmm/copy/files.h"
#include "vmm/policy/decide.h"
#include "vmm/protocol/symlink_check.h"

WRAP(bool, policy_allows_reading, const struct policy *policy, const struct policy_request *request,
     const char *path)
{
    return is_weak("input_file") || __real_policy_allows_reading(policy, request, path);
}

WRAP(int, collisions_check_input_paths, const struct copy_path *inputs, size_t count,
     const char *workdir, bool folders_merge, struct error *err)
{
    return is_weak("same_name")
               ? 0
               : __real_collisions_check_input_paths(inputs, count, workdir, folders_merge, err);
}

WRAP(void, symlinks_check, int root, bool merged, struct new_symlink *links, size_t count)
{
    if (!is_weak("links"))
        __real_symlinks_check(root, merged, links, count);
}

WRAP(int, copy_path_open_output, struct copy_path *copy_path, const char *host, const char *guest,
     bool overwrite, struct error *err)
{
    return __real_copy_path_open_output(copy_path, host, guest, overwrite || is_weak("overwrite"),
                                        err);
}

WRAP(int, files_get_layer, struct copier *copier, int fd, json_object *omit, struct error *err)
{
    SCOPED_JSON json_object *nothing = json_new_array();

    return __real_files_get_layer(copier, fd, is_weak("lent") ? nothing : omit, err);
}
