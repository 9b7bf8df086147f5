/* A policy, loaded and checked. It never changes afterwards. docs/policy.md has the format. */
#pragma once

#include "vmm/audit/audit.h"
#include "vmm/base/sha256.h"
#include "vmm/egress/host.h"
#include "vmm/policy/limits.h"
#include "vmm/policy/schema/schema.h"

#define POLICY_VERSION 1

/* How sequences and histories name a command that is not a tool. No tool can have this name. */
#define POLICY_RUN "@run"

/* Guest paths: a tool's working folder, its own files, and the files that the caller sends. */
#define TOOL_WORKDIR "/task"
#define TOOL_OWN_FOLDER "/opt/tool"
#define TOOL_INBOX "/task/in"

/* Strings, followed by NULL unless the list was never given. Host paths are absolute, with their
 * links resolved when the policy was loaded. */
struct names {
    const char **items;
    size_t count;
};

struct origin {
    const char *file;
    unsigned line;
};

/* 0 is no cap. */
struct caps {
    uint64_t calls;
    uint64_t calls_per_minute;
};

struct egress_rule {
    struct origin origin;
    const char *host; /* a canonical pattern (vmm/egress/host.h) */
    uint64_t port;    /* 0 for 80 and 443 */
    uint64_t guest_port;
    struct names methods;
    struct names paths;
    const char *secret;
    const char *address;
    const char *ca_file;
    bool tools_only; /* commands and sessions do not get it */
    struct egress_rule *next;
};

/* A host to which the server may send a webhook when a run has finished. */
struct webhook_rule {
    struct origin origin;
    const char *host;
    uint64_t port;
    const char *address;
    const char *ca_file;
    const char *secret_from_env;
    struct webhook_rule *next;
};

struct secret {
    struct origin origin;
    const char *name;
    const char *from_env; /* it has one of these four sources */
    const char *from_file;
    const char *from_identity; /* the token's audience */
    struct names from_command;
    const char *folder; /* where the command runs */
    uint64_t ttl;
    const char *header;
    const char *format;
    const char *basic_user;
    const char *guest_env;
    bool is_aws; /* an AWS key, with which the broker signs requests */
    struct secret *next;
};

/* What is left NULL or 0 has its default. */
struct network_settings {
    uint64_t max_requests;
    uint64_t max_bytes;
    uint64_t idle_timeout;
    const char *proxy;
    const char *no_proxy;
    const char *ca_file;
    const char *issuer;
};

struct tool {
    struct origin origin;
    const char *name;
    const char *description;
    struct names command;
    struct names files; /* not resolved, since their last components name them in the guest */
    struct names accepts;
    struct names required; /* each of these patterns must match one of the caller's files */
    struct names returns;
    struct names returned_folders; /* the entries of `returns` that are written as folders */
    struct names env;              /* NAME=VALUE */
    const char *user;
    const char *image;
    struct limits limits;
    struct schema *input_schema;
    struct schema *output_schema;
    bool approval;
    bool returns_stderr;
    struct caps caps;
    bool has_egress;      /* the key was given */
    bool inherits_egress; /* it gets all of the policy's rules, and has none of its own */
    struct egress_rule *egress;
    struct origin image_origin;
    struct origin limits_origin;
    struct tool *next;
};

/* Once a task has called any of `after`, the calls in `deny` are denied, and those in `approve`
 * need approval. */
struct sequence {
    struct origin origin;
    struct names after;
    struct names deny;
    struct names approve;
    struct sequence *next;
};

#define APPROVAL_TIMEOUT_DEFAULT (300 * SECOND)

struct approval_settings {
    uint64_t timeout;
    struct names hook;
    const char *hook_folder;
};

/* For the paused sessions and named snapshots of one key. All 0 if none is granted. */
struct snapshot_limits {
    uint64_t max;
    uint64_t max_size;
    uint64_t lifetime; /* 0 for as long as their owner keeps them */
};

/* The guests' ports that may be reached: see ports.h. */
struct port_grant {
    struct names allow; /* in decimal, or "*" */
    bool is_public;     /* they need no token */
};

