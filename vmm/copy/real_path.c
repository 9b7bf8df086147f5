#include "vmm/copy/real_path.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"

bool copy_path_real(const struct copy_path *copy_path, char path[PATH_MAX])
{
    char opened[PATH_MAX] = "";

    if (copy_path->inline_file.is_set)
        return snprintf(path, PATH_MAX, "(the caller)") > 0;
    if (copy_path->fd < 0)
        return pathname_resolve(copy_path->host, path);
    errno = ENAMETOOLONG;
    ssize_t length = readlink(fd_path(copy_path->fd).text, opened, sizeof(opened));
    if (length < 0 || length == PATH_MAX)
        return false;
    if (*opened == '/' && strncmp(opened, "/memfd:", strlen("/memfd:")) != 0)
        return pathname_fold(opened, copy_path->rest ? copy_path->rest : "", path);
    snprintf(path, PATH_MAX, "(a pipe)");
    return true;
}
