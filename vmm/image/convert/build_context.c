#include "vmm/image/convert/build_context.h"

#include <fnmatch.h>

/* A real root can hold a Dockerfile, as after `COPY . /`. Folders such as bin/ and etc/ prove
 * nothing, since projects have those too. */
static bool has_system_files(struct rootfs *tree)
{
    static const char *const paths[] = {"bin/sh", "usr/bin/sh", "bin/busybox", "etc/os-release",
                                        "usr/lib/os-release"};

    for (size_t i = 0; i < ARRAY_LEN(paths); i++) {
        if (rootfs_find(tree, paths[i]))
            return true;
    }
    return false;
}

static bool is_build_file(const char *name)
{
    static const char *const patterns[] = {
        "Dockerfile",    "Dockerfile[-._]*",    "*.Dockerfile",    ".dockerignore",
        "Containerfile", "Containerfile[-._]*", "*.Containerfile", ".containerignore",
        "compose.y*ml",  "docker-compose*.y*ml"};

    for (size_t i = 0; i < ARRAY_LEN(patterns); i++) {
        if (fnmatch(patterns[i], name, FNM_CASEFOLD) == 0)
            return true;
    }
    return false;
}

static int refuse(const char *found, struct error *err)
{
    return fail(err, ERROR_BAD_IMAGE,
                "it has %.100s and no /bin/sh, so it is a Dockerfile's build context, not a root "
                "file system: build it with 'mayfly image build NAME FOLDER'. If it "
                "is a root "
                "file system, leave that file out",
                found);
}

int build_context_refuse(struct rootfs *tree, struct error *err)
{
    static const char *const nested[] = {"docker/Dockerfile", ".devcontainer/Dockerfile"};

    if (has_system_files(tree))
        return 0;
    SCOPED_FREE struct name **names = node_list(tree->root);
    for (size_t i = 0; names[i]; i++) {
        if (!S_ISDIR(names[i]->node->mode) && is_build_file(names[i]->text))
            return refuse(names[i]->text, err);
    }
    for (size_t i = 0; i < ARRAY_LEN(nested); i++) {
        if (rootfs_find(tree, nested[i]))
            return refuse(nested[i], err);
    }
    return 0;
}
