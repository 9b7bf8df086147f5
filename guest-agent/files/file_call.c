#include "guest-agent/files/file_call.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/files/upload.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

#define OPEN_FLAGS (O_NONBLOCK | O_NOCTTY | O_CLOEXEC)
#define WALK_DESCRIPTORS 32

static enum error_code code_of(int cause)
{
    switch (cause) {
    case ENOENT:
        return ERROR_NOT_FOUND;
    case EEXIST:
    case ENOTEMPTY:
        return ERROR_EXISTS;
    case ENOSPC:
    case EDQUOT:
        return ERROR_DISK_FULL;
    case EIO:
    case ENOMEM:
    case EMFILE:
        return ERROR_GUEST_ERROR;
    default:
        return ERROR_BAD_PATH;
    }
}

int file_call_fail(struct error *err, const char *action, const char *path)
{
    return fail(err, code_of(errno), "cannot %s %.700s: %s", action, path, strerror(errno));
}

int file_call_send(struct file_call *call, json_object *item, struct error *err)
{
    size_t size;
    const char *text = json_format(item, false, &size);

    return link_send(call->link, FRAME_ITEM, text, size, err);
}

static int send_entry(struct file_call *call, const char *path, struct error *err)
{
    SCOPED_JSON json_object *entry = file_entry_describe(path);

    /* A path below a file counts as not found. */
    if (!entry && errno == ENOTDIR)
        errno = ENOENT;
    return entry ? file_call_send(call, entry, err) : file_call_fail(err, "find", path);
}

static int resolve(const struct file_call *call, const char *key, char path[PATH_MAX],
                   struct error *err)
{
    const char *given = json_get_text(call->request, key);

