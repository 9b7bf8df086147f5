#include "vmm/monitor/report.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "virtio/block.h"

/* The first thread to report never unlocks. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char ring[MONITOR_TEXT_MAX];
static uint64_t written;

void report_console(const void *bytes, size_t size)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < size; i++)
        ring[written++ % sizeof(ring)] = ((const char *)bytes)[i];
    pthread_mutex_unlock(&lock);
}

static bool tell(const struct monitor_report *report, size_t text_length)
{
    const struct iovec part = {(void *)report, offsetof(struct monitor_report, text) + text_length};

    /* cppcheck-suppress invalidFunctionArg ; -1 is the current position */
    return pwritev2(MONITOR_FD_CONTROL, &part, 1, -1, 0) >= 0;
}

int report_jailed(const struct seccomp_filter *filter, struct error *err)
{
    const struct monitor_report report = {.outcome = MONITOR_JAILED};

    if (seccomp_enter(filter, err) < 0)
        return -1;
    return tell(&report, 0) ? 0 : fail_errno(err, "cannot reach the supervisor");
}

static _Noreturn void finish(const struct monitor_report *report, size_t length)
{
    _exit(tell(report, length) ? 0 : 1);
}

void report_saved(void)
{
    const struct monitor_report report = {.outcome = MONITOR_SAVED};

    pthread_mutex_lock(&lock);
    finish(&report, 0);
}

void report_stopped(void)
{
    struct monitor_report report = {.outcome = MONITOR_GUEST_STOPPED};

    pthread_mutex_lock(&lock);
    size_t length = MIN(written, sizeof(ring));
    for (size_t i = 0; i < length; i++)
        report.text[i] = ring[(written - length + i) % sizeof(ring)];
    finish(&report, length);
}

void report_error(const struct error *err)
{
    struct monitor_report report = {.outcome = MONITOR_HOST_ERROR, .cause = (uint16_t)errno};
    size_t length = strnlen(err->message, sizeof(err->message));

    if (err->code == ERROR_GUEST_FAULT)
        report.outcome = MONITOR_GUEST_FAULT;
    if (err->code == ERROR_DISK_FAILED)
        report.outcome = MONITOR_DISK_FAILED;
    if (err->code == ERROR_BAD_SNAPSHOT)
        report.outcome = MONITOR_BAD_SNAPSHOT;
    if (err->code == ERROR_INCOMPATIBLE_SNAPSHOT)
        report.outcome = MONITOR_INCOMPATIBLE;
    pthread_mutex_lock(&lock);
    memcpy(report.text, err->message, length);
    finish(&report, length);
}
