/* The options of `mayfly serve`. */
#pragma once

#include <stdbool.h>

#include "vmm/server/front.h"

/* The options that are not in `struct service`. */
struct serve_options {
    const char *listen; /* with --private, NULL unless it was given */
    bool is_private;
    struct key_sources keys;
    const char *tls_certificate;
    const char *tls_key;
    const char *connect;
    bool expose_emulation;
    unsigned pool;
    uint64_t memory;
    unsigned overcommit;
    uint64_t memory_floor;
    const char *cgroup;
    uint64_t disk_rate;
    unsigned connections;
    uint64_t audit_rate;
    unsigned queue;
    int64_t queue_timeout;
    int64_t client_timeout;
    int64_t drain_timeout;
    bool help; /* the help has been printed */
};

/* Fills in `options` and `service`, from the arguments, the environment and the defaults. */
MUST_CHECK int serve_options_parse(struct serve_options *options, char **argv, struct error *err);
