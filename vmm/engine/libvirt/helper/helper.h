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
/* Destroys a folder's domain, if it has one. Returns whether that is known to have gone. */
bool domain_end(const char *folder, void *connection);
/* The same until it has, even if the daemon is away for a time. `connection` may be NULL. */
void domain_await_end(const struct libvirt_request *request, virConnectPtr connection);

/* embedded.c */

/* The first process of a jail must reap the rest, so this returns in a child. No thread may exist.
 */
MUST_CHECK int embedded_fork(struct error *err);
MUST_CHECK virConnectPtr embedded_connect(const struct libvirt_request *request,
                                          const struct message_fds *fds, struct error *err);
