#include "vmm/engine/prefetch_profile.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/engine/confined_call.h"
#include "vmm/protocol/agent_process.h"

#define TIME_LIMIT (20 * SECOND)

/* Linux's Documentation/admin-guide/mm/pagemap.rst */
#define PAGE_PRESENT (UINT64_C(1) << 63)
#define PAGE_OF_FILE (UINT64_C(1) << 61)
#define PAGE_EXCLUSIVE (UINT64_C(1) << 56)

static const char *const commands[WORKING_SET_COUNT][4] = {
    [WORKING_SET_TRUE] = {"true"},
    [WORKING_SET_PYTHON] = {"python3", "-c", "1"},
};

static int run(struct link *link, uint32_t id, const char *const *argv, struct error *err)
{
    const struct agent_command command = {.argv = argv, .workdir = "/"};
    struct agent_process process = {.id = id};
    struct frame frame = {0};

    if (agent_process_start(link, &process, &command, err) < 0)
        return -1;
    while (!process.exited) {
        /* An image without the command has still touched some of the pages. */
        if (agent_process_await(link, &process, &frame, err) < 0)
            return frame.type == FRAME_FAILED ? 0 : -1;
    }
    return 0;
}

struct workload {
    int connection;
    uint32_t set;
    const struct vm_warm_up *warm_up;
};

/* Runs in a confined child. */
static int run_workload(void *context, struct error *err)
{
    const struct workload *workload = context;
    const struct hello hello = {.version = PROTOCOL_VERSION, .time = clock_read(CLOCK_REALTIME)};
    SCOPED_LINK struct link link = LINK_OVER(workload->connection, FRAME_DATA_MAX);

    link.timeout_left = TIME_LIMIT;
    link_put(&link, FRAME_HELLO, 0, &hello, sizeof(hello));
    if (workload->set == WORKING_SET_PYTHON && workload->warm_up && workload->warm_up->exercise)
        return workload->warm_up->exercise(&link, err);
    return run(&link, workload->set + 1, commands[workload->set], err);
}

/* The address of the guest's memory in the monitor, or 0. No file but the template is mapped from
 * an offset as large as a disk. */
static uint64_t find_memory(pid_t pid, uint64_t disk)
{
    char text[PATH_MAX + 128];
    uint64_t found = 0;

    snprintf(text, sizeof(text), "/proc/%d/maps", pid);
    FILE *maps = fopen(text, "re");
    while (maps && !found && fgets(text, sizeof(text), maps)) {
        const char *rest = strstr(text, " rw-p ");
        const uint64_t offset = rest ? strtoull(rest + strlen(" rw-p "), NULL, 16) : 0;

        if (offset >= disk)
            found = strtoull(text, NULL, 16) - (offset - disk);
    }
    if (maps)
        fclose(maps);
    return found;
}

static int read_page_map(pid_t pid, const struct vm_size *vm_size, struct working_set *set)
{
    const uint64_t base = find_memory(pid, vm_size->disk);
    /* If host pages are larger than WORKING_PAGE, only the first part of each is listed. */
    const size_t page = (size_t)getpagesize();
    uint64_t entries[MIB / WORKING_PAGE];
    char path[32];

    if (!base)
        return -1;
    snprintf(path, sizeof(path), "/proc/%d/pagemap", pid);
    SCOPED_FD int map = open(path, O_RDONLY | O_CLOEXEC);
    set->count = 0;
    for (uint64_t start = 0; start < vm_size->memory; start += MIB) {
        if (fd_read_at(map, entries, MIB / page * sizeof(*entries),
                       (base + start) / page * sizeof(*entries)) < 0)
            return -1;
        for (size_t i = 0; i < MIB / page && set->count < ARRAY_LEN(set->pages); i++) {
            bool written = (entries[i] & (PAGE_OF_FILE | PAGE_EXCLUSIVE)) == PAGE_EXCLUSIVE;
            if (entries[i] & PAGE_PRESENT)
                set->pages[set->count++] = (uint32_t)((start + i * page) / WORKING_PAGE) |
                                           (written ? WORKING_PAGE_WRITTEN : 0);
        }
    }
    return 0;
}

void prefetch_profile_record(struct monitor *clone, const struct vm_spec *spec, int template)
{
    const struct vm_size *vm_size = &spec->vm_size;
    struct working_set set = {0};
    struct error ignored;

    for (uint32_t i = 0; i < WORKING_SET_COUNT; i++) {
        SCOPED_FD int connection = monitor_connect(clone, PROTOCOL_PORT, &ignored);
        struct workload workload = {connection, i, spec->warm_up};
        const struct confined_call call = {run_workload, &workload, connection, TIME_LIMIT};

        if (connection < 0)
            return;
        /* If a command does not finish, its working set is a copy of the previous one. */
        if (confined_call(&call, &ignored) == 0 &&
            read_page_map(clone->process.pid, vm_size, &set) < 0)
            return;
        if (fd_write_at(template, &set, sizeof(set.count) + set.count * sizeof(*set.pages),
                        vm_size->disk + vm_size->memory + WORKING_SET_OFFSET(i)) < 0)
            return;
    }
}
