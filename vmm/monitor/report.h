/* How a monitor ends. Any thread may call these. */
#pragma once

#include "vmm/jail/seccomp.h"
#include "vmm/monitor/control.h"

/* Keeps the last MONITOR_TEXT_MAX bytes of the guest's console. */
void report_console(const void *bytes, size_t size);

/* Enters the filter, and tells the supervisor. To be called before any hostile input is read. */
MUST_CHECK int report_jailed(const struct seccomp_filter *filter, struct error *err);

/* These tell the supervisor, and exit. */
_Noreturn void report_saved(void);
_Noreturn void report_stopped(void);
_Noreturn void report_error(const struct error *err);