/* For one key's volumes. `max` is 0 if none is granted. The lists are of patterns for names. With
 * neither, every name is allowed. */
struct volume_rules {
    uint64_t max;
    uint64_t max_size;
    struct names allow;
    struct names read_only;
};

struct policy_audit {
    const char *file;
    const char *key_file;
    bool full_input;
    bool full_output;
    bool hash_input; /* "hash" was given, so not even an excerpt is recorded */
    bool hash_output;
    uint64_t rotate_size;
    uint64_t retention;
};

struct policy {
    const char *path;
    struct sha256_digest hash; /* of its files joined together, the base first */
    struct names files;        /* those files */
    struct names own_files;    /* those files, and all they name except folders to copy */
    struct names routes;       /* paths where a new link would redirect one of its paths */

    struct names engines;
    struct names images;
    struct names commands;
    struct names inputs;
    struct names outputs;
    bool pull;
    bool build;
    bool weak_jail;
    unsigned jail; /* the required layers, as bits of enum jail_layer */
    struct limits limits;
    struct tool *tools;
    struct egress_rule *egress;
    struct secret *secrets;
    struct webhook_rule *webhooks;
    struct network_settings network;
    struct volume_rules volumes;

    struct sequence *sequences;
    struct caps caps;
    uint64_t task_expiry;
    struct approval_settings approvals;
    struct policy_audit audit;

    struct port_grant ports;
    uint64_t sessions_max; /* 0 if none is granted */
    uint64_t session_lifetime;
    uint64_t session_idle; /* 0 if sessions never pause by themselves */
    struct snapshot_limits snapshots;
    /* For one key's E2B templates, which need `build` and `sessions`. 0 is the default. */
    struct {
        uint64_t max;
        uint64_t max_size;
        uint64_t timeout;
    } templates;

    struct allocation *allocations; /* all the memory above */
};

/* Returns NULL if it added any error to `faults`. */
MUST_CHECK struct policy *policy_check(const char *path, struct faults *faults);
/* The same, failing with ERROR_BAD_POLICY and the first fault. */
MUST_CHECK struct policy *policy_load(const char *path, struct error *err);
void policy_free(struct policy **policy);
#define SCOPED_POLICY SCOPED(policy_free)

const struct tool *policy_tool(const struct policy *policy, const char *name);
/* `policy` may be NULL. A secret that it does not define has no `origin`, and its name is that of a
 * variable, on both host and guest. */
struct secret policy_secret(const struct policy *policy, const char *name);
/* The most that may be asked for; `tool` may be NULL. */
uint64_t policy_ceiling(const struct policy *policy, const struct tool *tool, enum limit limit);
/* What a request gets if it does not ask. */
uint64_t policy_default(const struct policy *policy, const struct tool *tool, enum limit limit);

/* Whether a link at this resolved host path would change what the policy means. */
bool policy_passes_through(const struct policy *policy, const char *path);

/* The first rule that covers `endpoint`, or NULL. `index`, if given, gets its position or -1. */
const struct webhook_rule *policy_find_webhook(const struct policy *policy,
                                               const struct endpoint *endpoint, ssize_t *index);

/* Completes `settings` from the policy's "audit". They then borrow strings from the policy. */
void policy_complete_audit(const struct policy *policy, struct audit_settings *settings);

/* The index of the first entry that is `name` or "*"; -1 if there is none. */
ssize_t names_find(const struct names *names, const char *name);
/* The index of the first pattern that matches a normalised guest path, or a folder above it. */
ssize_t names_find_path(const struct names *patterns, const char *path);
/* The index of the first of a tool's patterns that matches the last part of `path`, in any case. */
ssize_t names_find_file(const struct names *patterns, const char *path, bool is_folder);
/* As names_find(), for the policy's patterns of image names. */
ssize_t policy_find_image(const struct policy *policy, const char *image);
/* The image for a caller that names none: "default" if that is allowed, or else the first entry
 * without a wildcard. */
const char *policy_usual_image(const struct policy *policy);
