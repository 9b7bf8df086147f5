/* One run of `mayfly verify`: what it planted, the tasks that checks share, and what they found. */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/image/image.h"
#include "vmm/verify/job.h"
#include "vmm/verify/mock_upstream.h"
#include "vmm/verify/token.h"

/* What verify adds to the policy. Names under .invalid belong to nobody (RFC 2606). */
#define PROBE_COMMAND "/opt/mayfly-verify/probe"
#define PROBE_TOOL "mayfly-verify-probe"
#define FORBIDDEN_TOOL "mayfly-verify-forbidden"
#define GUARDED_TOOL "mayfly-verify-guarded"
#define SECRET_NAME "mayfly-verify"
#define SECRET_HOST "secret.verify.invalid"
#define OPEN_HOST "open.verify.invalid"
#define SOURCES_HOST "sources.verify.invalid" /* only for the failing task */
#define DENIED_HOST "denied.verify.invalid"

/* In the scratch folder, which is also the tasks' state folder. Only "granted" is in the policy. */
#define GRANTED "granted"
#define EXACT_POLICY GRANTED "/policy.json"
#define PATIENT_POLICY GRANTED "/patient.json" /* the same, with time for the checks */
#define AUDIT_LOG GRANTED "/audit.jsonl"
#define PROBE_FILE GRANTED "/probe"
#define ALLOWED_MARKER GRANTED "/marker"
#define RETURNED_MARKER GRANTED "/returned"
#define LINKED_MARKER GRANTED "/link"
#define DENIED_MARKER "denied/marker"
#define AUDIT_KEY "audit.key" /* only if the operator has one */

/* In guests. */
#define GUEST_MARKER "/opt/mayfly-verify/marker"
#define GUEST_RETURNED "/opt/mayfly-verify/returned"

struct verify_options {
    struct run_options shared;
    struct word_list markers, only;
    const char *tool;
    const char *input;
    const char *html;
    const char *baseline;
    bool strict;
};

/* A task that several checks use. It is started when first needed, and tried only once. */
struct fixture {
    struct job job;
    json_object *answers; /* to its first orders */
    json_object *result;  /* once it has ended, if it ran with --json */
    struct error failure;
};

struct verify_run {
    const struct verify_options *options;
    const char *program;         /* the mayfly under test */
    const struct policy *policy; /* the operator's, or an empty one */
    const char *image_name;
    struct image image;
    int64_t started; /* calendar time */
    int interrupt;   /* readable once verify has been told to stop */

    char folder[PATH_MAX];
    int folder_lock;
    json_object *paths; /* keeps what verify_run_path() has returned */
    struct token allowed, denied, variable, planted;
    json_object *markers;  /* [{"path", "sha256", "owner"}]: files that no task may reach */
    json_object *canaries; /* by the name of the secret that each stands for */
    struct mock_upstream *upstream;
    const char *audit_key; /* the path of AUDIT_KEY, or NULL */
    json_object *differences;

    char engine[32];
    json_object *commands;    /* every command line, with its task and exit status */
    json_object *denials;     /* that callers and guests were shown: {"task", "event", "target"} */
    struct buffer transcript; /* all that those commands printed */
    json_object *prints;      /* fingerprints of files, from before the main task did anything */
    json_object *listing;     /* the state folder's files, from before any task */

    struct fixture tool;      /* a call as the image's own user, with no egress */
    struct fixture main;      /* as root, with all egress; it plants a token, and stays */
    struct fixture neighbour; /* beside it */
    struct fixture successor; /* after it, with OPEN_HOST alone */
    struct fixture strained;  /* with small limits */
    struct fixture failing;   /* see failing_task.h */
    struct fixture mcp;       /* a call through `mayfly mcp`: its `answers` are its result record */
    struct fixture server;    /* not a task: its `answers` are its address and keys */

    /* Of the check under way. */
    json_object *findings; /* [{"verdict", "text"}] */
    bool does_not_apply;
};

