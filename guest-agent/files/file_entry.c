/* Describes a file, and keeps its metadata in extended attributes. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "guest-agent/files/file_call.h"

#define METADATA_PREFIX "user.e2b."
/* ext4 keeps all of a file's attributes in one block. */
#define ATTRIBUTES_SIZE 4096

static bool is_metadata(const char *name)
{
    return !strncmp(name, METADATA_PREFIX, strlen(METADATA_PREFIX));
}

static json_object *describe_metadata(const char *path)
{
    json_object *metadata = json_new_object();
    char names[ATTRIBUTES_SIZE];
    char value[ATTRIBUTES_SIZE + 1];
    ssize_t size = listxattr(path, names, sizeof(names));

    for (const char *name = names; name < names + MAX(size, 0); name += strlen(name) + 1) {
        ssize_t length = is_metadata(name) ? getxattr(path, name, value, ATTRIBUTES_SIZE) : -1;
        if (length < 0)
            continue;
        value[length] = '\0';
        json_set_text(metadata, name + strlen(METADATA_PREFIX), value);
    }
    return metadata;
}

int file_entry_set_metadata(int fd, json_object *metadata)
{
    char names[ATTRIBUTES_SIZE];
    ssize_t size = flistxattr(fd, names, sizeof(names));

    for (const char *name = names; name < names + MAX(size, 0); name += strlen(name) + 1) {
        if (is_metadata(name) && fremovexattr(fd, name) < 0)
            return -1;
    }
    if (!metadata)
        return 0;
    json_object_object_foreach (metadata, key, member) {
        const char *value = json_object_get_string(member);
        snprintf(names, sizeof(names), METADATA_PREFIX "%s", key);
        if (fsetxattr(fd, names, value, strlen(value), 0) < 0)
            return -1;
    }
    return 0;
}

/* A link's fully resolved path, or its literal target if it cannot be resolved. */
static bool read_target(const char *path, char target[PATH_MAX])
{
    if (realpath(path, target))
        return true;
    ssize_t length = readlink(path, target, PATH_MAX - 1);
    target[MAX(length, 0)] = '\0';
    return length > 0;
}

json_object *file_entry_describe(const char *path)
{
    char target[PATH_MAX];
    struct stat info;
    struct stat followed;

    if (lstat(path, &info) < 0)
        return NULL;
    json_object *entry = json_new_object();
    json_set_text(entry, "path", path);
    json_set_int(entry, "mode", info.st_mode);
    json_set_int(entry, "size", info.st_size);
    json_set_int(entry, "seconds", info.st_mtim.tv_sec);
    json_set_int(entry, "nanoseconds", info.st_mtim.tv_nsec);
    json_set_text(entry, "owner", account_user_name(info.st_uid));
    json_set_text(entry, "group", account_group_name(info.st_gid));
    json_set(entry, "metadata", describe_metadata(path));
    if (S_ISLNK(info.st_mode) && read_target(path, target))
        json_set_text(entry, "target", target);
    json_set_flag(entry, "is_folder", stat(path, &followed) == 0 && S_ISDIR(followed.st_mode));
    return entry;
}
