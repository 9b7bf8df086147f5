#include "vmm/copy/real_path.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"

bool place_real_path(const struct place *place, char path[PATH_MAX])
{
    char opened[PATH_MAX] = "";

    if (place->carried.is_set)
        return snprintf(path, PATH_MAX, "(the caller)") > 0;
    if (place->fd < 0)
        return pathname_resolve(place->host, path);
    errno = ENAMETOOLONG;
    ssize_t length = readlink(fd_path(place->fd).text, opened, sizeof(opened));
    if (length < 0 || length == PATH_MAX)
        return false;
    if (*opened == '/' && strncmp(opened, "/memfd:", strlen("/memfd:")) != 0)
        return pathname_fold(opened, place->rest ? place->rest : "", path);
    snprintf(path, PATH_MAX, "(a pipe)");
    return true;
}