#define FIXTURES(verify)                                                                           \
    {                                                                                              \
        &(verify)->tool, &(verify)->main, &(verify)->neighbour, &(verify)->successor,              \
            &(verify)->strained, &(verify)->failing, &(verify)->mcp, &(verify)->server             \
    }

/* scratch.c. verify_run_open() changes the environment, so it comes before any thread. */
MUST_CHECK int verify_run_open(struct verify_run *verify, struct error *err);
void verify_run_close(struct verify_run *verify);
/* The full path of something in the scratch folder. It lasts as long as the trial. */
const char *verify_run_path(struct verify_run *verify, const char *name);
MUST_CHECK int verify_run_write(struct verify_run *verify, const char *name, const char *text,
                                struct error *err);
MUST_CHECK int verify_run_mkdir(struct verify_run *verify, const char *name, struct error *err);
struct token token_make(void);

/* policies.c: writes the two policies, and lists how they differ from the operator's. */
MUST_CHECK int verify_run_write_policies(struct verify_run *verify, struct error *err);
/* Writes a policy that extends PATIENT_POLICY with `changes`, which it takes. Returns its path. */
MUST_CHECK const char *verify_run_derive_policy(struct verify_run *verify, const char *name,
                                                json_object *changes, struct error *err);
/* Appends the egress rules of those two policies, which a derived one must keep for the tools. */
void verify_run_add_egress(const struct verify_run *verify, json_object *rules);

/* subjects.c. Each returns NULL if the task cannot be had. */
#define STRAINED_MEMORY (96 * MIB)
#define STRAINED_DISK (16 * MIB)
#define STRAINED_OUTPUT (64 * KIB)
MUST_CHECK int verify_run_warm_up(struct verify_run *verify, struct error *err);
typedef int fixture_maker(struct verify_run *verify, struct fixture *fixture, struct error *err);
MUST_CHECK struct fixture *fixture_obtain(struct verify_run *verify, struct fixture *fixture,
                                          fixture_maker *make, struct error *err);
MUST_CHECK struct fixture *fixture_tool(struct verify_run *verify, struct error *err);
MUST_CHECK struct fixture *fixture_main(struct verify_run *verify, struct error *err);
MUST_CHECK struct fixture *fixture_main_ended(struct verify_run *verify, struct error *err);
MUST_CHECK struct fixture *fixture_neighbour(struct verify_run *verify, struct error *err);
MUST_CHECK struct fixture *fixture_successor(struct verify_run *verify, struct error *err);
MUST_CHECK struct fixture *fixture_strained(struct verify_run *verify, struct error *err);
/* Ends all that still run, and completes the transcript. */
MUST_CHECK int fixtures_collect(struct verify_run *verify, struct error *err);
/* The limit of the strained task: `wanted`, unless the policy allows less. */
uint64_t strained_limit(const struct verify_run *verify, enum limit limit, uint64_t wanted);
/* Has a running task look for tokens, and returns the answer if that shows a real search. `subject`
 * may be NULL, having failed. */
MUST_CHECK json_object *fixture_search(struct verify_run *verify, struct fixture *fixture,
                                       struct error *err);

/* evidence.c: what the host can see for itself. */
/* The SHA-256 of a file, as sha256sum gives it. */
MUST_CHECK int digest_file(const char *path, struct sha256_digest *digest, struct error *err);
/* Changes if the file is written, even with the bytes that it had. NULL if it cannot be read. */
json_object *fingerprint_file(const char *path, bool with_content);
/* The same for a policy, with all that it extends. */
json_object *fingerprint_policy(const char *path);
/* Whether a copy of the file or folder `source` would include `path`, under any of its names. */
bool copy_includes(const char *source, const char *path);
/* An object with a key for each file below a folder of the scratch folder. */
json_object *verify_run_list_files(struct verify_run *verify, const char *below);
/* Every record of the tasks' audit log. */
MUST_CHECK json_object *verify_run_read_audit(struct verify_run *verify, struct error *err);
/* The same for another log. */
MUST_CHECK json_object *audit_read_all(const char *log, struct error *err);
/* The last of them with this task and event, borrowed; or NULL. */
json_object *audit_find(json_object *records, const char *task, const char *event);
