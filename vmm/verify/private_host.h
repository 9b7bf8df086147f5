/* Namespaces in which a check may change the host, as only its own commands then see it. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/base/fd.h"

struct private_host {
    struct child holder; /* the namespaces last as long as this process */
    int flags;
    int fd; /* from `set_up`, or -1 */
};
#define PRIVATE_HOST_NONE ((struct private_host){CHILD_NONE, .fd = -1})

void private_host_close(struct private_host *host);
#define SCOPED_PRIVATE_HOST SCOPED(private_host_close)

/* Runs in the new namespaces, and must not allocate. It may set *fd, and fails with errno. */
typedef int private_host_set_up(const void *argument, int *fd);

/* Makes a mount namespace, and those in `flags`. Fails if the host forbids that. */
MUST_CHECK int private_host_open(struct private_host *host, int flags, private_host_set_up *set_up,
                                 const void *argument, struct error *err);
/* Joins the namespaces. For a new child, before exec. */
MUST_CHECK int private_host_enter(const struct private_host *host);
