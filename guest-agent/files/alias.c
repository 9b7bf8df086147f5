/* Makes an input under /task appear in the working directory too. file_call.h declares it. */
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/files/file_call.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

/* An alias must not outlast the sandbox, as it would in a volume. */
static bool is_on_root_disk(const char *folder)
{
    struct stat root;
    struct stat info;

    return stat("/", &root) == 0 && stat(folder, &info) == 0 && info.st_dev == root.st_dev;
}

static bool is_same_file(const char *path, const struct stat *other)
{
    struct stat info;

    return stat(path, &info) == 0 && info.st_dev == other->st_dev && info.st_ino == other->st_ino;
}

/* A folder is mounted where it can be, since find, tar and cp do not follow a link to one. */
static int place(const struct file_call *call, const char *source, bool is_folder)
{
    struct stat old;
    const bool exists = lstat(call->path, &old) == 0;
    const bool is_over_folder = exists && S_ISDIR(old.st_mode);

    if ((exists && !json_get_flag(call->request, "replace")) || (is_over_folder && !is_folder))
        return 0;
    if (exists && !is_over_folder && unlink(call->path) < 0)
        return -1;
    if (!is_over_folder && !(is_folder && json_get_flag(call->request, "mount")))
        return symlink(source, call->path) < 0 ? -1 : 1;
    if (!is_over_folder && mkdir(call->path, 0755) < 0)
        return -1;
    return mount(source, call->path, NULL, MS_BIND, NULL) < 0 ? -1 : 1;
}

int file_alias(struct file_call *call, struct error *err)
{
    const char *source = json_get_text(call->request, "source");
    SCOPED_FREE char *folder =
        text_copy_n(call->path, (size_t)(pathname_last(call->path) - call->path));
    char real[PATH_MAX];
    struct stat info;

    if (!source || stat(source, &info) < 0)
        return file_call_fail(err, "find the input for", call->path);
    if (account_make_folders(&call->account, folder) < 0)
        return file_call_fail(err, "make the folder for", call->path);
    if (!is_on_root_disk(folder) || is_same_file(call->path, &info))
        return 0;
    const int placed = place(call, source, S_ISDIR(info.st_mode));
    if (placed < 0 || !realpath(folder, real))
        return file_call_fail(err, "put the input at", call->path);
    SCOPED_FREE char *alias = text_format("%s/%s", real[1] ? real : "", pathname_last(call->path));
    return placed ? link_send(call->link, FRAME_ITEM, alias, strlen(alias), err) : 0;
}
