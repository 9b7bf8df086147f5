/*
 * Starts a program with nothing but the descriptors and read-only paths that it is given.
 *
 * Always in force: not root, no capabilities, no new privileges, no core dumps, seccomp, and death
 * with the thread that called jail_spawn(). Namespaces and Landlock apply where the host allows.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/child.h"
#include "vmm/base/error.h"
#include "vmm/jail/seccomp.h"

#define JAIL_FDS_MAX CHILD_FDS_MAX
#define JAIL_WORKSPACE "/run"

enum jail_layer {
    JAIL_SECCOMP = 1 << 0,
    JAIL_PRIVILEGES = 1 << 1, /* not root, no capabilities, no new privileges */
    JAIL_NAMESPACES = 1 << 2, /* mount, network, pid, IPC and UTS; user too when not root */
    JAIL_LANDLOCK = 1 << 3,
};
#define JAIL_LAYER_COUNT 4
/* Every jail has these. */
#define JAIL_ALWAYS (JAIL_SECCOMP | JAIL_PRIVILEGES)
/* A host may forbid these. Either one hides the host's files. */
#define JAIL_OPTIONAL (JAIL_NAMESPACES | JAIL_LANDLOCK)

/* The names in policies and results, by bit of enum jail_layer. */
extern const char *const jail_layer_names[JAIL_LAYER_COUNT];

struct jail_spec {
    const char *program;     /* an absolute path; static, unless `readable` has its libraries */
    const char *const *argv; /* the environment is empty */

    /* fds[i] becomes descriptor i, and -1 becomes /dev/null. At least three. */
    const int *fds;
    size_t fd_count;
    /* Bit i: descriptor i is a file that the program opens again as /proc/self/fd/i. Only for
     * a jail with no workspace. */
    unsigned reopened;
    /* Files and folders to show read-only at their own paths, if they exist. Ends with NULL. */
    const char *const *readable;

    /* Non-zero for a program that starts other programs. It gets a writable tmpfs of this size at
     * JAIL_WORKSPACE, and its own /proc. Such a jail relies on namespaces and has no Landlock, so
     * it fails with ERROR_LAYER_FORBIDDEN if the host forbids namespaces. */
    uint64_t workspace_size;
    const char *const *devices; /* with a workspace: paths in /dev. Ends with NULL. */

    /* Loaded before exec. NULL only for our own programs, which call seccomp_enter() once they
     * have started and before they read hostile input. */
    const struct seccomp_filter *filter;
    /* Refuse, with the code ERROR_WEAK_JAIL, if neither namespaces nor Landlock can be had. */
    bool needs_hidden_files;

    uint64_t memory_max;    /* address space in bytes; 0 for no limit */
    uint64_t file_size_max; /* 0 for no limit */
    /* How far jail_allow_file_size() can raise that. Only for a filter that forbids prlimit(). */
    uint64_t file_size_ceiling;
};

/* Returns once the program has been executed, with the layers in force in child->jail_layers. */
MUST_CHECK int jail_spawn(const struct jail_spec *spec, struct child *child, struct error *err);

/* Lets a jailed child write files of up to `size` bytes. It never lowers the limit. */
MUST_CHECK int jail_allow_file_size(const struct child *child, uint64_t size, struct error *err);

/* Confines the calling process for good, before it reads a guest's frames: not dumpable, no file
 * (by Landlock, where the host allows it), and the filter in filters/supervisor.c. It keeps its
 * user, so that it can still kill its children. Of a file that it holds open, it can write only the
 * first JAIL_SELF_FILE_MAX bytes. */
#define JAIL_SELF_FILE_MAX 128
MUST_CHECK int jail_confine_self(struct error *err);

/* Fails, with the code ERROR_WEAK_JAIL, if this host forbids one of `layers`. After a success,
 * every jail that this process starts either has those layers or fails to start. Jails with a
 * workspace are the exception. */
MUST_CHECK int jail_require(unsigned layers, struct error *err);

/* Finds which layers this host allows, by entering a jail that runs nothing. For each one that it
 * does not allow, the matching error says why. */
struct jail_probe {
    unsigned layers; /* of JAIL_OPTIONAL */
    struct error no_namespaces;
    struct error no_landlock;
};
MUST_CHECK int jail_probe(const struct seccomp_filter *filter, struct jail_probe *probe,
                          struct error *err);
