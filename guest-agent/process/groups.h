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

/* The group of a command that has ended, and left descendants running. */
struct leftover_group {
    uint32_t command; /* the host's number for it; 0 once another command has that number */
    unsigned number;
    struct leftover_group *next;
};

struct groups {
    int tasks; /* The shared group. It is -1 outside a guest, where processes get no group. */
    unsigned made;
    struct group spare; /* made in advance, so that the first command need not wait */
    struct leftover_group *leftovers;
};
#define GROUPS_NONE ((struct groups){.tasks = -1, .spare = {.fd = -1}})

MUST_CHECK int groups_init(struct groups *groups, struct error *err);
/* Kills every command and its descendants, and waits up to 20 s for them to exit. */
void groups_quiesce(const struct groups *groups);

MUST_CHECK int group_create(struct groups *groups, struct group *group, uint32_t command,
                            struct error *err);
/* Call when `command` has ended. A group that still has members becomes a leftover, and they run
 * on. Also removes the earlier leftovers that are now empty. */
void group_release(struct groups *groups, struct group *group, uint32_t command);
/* Opens the leftover group of `command`. Its `fd` is -1 if there is none. */
struct group group_open_leftover(const struct groups *groups, uint32_t command);

/* Like fork(), but the child starts in the group. Moving it later would wait for an RCU grace
 * period. */
pid_t group_fork(const struct group *group);
/* Signals the process group that `leader` leads, unless that is 0. SIGKILL and SIGTERM also go to
 * every member of the control group, and of the groups below it. */
void group_signal(const struct group *group, pid_t leader, int signal);
/* How many of its members the kernel has killed for lack of memory. */
int64_t group_oom_kills(const struct group *group);
