/* The state of one `mayfly verify` run. A marker is a host file whose reachability is tested. A
 * canary is a token that replaces a real secret. A fixture is a sandbox that checks share. */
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
#define SOURCES_HOST "sources.verify.invalid" /* only for the failing fixture */
#define DENIED_HOST "denied.verify.invalid"

/* Paths in the scratch folder, which is also the state folder of the mayfly under test. The policy
 * grants only the folder GRANTED. */
#define GRANTED "granted"
#define EXACT_POLICY GRANTED "/policy.json"
#define RELAXED_POLICY GRANTED "/relaxed.json"   /* the same, with raised limits */
#define SESSIONS_POLICY GRANTED "/sessions.json" /* that, with ports, snapshots and volumes */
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

/* A sandbox that several checks use. It starts when first needed, and a failure is not retried. */
struct fixture {
    struct job job;
    json_object *answers; /* to its first probe requests */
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
    struct token kept, on_volume; /* stored by the fixtures `session` and `writer` */
    struct token api_key;         /* the `inspected` fixture's $MAYFLY_API_KEY */
    json_object *markers;         /* [{"path", "sha256", "owner"}]: files that no guest may read */
    json_object *canaries;        /* secret name -> its canary */
    struct mock_upstream *upstream;
    const char *audit_key; /* the path of AUDIT_KEY, or NULL */
    json_object *differences;

    char engine[32];
    json_object *commands;     /* every command line, with its exit status */
    json_object *denials;      /* that callers and guests were shown: {"task", "event", "target"} */
    struct buffer transcript;  /* all that those commands printed */
    json_object *fingerprints; /* of files, from before the main fixture did anything */
    json_object *listing;      /* the state folder's files, from before any sandbox */

    struct fixture tool;      /* a call as the image's own user, with no egress */
    struct fixture main;      /* as root, with all egress; plants a token and keeps running */
    struct fixture neighbour; /* runs at the same time as `main` */
    struct fixture successor; /* runs after `main`, with egress to OPEN_HOST only */
    struct fixture strained;  /* with small limits */
    struct fixture failing;   /* see failing_task.h */
    struct fixture mcp;       /* a call through `mayfly mcp`: its `answers` are its result record */
    struct fixture server;    /* `mayfly serve`: its `answers` are its address and keys */
    struct fixture inspected; /* like `main`, but verify can read its supervisor's memory */
    struct fixture served;    /* a run on `server`: it has only a task, an id and processes */
    struct fixture session;   /* see sessions.h */
    struct fixture snapshot;  /* of `session`: it has only `answers` */
    struct fixture writer;    /* a session with a volume */

    /* Of the check under way. */
    json_object *findings; /* [{"verdict", "text"}] */
    bool does_not_apply;
};

#define FIXTURES(verify)                                                                           \
    {                                                                                              \
        &(verify)->tool, &(verify)->main, &(verify)->neighbour, &(verify)->successor,              \
            &(verify)->strained, &(verify)->failing, &(verify)->mcp, &(verify)->server,            \
            &(verify)->inspected, &(verify)->served, &(verify)->session, &(verify)->snapshot,      \
            &(verify)->writer                                                                      \
    }

/* scratch.c. verify_run_open() changes the environment, so it comes before any thread. */
MUST_CHECK int verify_run_open(struct verify_run *verify, struct error *err);
void verify_run_close(struct verify_run *verify);
/* The full path of `name` in the scratch folder. It is valid until verify_run_close(). */
const char *verify_run_path(struct verify_run *verify, const char *name);
MUST_CHECK int verify_run_write(struct verify_run *verify, const char *name, const char *text,
                                struct error *err);
MUST_CHECK int verify_run_mkdir(struct verify_run *verify, const char *name, struct error *err);
struct token token_make(void);

/* policies.c: writes the three policies, and lists how they differ from the operator's. */
MUST_CHECK int verify_run_write_policies(struct verify_run *verify, struct error *err);
/* Writes a policy that extends RELAXED_POLICY with `changes`, and returns its path. Takes ownership
 * of `changes`. */
MUST_CHECK const char *verify_run_derive_policy(struct verify_run *verify, const char *name,
                                                json_object *changes, struct error *err);
/* Appends the two policies' egress rules. A derived policy that replaces "egress" must keep them,
 * for the tools. */
void verify_run_add_egress(const struct verify_run *verify, json_object *rules);

/* fixtures.c. A function that returns a fixture returns NULL if that could not be started. */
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
MUST_CHECK struct fixture *fixture_inspected(struct verify_run *verify, struct error *err);
/* Tells the server, if there is one, to end its sandboxes and exit. Fails with errno. */
int fixture_stop_server(struct verify_run *verify);
/* Ends every fixture that is still running, and adds its output to the transcript. */
MUST_CHECK int fixtures_collect(struct verify_run *verify, struct error *err);
/* A limit for the `strained` fixture: `wanted`, unless the policy allows less. */
uint64_t strained_limit(const struct verify_run *verify, enum limit limit, uint64_t wanted);
/* Has a running fixture search for tokens, and returns the answer. Fails if the search missed a
 * control token or read no process's memory. A NULL `fixture` passes on an earlier error. */
MUST_CHECK json_object *fixture_search(struct verify_run *verify, struct fixture *fixture,
                                       struct error *err);

/* evidence.c: what the host can see for itself. */
/* The SHA-256 of a file, as sha256sum gives it. */
MUST_CHECK int digest_file(const char *path, struct sha256_digest *digest, struct error *err);
/* A file's size with its modification time, which any write changes, or else with a hash of its
 * content. NULL if the file cannot be read. */
json_object *fingerprint_file(const char *path, bool with_content);
/* The hash of a policy, with all that it extends. NULL if it does not load. */
json_object *fingerprint_policy(const char *path);
/* Whether a copy of the file or folder `source` would include `path`, under any of its names. */
bool copy_includes(const char *source, const char *path);
/* An object with a key for each file below a folder of the scratch folder. */
json_object *verify_run_list_files(struct verify_run *verify, const char *below);
/* The names of the scratch folder's files that hold the token, but for those in GRANTED. */
MUST_CHECK json_object *verify_run_find_token(struct verify_run *verify, const struct token *token,
                                              struct error *err);
/* Every record of AUDIT_LOG. */
MUST_CHECK json_object *verify_run_read_audit(struct verify_run *verify, struct error *err);
/* The same for another log. */
MUST_CHECK json_object *audit_read_all(const char *log, struct error *err);
/* The last of `records` with this task and event, borrowed; or NULL. */
json_object *audit_find(json_object *records, const char *task, const char *event);
