#include "vmm/base/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/room.h"

static bool join(char path[PATH_MAX], const char *first, const char *second, const char *third)
{
    errno = ENAMETOOLONG;
    return snprintf(path, PATH_MAX, "%s%s%s", first, second, third) < PATH_MAX;
}

int paths_shipped(const char *name, char path[PATH_MAX], struct error *err)
{
    static const char *const locations[] = {"/lib/mayfly/", "/../lib/mayfly/", "/../mayfly/"};
    char folder[PATH_MAX] = "";

    if (readlink("/proc/self/exe", folder, sizeof(folder) - 1) < 0)
        return fail_errno(err, "cannot find mayfly's own folder through /proc/self/exe");
    char *slash = strrchr(folder, '/');
    if (slash)
        *slash = '\0';
    for (size_t i = 0; i < ARRAY_LEN(locations); i++) {
        if (join(path, folder, locations[i], name) && access(path, F_OK) == 0)
            return 0;
    }
    return fail(err, ERROR_NOT_INSTALLED,
                "lib/mayfly/%s is missing, in and beside %s: run make, or reinstall mayfly", name,
                folder);
}

int paths_open_shipped(const char *name, struct error *err)
{
    char path[PATH_MAX];

    if (paths_shipped(name, path, err) < 0)
        return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(err, "cannot open %s", path);
    return fd;
}

int paths_state(char path[PATH_MAX], struct error *err)
{
    const char *named = getenv("MAYFLY_HOME");
    const char *data = getenv("XDG_DATA_HOME");
    const char *home = getenv("HOME");
    bool fits;

    if (named && *named)
        fits = join(path, named, "", "");
    else if (data && *data == '/') /* the XDG specification says to ignore a relative path */
        fits = join(path, data, "/mayfly", "");
    else if (home && *home)
        fits = join(path, home, "/.local/share/mayfly", "");
    else
        return fail(err, ERROR_HOST_ERROR, "there is no state folder: set MAYFLY_HOME or HOME");
    return fits ? 0 : fail_errno(err, "cannot use the state folder");
}

/* Makes the parents of `path`. Fails only for lack of space: other errors show when the caller
 * makes the last folder. */
static int make_folders(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        const bool no_room = mkdir(path, 0700) < 0 && room_ran_out(errno);
        *slash = '/';
        if (no_room)
            return -1;
    }
    return 0;
}

int paths_open_state(const char *folder, struct error *err)
{
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    char state[PATH_MAX];
    char path[PATH_MAX];
    struct stat info;

    if (paths_state(state, err) < 0)
        return -1;
    if (geteuid() == 0 && stat(state, &info) == 0 && info.st_uid != 0)
        return fail(
            err, ERROR_HOST_ERROR,
            "root will not trust the state folder %s, which another user owns: set MAYFLY_HOME",
            state);
    int fd = join(path, state, "/", folder) ? open(path, flags) : -1;
    if (fd < 0 && errno == ENOENT && make_folders(path) == 0 &&
        (mkdir(path, 0700) == 0 || errno == EEXIST))
        fd = open(path, flags);
    if (fd < 0 && room_ran_out(errno))
        return fail_state_write(err, "cannot make a folder in the state folder");
    if (fd < 0)
        return fail_errno(err, "cannot use the state folder %s (MAYFLY_HOME names another)", state);
    return fd;
}

static bool find_in(const char *folders, const char *name, char path[PATH_MAX])
{
    while (folders && *folders) {
        int length = (int)strcspn(folders, ":");
        struct stat info;

        /* A relative entry would run whatever the working directory holds. */
        if (*folders == '/' &&
            snprintf(path, PATH_MAX, "%.*s/%s", length, folders, name) < PATH_MAX &&
            stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0)
            return true;
        folders += length + (folders[length] == ':');
    }
    return false;
}

int paths_find_program(const char *name, char path[PATH_MAX])
{
    bool found = find_in(getenv("PATH"), name, path) ||
                 find_in("/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", name, path);

    return found ? 0 : -1;
}
