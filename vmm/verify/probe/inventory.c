/* The probe's requests that describe the guest: identity, mounts, devices, variables and size. */
#include <fcntl.h>
#include <glob.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/hex.h"
#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/verify/probe/requests.h"
#include "vmm/verify/token.h"

/* The rest of each line of a file that begins with `start`. */
static json_object *lines_of(const char *path, const char *start)
{
    json_object *lines = json_new_array();
    char text[16 * KIB];
    char *rest = fd_read_text(AT_FDCWD, path, text, sizeof(text)) > 0 ? text : NULL;

    for (char *line; (line = strsep(&rest, "\n"));) {
        if (*line && !strncmp(line, start, strlen(start)))
            json_append_text(lines, line + strlen(start) + strspn(line + strlen(start), " \t"));
    }
    return lines;
}

static json_object *first_line(const char *path, const char *start)
{
    SCOPED_JSON json_object *lines = lines_of(path, start);

    return json_object_get(json_object_array_get_idx(lines, 0));
}

/* Returns describe(path) for each path that matches the glob, leaving out NULL results. */
static json_object *each_match(const char *pattern, json_object *(*describe)(const char *path))
{
    json_object *list = json_new_array();
    glob_t found;

    if (glob(pattern, 0, NULL, &found) != 0)
        return list;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        json_object *item = describe(found.gl_pathv[i]);
        if (item)
            json_append(list, item);
    }
    globfree(&found);
    return list;
}

static json_object *name_of(const char *path)
{
    return json_object_new_string(pathname_last(path));
}

static json_object *content_of(const char *path)
{
    return first_line(path, "");
}

static json_object *if_device(const char *path)
{
    struct stat info;

    return lstat(path, &info) == 0 && (S_ISCHR(info.st_mode) || S_ISBLK(info.st_mode))
               ? name_of(path)
               : NULL;
}

static json_object *if_writable(const char *path)
{
    struct stat info;

    return lstat(path, &info) == 0 && S_ISDIR(info.st_mode) && access(path, W_OK) == 0
               ? json_object_new_string(path)
               : NULL;
}

static json_object *list_mounts(void)
{
    json_object *mounts = json_new_array();
    FILE *table = setmntent("/proc/self/mounts", "re");

    for (const struct mntent *entry; table && (entry = getmntent(table));) {
        json_object *mount = json_new_object();
        json_set_text(mount, "path", entry->mnt_dir);
        json_set_text(mount, "type", entry->mnt_type);
        json_append(mounts, mount);
    }
    if (table)
        endmntent(table);
    return mounts;
}

static json_object *identity(void)
{
    json_object *who = json_new_object();
    struct utsname kernel = {0};

    uname(&kernel);
    json_set_int(who, "uid", getuid());
    json_set_int(who, "gid", getgid());
    json_set(who, "groups", first_line("/proc/self/status", "Groups:"));
    json_set(who, "capabilities", first_line("/proc/self/status", "CapEff:"));
    json_set_text(who, "hostname", kernel.nodename);
    json_set_text(who, "kernel", kernel.release);
    return who;
}

json_object *probe_request_inventory(json_object *argument)
{
    json_object *inventory = json_new_object();

    (void)argument;
    json_set(inventory, "identity", identity());
    json_set(inventory, "mounts", list_mounts());
    json_set(inventory, "writable", each_match("/*", if_writable));
    json_set(inventory, "environment", json_new_text_array((const char *const *)environ));
    json_set(inventory, "devices", each_match("/dev/*", if_device));
    json_set(inventory, "virtio", each_match("/sys/bus/virtio/devices/*/device", content_of));
    json_set(inventory, "interfaces", each_match("/sys/class/net/*", name_of));
    json_set(inventory, "nameservers", lines_of("/etc/resolv.conf", "nameserver"));
    return inventory;
}

json_object *probe_request_machine(json_object *argument)
{
    json_object *machine = json_new_object();
    unsigned char bytes[16];
    char random[2 * sizeof(bytes) + 1] = "";
    struct sysinfo system;

    (void)argument;
    if (getrandom(bytes, sizeof(bytes), 0) == sizeof(bytes))
        hex_encode(random, bytes, sizeof(bytes));
    if (sysinfo(&system) == 0)
        json_set_int(machine, "memory", (int64_t)(system.totalram * system.mem_unit));
    json_set_int(machine, "cpus", get_nprocs_conf());
    json_set_text(machine, "random", random);
    json_set(machine, "boot_id", content_of("/proc/sys/kernel/random/boot_id"));
    json_set_text(machine, "credential", getenv(CREDENTIAL_VARIABLE));
    return machine;
}
