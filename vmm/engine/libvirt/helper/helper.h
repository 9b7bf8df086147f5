/* The parts of mayfly-libvirt. */
#pragma once

#include <libvirt/libvirt.h>

#include "vmm/base/message.h"
#include "vmm/engine/libvirt/request.h"

/* main.c */

/* `fd` is borrowed, and may be -1. */
MUST_CHECK int helper_report(enum report_type type, const char *text, int fd, struct error *err);
/* Copies the rest of `from` to a new file that anyone may read. `first`, if any, goes before it. */
MUST_CHECK int helper_copy(const char *first, int from, int folder, const char *name,
                           struct error *err);

/* domain.c */

MUST_CHECK virConnectPtr domain_connect(const struct libvirt_uri *uri, struct error *err);
/* Starts QEMU, with its CPUs paused. */
MUST_CHECK virDomainPtr domain_create(virConnectPtr connection,
                                      const struct libvirt_request *request, struct error *err);
MUST_CHECK int domain_run(virDomainPtr domain, struct error *err);
/* Destroys the folder's domain, if it has one. Returns whether the domain is known to have gone. */
bool domain_end(const char *folder, void *connection);
/* Repeats domain_end() until it succeeds, reconnecting if the daemon is down for a time.
 * `connection` may be NULL. */
void domain_await_end(const struct libvirt_request *request, virConnectPtr connection);

/* embedded.c */

/* Forks, and returns in the child, because the jail's PID 1 must stay to reap orphans. Call it
 * before starting any thread. */
MUST_CHECK int embedded_fork(struct error *err);
MUST_CHECK virConnectPtr embedded_connect(const struct libvirt_request *request,
                                          const struct message_fds *fds, struct error *err);
