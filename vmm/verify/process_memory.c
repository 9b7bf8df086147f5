#include "vmm/verify/process_memory.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* Of one file in /proc, or one mapping. */
#define READ_MAX (256 * MIB)

/*
 * /proc does not show the flag, but get_robust_list() has the access check of a debugger. Root
 * passes that by CAP_SYS_PTRACE, so this thread suspends the capability for the one call.
 */
bool process_is_dumpable(pid_t pid)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3];
    struct __user_cap_data_struct fewer[_LINUX_CAPABILITY_U32S_3];
    void *head;
    size_t size;

    if (syscall(SYS_capget, &header, held) < 0)
        return false;
    memcpy(fewer, held, sizeof(fewer));
    fewer[CAP_TO_INDEX(CAP_SYS_PTRACE)].effective &= ~CAP_TO_MASK(CAP_SYS_PTRACE);
    const bool privileged = memcmp(fewer, held, sizeof(fewer)) != 0;
    if (privileged && syscall(SYS_capset, &header, fewer) < 0)
        return false;
    const bool dumpable = syscall(SYS_get_robust_list, pid, &head, &size) == 0;
    if (privileged)
        syscall(SYS_capset, &header, held);
    return dumpable;
}

static void search(const char *data, size_t size, json_object *values, json_object *found)
{
    json_object_object_foreach (values, name, value) {
        if (size > 0 && memmem(data, size, json_text(value), strlen(json_text(value))))
            json_set_flag(found, name, true);
    }
}

static int read_proc(pid_t pid, const char *name, struct buffer *text, struct error *err)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    return buffer_read_file(text, path, READ_MAX, err);
}

int process_search_environment(pid_t pid, json_object *values, json_object *found,
                               struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (read_proc(pid, "environ", &text, err) < 0)
        return -1;
    search(text.data, text.size, values, found);
    return 0;
}

int process_search_memory(pid_t pid, json_object *values, json_object *found, struct error *err)
{
    SCOPED_BUFFER struct buffer maps = {0};
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/mem", pid);
    SCOPED_FD int memory = open(path, O_RDONLY | O_CLOEXEC);
    if (memory < 0)
        return fail_errno(err, "cannot open %s", path);
    if (read_proc(pid, "maps", &maps, err) < 0)
        return -1;
    /* Each line starts with "START-END rwxp". */
    for (char *rest = maps.data, *line; (line = strsep(&rest, "\n")) && *line;) {
        const uint64_t start = strtoull(line, &line, 16);
        const uint64_t size = strtoull(line + 1, &line, 16) - start;
        if (strncmp(line, " rw", 3) != 0)
            continue;
        if (size > READ_MAX)
            return fail(err, ERROR_TOO_LARGE, "it has a mapping that is too large to search");
        SCOPED_FREE char *data = memory_new(size, 1);
        /* This reads less if the process has just freed some of it. */
        const ssize_t count = pread(memory, data, size, (off_t)start);
        search(data, (size_t)MAX(count, 0), values, found);
    }
    return 0;
}