    if (!account_resolve(&call->account, given ? given : "", path))
        return fail(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    return 0;
}

static int make_parents(const struct file_call *call, const char *path, struct error *err)
{
    SCOPED_FREE char *parent = text_copy_n(path, (size_t)(pathname_last(path) - path - 1));

    if (account_make_folders(&call->account, parent) < 0)
        return file_call_fail(err, "make the folder for", path);
    return 0;
}

static int stat_path(struct file_call *call, struct error *err)
{
    return send_entry(call, call->path, err);
}

static int make_folder(struct file_call *call, struct error *err)
{
    struct stat info;

    if (stat(call->path, &info) == 0)
        return fail(err, S_ISDIR(info.st_mode) ? ERROR_EXISTS : ERROR_BAD_PATH,
                    "%.700s already exists%s", call->path,
                    S_ISDIR(info.st_mode) ? "" : ", and is not a folder");
    if (account_make_folders(&call->account, call->path) < 0)
        return file_call_fail(err, "make the folder", call->path);
    return send_entry(call, call->path, err);
}

static int move(struct file_call *call, struct error *err)
{
    char destination[PATH_MAX];
    struct stat info;

    if (lstat(call->path, &info) < 0)
        return file_call_fail(err, "move", call->path);
    if (resolve(call, "destination", destination, err) < 0 ||
        make_parents(call, destination, err) < 0)
        return -1;
    if (rename(call->path, destination) < 0)
        return file_call_fail(err, "move it to", destination);
    return send_entry(call, destination, err);
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    (void)info, (void)kind, (void)position;
    return remove(path) < 0 && errno != ENOENT ? -1 : 0;
}

static int remove_tree(struct file_call *call, struct error *err)
{
    if (nftw(call->path, remove_one, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS) < 0 && errno != ENOENT)
        return file_call_fail(err, "remove", call->path);
    return 0;
}

static int is_listed(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int list_folder(struct file_call *call, int64_t depth, struct error *err);

/* Extends `call->path` with `name` while it runs. Skips an entry that was removed after its folder
 * was read. */
static int list_entry(struct file_call *call, const char *name, int64_t depth, struct error *err)
{
    const size_t length = strlen(call->path);
    const size_t room = sizeof(call->path) - length;
    struct stat info;

    if ((size_t)snprintf(call->path + length, room, "%s%s", length > 1 ? "/" : "", name) >= room)
        return fail(err, ERROR_BAD_PATH, "a path in it is over %d bytes long", PATH_MAX - 1);
    int status = send_entry(call, call->path, err);
    if (status == 0 && depth > 1 && lstat(call->path, &info) == 0 && S_ISDIR(info.st_mode))
        status = list_folder(call, depth - 1, err);
    call->path[length] = '\0';
    return status < 0 && err->code == ERROR_NOT_FOUND ? 0 : status;
}

static int list_folder(struct file_call *call, int64_t depth, struct error *err)
{
    SCOPED_FREE struct dirent **entries = NULL;
    int count = scandir(call->path, &entries, is_listed, alphasort);
    int status = count < 0 ? file_call_fail(err, "list", call->path) : 0;

    for (int i = 0; i < count; i++) {
        if (status == 0)
            status = list_entry(call, entries[i]->d_name, depth, err);
        free(entries[i]);
    }
    return status;
}

static int list(struct file_call *call, struct error *err)
{
    int64_t depth;

    return list_folder(call, json_get_int(call->request, "depth", 1, INT64_MAX, &depth) ? depth : 1,
                       err);
}

/* A device or a pipe might never end. */
static int check_regular(int fd, const char *path, struct error *err)
{
    struct stat info;

    if (fstat(fd, &info) < 0)
        return file_call_fail(err, "examine", path);
    if (!S_ISREG(info.st_mode))
        return fail(err, ERROR_BAD_PATH, "%.700s is %s", path,
                    S_ISDIR(info.st_mode) ? "a directory" : "not a regular file");
    return 0;
}

static int read_file(struct file_call *call, struct error *err)
{
    SCOPED_FD int fd = open(call->path, O_RDONLY | OPEN_FLAGS);

    if (fd < 0)
        return file_call_fail(err, "read", call->path);
    if (check_regular(fd, call->path, err) < 0 || send_entry(call, call->path, err) < 0)
        return -1;
    for (;;) {
        char *room = link_reserve(call->link, FRAME_DATA_MAX);
        ssize_t count = read(fd, room, FRAME_DATA_MAX);
        if (count <= 0)
            return count < 0 ? file_call_fail(err, "read", call->path) : 0;
        link_commit(call->link, FRAME_DATA, 0, (size_t)count);
        if (link_flush(call->link, err) < 0)
            return -1;
    }
}

/* With no `wanted`, the file keeps its mode. */
static int set_executable(int fd, json_object *wanted)
{
    const mode_t bits = S_IXUSR | S_IXGRP | S_IXOTH;
    struct stat info;

    if (!wanted)
        return 0;
    if (fstat(fd, &info) < 0)
        return -1;
    if (!(info.st_mode & S_IXUSR) == !json_object_get_boolean(wanted))
        return 0;
    return fchmod(fd, (info.st_mode & ALLPERMS & ~bits) | (info.st_mode & S_IXUSR ? 0 : bits));
}

static int write_file(struct file_call *call, struct error *err)
{
    struct frame frame;

    /* An upload that is refused before its first bytes makes no folder. */
    if (link_receive(call->link, &frame, err) < 0 || make_parents(call, call->path, err) < 0)
        return -1;
    SCOPED_FD int old = open(call->path, O_PATH | O_CLOEXEC);
    if (old >= 0 && check_regular(old, call->path, err) < 0)
        return -1;
    SCOPED_FD int staged = upload_stage(call->path);
    if (staged < 0)
        return file_call_fail(err, "write", call->path);
    while (frame.type == FRAME_DATA) {
        if (fd_write_all(staged, frame.data, frame.size) < 0)
            return file_call_fail(err, "write", call->path);
        if (link_receive(call->link, &frame, err) < 0)
            return -1;
    }
    if (frame.type != FRAME_DONE)
        return fail_frame(&frame, err);
    SCOPED_FD int fd = upload_commit(staged, call->path, &call->account);
    if (fd < 0)
        return file_call_fail(err, "write", call->path);
    if (set_executable(fd, json_get(call->request, "executable", json_type_boolean)) < 0)
        return file_call_fail(err, "set the mode of", call->path);
    if (file_entry_set_metadata(fd, json_get(call->request, "metadata", json_type_object)) < 0)
        return file_call_fail(err, "keep the metadata of", call->path);
    return send_entry(call, call->path, err);
}

int file_call_serve(struct link *link, json_object *request, struct error *err)
{
    static const struct {
        const char *name;
        int (*serve)(struct file_call *call, struct error *err);
    } calls[] = {
        {"stat", stat_path},   {"make_folder", make_folder}, {"move", move},
        {"list", list},        {"remove", remove_tree},      {"read", read_file},
        {"write", write_file}, {"watch", file_watch},        {"alias", file_alias},
    };
    struct file_call call = {.link = link, .request = request};
    const char *name = json_get_text(request, "call");

    if (account_of_request(request, &call.account, err) < 0 ||
        resolve(&call, "path", call.path, err) < 0)
        return -1;
    for (size_t i = 0; name && i < ARRAY_LEN(calls); i++) {
        if (!strcmp(name, calls[i].name))
            return calls[i].serve(&call, err);
    }
    return fail(err, ERROR_BAD_REQUEST, "there is no such file call");
}
