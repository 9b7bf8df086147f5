/* The processes below one of verify's own children, as they were at one moment, and any QEMU that
 * a libvirt daemon runs for it. */
#pragma once

#include <stdbool.h>

#include "vmm/base/child.h"
#include "vmm/base/error.h"

#define PROCESS_TREE_MAX 32
#define MONITOR "mayfly-monitor"

struct relative {
    pid_t pid;
    int pidfd;
    char name[64];   /* the last part of its first argument */
    bool is_daemons; /* that QEMU */
};

/* All zeros is an empty one. */
struct process_tree {
    struct relative members[PROCESS_TREE_MAX];
    size_t count;
};

MUST_CHECK int process_tree_find(struct process_tree *process_tree, pid_t ancestor,
                                 struct error *err);
/* Kills those that still run, but gives libvirt's helper time to clear up. */
void process_tree_free(struct process_tree *process_tree);

/* A field of a status file in /proc, without its name; "" if there is none. */
struct status_field {
    char text[256];
};
struct status_field status_read(const char *folder, const char *name);
