/*
 * Control groups. All commands share one, whose limits leave the agent memory, process ids and CPU
 * time. Within it each command has its own, which holds its descendants too.
 */
#pragma once

#include <sys/types.h>

#include "vmm/base/error.h"

struct group {
    int fd; /* -1 for none */
    unsigned number;
};

struct groups {
    int tasks; /* The shared group. It is -1 outside a guest, where processes get no group. */
    unsigned made;
    struct group spare; /* made in advance, so that the first command need not wait */
};
#define GROUPS_NONE ((struct groups){.tasks = -1, .spare = {.fd = -1}})

MUST_CHECK int groups_init(struct groups *groups, struct error *err);
/* Kills every command and its descendants, and waits up to 20 s for them to exit. */
void groups_quiesce(const struct groups *groups);

MUST_CHECK int group_create(struct groups *groups, struct group *group, struct error *err);
/* A group that still has members stays, and they run on. */
void group_release(const struct groups *groups, struct group *group);

/* Like fork(), but the child starts in the group. Moving it later would wait for an RCU grace
 * period. */
pid_t group_fork(const struct group *group);
void group_kill(const struct group *group);
/* How many of its members the kernel has killed for lack of memory. */
int64_t group_oom_kills(const struct group *group);
