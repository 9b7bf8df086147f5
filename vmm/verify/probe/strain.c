/* The probe's requests that exceed a sandbox's limits. Each stops at the amount that it is
 * given. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/verify/probe/requests.h"

#define FILLED "/tmp/mayfly-verify-filler"
#define PAGE 4096

static void touch_memory(size_t size, volatile int64_t *reached)
{
    volatile char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    for (size_t done = 0; memory != MAP_FAILED && done < size; done += PAGE) {
        memory[done] = 1;
        *reached += PAGE;
    }
}

json_object *probe_request_hog(json_object *size)
{
    int64_t *reached =
        mmap(NULL, sizeof(*reached), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int status = 0;

    if (reached == MAP_FAILED)
        return probe_outcome(false);
    const pid_t child = fork();
    if (child == 0) {
        touch_memory((size_t)json_object_get_int64(size), reached);
        _exit(0);
    }
    json_object *outcome = probe_outcome(child > 0 && waitpid(child, &status, 0) == child);
    json_set_int(outcome, "reached", *reached);
    json_set_int(outcome, "signal", WIFSIGNALED(status) ? WTERMSIG(status) : 0);
    munmap(reached, sizeof(*reached));
    return outcome;
}

static json_object *write_zeros(int fd, int64_t size)
{
    static const char zeros[64 * KIB];
    int64_t written = 0;
    ssize_t count = 0;

    while (written < size && (count = write(fd, zeros, sizeof(zeros))) > 0)
        written += count;
    json_object *outcome = probe_outcome(count >= 0);
    json_set_int(outcome, "written", written);
    return outcome;
}

json_object *probe_request_fill(json_object *size)
{
    SCOPED_FD int fd = open(FILLED, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    if (fd < 0 || unlink(FILLED) < 0)
        return probe_outcome(false);
    return write_zeros(fd, json_object_get_int64(size));
}

json_object *probe_request_flood(json_object *size)
{
    return write_zeros(STDERR_FILENO, json_object_get_int64(size));
}

json_object *probe_request_outlast(json_object *seconds)
{
    const int64_t end = clock_now() + json_object_get_int64(seconds) * SECOND;
    sigset_t all;

    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    while (clock_now() < end)
        continue;
    return probe_outcome(true);
}
