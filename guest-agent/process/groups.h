/*
 * Control groups. All tasks share one, which leaves the agent memory, process ids and CPU time
 * whatever they do. Within it each started process has its own, which holds its descendants too.
 */
#pragma once

#include <sys/types.h>

#include "vmm/base/error.h"

struct group {
    int fd; /* -1 for none */
    unsigned number;
};

struct groups {
    int tasks; /* -1 outside a guest, where processes get no group */
    unsigned made;
    struct group spare; /* the first, made before any task is waiting for it */
};
#define GROUPS_NONE ((struct groups){.tasks = -1, .spare = {.fd = -1}})

MUST_CHECK int groups_init(struct groups *groups, struct error *err);
/* Kills every task, and waits a while for them to go. */
void groups_quiesce(const struct groups *groups);

MUST_CHECK int group_create(struct groups *groups, struct group *group, struct error *err);
/* A group that still has members stays, and they run on. */
void group_release(const struct groups *groups, struct group *group);

/* Like fork(), with the child born in the group: moving it later would wait for an RCU period. */
pid_t group_fork(const struct group *group);
void group_kill(const struct group *group);
/* How many of its members the kernel has killed for lack of memory. */
int64_t group_oom_kills(const struct group *group);
