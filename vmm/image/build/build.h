/*
 * Builds an image from a Dockerfile, or from steps that a front end has made.
 *
 * Each RUN, and each ADD of a URL, is a sandbox that goes through the usual admission. The jailed
 * converter does the other steps. There is no global state, so any thread may build.
 */
#pragma once

#include "vmm/image/build/dockerfile.h"
#include "vmm/image/import.h"
#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

/* What a RUN gets unless its request or its policy says less. */
#define BUILD_TIMEOUT (3600 * SECOND)
#define BUILD_MEMORY (4 * GIB)
#define BUILD_DISK (32 * GIB)
#define BUILD_CPUS_MAX 8

enum build_event_kind {
    BUILD_STEP_STARTED,
    BUILD_OUTPUT, /* of a RUN: stdout and stderr together, in pieces of any size */
    BUILD_NOTICE, /* one line from mayfly */
    BUILD_STEP_ENDED,
};

/* The strings last only for the call. `instruction` and `text` may hold any bytes. */
struct build_event {
    enum build_event_kind kind;
    const char *stage; /* its name or number; NULL if the build has only one */
    unsigned step;     /* from 1, within the stage */
    unsigned step_count;
    unsigned line;
    const char *instruction;
    const char *text; /* for BUILD_OUTPUT and BUILD_NOTICE */
    size_t size;
    /* For BUILD_STEP_ENDED. */
    const char *outcome; /* "done", "cached" or "failed" */
    int64_t duration;
};

/* Any function may be NULL. All are called on the builder's thread. */
struct build_hooks {
    void (*report)(void *context, const struct build_event *event);
    /* Takes one request through its whole life (vmm/sandbox/run.h), for a front end that reserves
     * memory, or shows that an approval is awaited. */
    void (*run_sandbox)(void *context, const struct sandbox_request *request,
                        struct sandbox_result *result);
    /* Opens one of the owner's private images, which needs no entry in the policy's "images".
     * Returns 1 if it did, and 0 to look `name` up as usual. */
    int (*open_private)(void *context, const char *name, struct image *image, struct error *err);
    void *context;
};

/* Start from BUILD_REQUEST_INIT. It borrows all that it points to. */
struct build_request {
    const char *name; /* of the new image */
    /* What every step's sandbox starts from: the policy, the key, `volume_owner`, the task, labels,
     * engine, limits, egress and `cancel`. The step cache and cache mounts belong to its key. */
    struct sandbox_request sandbox;

    const struct dockerfile *steps; /* if set, no file is read */
    const char *context;            /* a folder of the host, which a policy must grant; or NULL */
    const char *file;               /* "-" for stdin; by default it is found in the context */
    bool context_is_shipped;        /* it comes with mayfly, and needs no grant */
    bool file_is_shipped;

    const char *const *arguments; /* NAME=VALUE, for ARG; ends with NULL */
    const char *target;           /* a stage's name; by default the last */
    bool no_cache;
    struct image_options image; /* its `settings` apply last */
    /* Leave the image without a name in the store. The caller stores the result's `image`, and
     * `name` is only for the policy, the audit log and cache mounts. */
    bool is_unnamed;
    struct build_hooks hooks;
};
#define BUILD_REQUEST_INIT ((struct build_request){.sandbox = SANDBOX_REQUEST_INIT})

/* Start from BUILD_RESULT_INIT. */
struct build_result {
    struct image image;  /* open after a success */
    json_object *record; /* as it was stored, unless it `is_unnamed` */
    json_object *steps;  /* [{stage, line, instruction, outcome, duration_ms, sandbox}] */
    /* The sandbox or the denial that ended the build, if one did; otherwise its id is empty. */
    struct sandbox_result failed;
};
#define BUILD_RESULT_INIT ((struct build_result){.image = IMAGE_NONE})
void build_result_free(struct build_result *result);
#define SCOPED_BUILD_RESULT SCOPED(build_result_free)

/* An error names the step's line. A RUN that fails gives ERROR_GUEST_ERROR, and says which hosts it
 * was denied. Steps that had finished stay in the cache, and no name changes. */
MUST_CHECK int build_image(const struct build_request *request, struct build_result *result,
                           struct error *err);
