/*
 * Confines a dynamically linked program that uses the network: the server, and the registry client.
 * It keeps its user and its namespaces. It can read the system's libraries and certificates, and
 * otherwise only the paths that it names first.
 */
#pragma once

#include "vmm/jail/landlock.h"

struct file_rules {
    int landlock; /* -1 where the host forbids Landlock */
};
#define FILE_RULES_NONE ((struct file_rules){-1})

MUST_CHECK int file_rules_begin(struct file_rules *rules, struct error *err);
/* Does nothing if `path` is NULL or does not exist. The rule stays with the file that is there now,
 * and does not pass to one that replaces it. */
MUST_CHECK int file_rules_allow(const struct file_rules *rules, const char *path,
                                enum file_access access, struct error *err);
void file_rules_close(struct file_rules *rules);
#define SCOPED_FILE_RULES SCOPED(file_rules_close)

/* Confines the calling process for good, and makes it not dumpable. It must have one thread, since
 * Landlock and capabilities are each thread's own. Returns the bits of enum jail_layer in force. */
MUST_CHECK int jail_confine_networked(const struct file_rules *rules,
                                      const struct seccomp_filter *filter, struct error *err);
