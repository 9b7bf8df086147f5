/* A snapshot of the descendants of one of verify's children, plus any QEMU that a libvirt daemon
 * runs for the supervisor among them. */
#pragma once

#include <stdbool.h>

#include "vmm/base/child.h"
#include "vmm/base/error.h"

#define PROCESS_TREE_MAX 32
#define MONITOR "mayfly-monitor"
#define SUPERVISOR "mayfly-supervisor"
#define RECORDER "mayfly-recorder"

struct process_info {
    pid_t pid;
    int pidfd;
    char name[64];            /* SUPERVISOR, RECORDER, or else the base name of argv[0] */
    bool from_libvirt_daemon; /* a QEMU that a libvirt daemon started */
};

/* All zeros is an empty one. */
struct process_tree {
    struct process_info members[PROCESS_TREE_MAX];
    size_t count;
};

MUST_CHECK int process_tree_find(struct process_tree *process_tree, pid_t ancestor,
                                 struct error *err);
/* The first with this name, or NULL. */
const struct process_info *process_tree_member(const struct process_tree *process_tree,
                                               const char *name);
/* Kills those that still run, but gives libvirt's helper time to clear up. */
void process_tree_free(struct process_tree *process_tree);

/* A field of a status file in /proc, without its name; "" if there is none. */
struct status_field {
    char text[256];
};
struct status_field status_read(const char *folder, const char *name);
