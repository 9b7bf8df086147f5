/* One build, as the files of this folder share it. */
#pragma once

#include "vmm/image/build/build.h"
#include "vmm/image/build/context.h"
#include "vmm/image/build/stage_settings.h"
#include "vmm/image/step.h"
#include "vmm/sandbox/audit_context.h"

#define SCRATCH "scratch"

/* An image that FROM or --from names. The policy has allowed it. */
struct base_image {
    char *name;      /* as it was written */
    char *full_name; /* with a tag, if it has to be pulled */
    bool is_own;     /* it is empty or private, so the policy's "images" need not list it */
    bool needs_pull;
    struct image image;
    struct base_image *next;
};

struct stage {
    const struct instruction *from; /* its other instructions follow */
    size_t count;
    const char *name; /* may be NULL */
    char number[24];

    /* Set when it is planned. */
    struct stage *parent;    /* or NULL, if it starts from an image */
    struct base_image *base; /* under all its parents */
    bool is_built;

    struct image image; /* IMAGE_NONE while it is empty. Its config is in `settings`. */
    struct stage_settings settings;
};

struct builder {
    const struct build_request *request;
    struct build_result *result;
    char id[SANDBOX_ID_SIZE];
    struct audit_context audit;

    struct build_context context;
    struct dockerfile parsed; /* if the request brought no steps */
    const struct dockerfile *file;
    char *file_name; /* for errors; NULL if there is no file */
    struct sha256_digest file_hash;

    json_object *given;            /* the request's arguments, by name */
    struct stage_settings globals; /* the predefined arguments, and those before the first FROM */
    uint64_t expansion_steps;
    struct stage *stages;
    struct base_image *bases;
    bool no_cache;
    bool has_run;        /* a sandbox */
    bool has_named_line; /* the error says already where it happened */
    json_object *denied; /* the hosts that any step was denied, as an object's keys */
};

/* The instruction that is being carried out. */
struct step {
    struct builder *builder;
    struct stage *stage;
    const struct instruction *instruction;
    struct expander expander;
    json_object *flags; /* from flags_read() */
    struct build_event event;
    bool is_cached;
    char sandbox[SANDBOX_ID_SIZE]; /* the id of its last sandbox, or empty */
};

/* admit.c: the policy and the audit log, for what starts no VM. */

/* Records the request, and decides whether it may build at all, and read `paths` on the host. */
MUST_CHECK int build_admit(struct builder *builder, json_object *paths, struct error *err);
/* Finds an image and asks the policy, once for each name. It pulls nothing. */
MUST_CHECK struct base_image *build_admit_image(struct builder *builder, const char *name,
                                                struct error *err);
/* Records how the build ended. `failure` is NULL if it has made its image. */
MUST_CHECK int build_record_end(struct builder *builder, const struct error *failure,
                                struct error *err);

/* inputs.c: opens the context, has the build admitted, and reads the Dockerfile. */
MUST_CHECK int build_open_inputs(struct builder *builder, struct error *err);

/* stages.c */

/* Finds the stages, and checks those that the target needs. Returns the target. */
MUST_CHECK struct stage *stages_plan(struct builder *builder, struct error *err);
/* Builds a planned stage, after those that it needs. */
MUST_CHECK int stage_build(struct builder *builder, struct stage *stage, struct error *err);
/* The stage or image that --from names, built or pulled by now. */
MUST_CHECK const struct image *stage_open_source(const struct step *step, const char *name,
                                                 struct error *err);

/* step.c: what the instructions that make a layer share. */

void step_report(const struct step *step, enum build_event_kind kind, const char *text,
                 size_t size);
void step_notice(const struct step *step, const char *format, ...) PRINTF_LIKE(2, 3);
/* The key under which the layer that `work` describes is cached, on top of `parent`. */
struct sha256_digest step_key(const struct step *step, const struct image *parent,
                              json_object *work);
/* Returns 1 after replacing `image` with what the cache has, or 0. */
MUST_CHECK int step_find(const struct step *step, const struct sha256_digest *key,
                         struct image *image, struct error *err);
/* The key for a step that may use the network, made from the one that step_key() gave it. */
struct sha256_digest step_key_with_grant(const struct sha256_digest *key,
                                         const struct requested_egress *grant, bool was_denied);
/* step_find() for such a step. It finds nothing that a wider grant has fetched. */
MUST_CHECK int step_find_with_grant(const struct step *step, const struct sha256_digest *key,
                                    const struct requested_egress *grant, struct image *image,
                                    struct error *err);
/* Replaces `image` with itself and one more layer. */
MUST_CHECK int step_apply(const struct step *step, struct image_step *layer, struct image *image,
                          struct error *err);
/* image_copy(), for an image that may be empty. */
MUST_CHECK int step_copy_image(struct image *copy, const struct image *image, struct error *err);

/* step_sandbox.c */

/* The build's own request, with the limits that suit a build. */
struct sandbox_request step_sandbox_request(const struct step *step);
/* Runs it, with its output going to the build's report. `result` is new. */
void step_sandbox_run(struct step *step, struct sandbox_request request,
                      struct sandbox_result *result);
/* Unless that result is ok, fails and moves it into the build's result. */
MUST_CHECK int step_sandbox_check(const struct step *step, struct sandbox_result *result,
                                  struct error *err);

/* run_step.c */
MUST_CHECK int run_step(struct step *step, struct error *err);
/* Fails if the mount is of a secret that it requires and that the build lacks. */
MUST_CHECK int run_step_check_secret(const struct builder *builder, json_object *mount,
                                     struct error *err);

/* copy_step.c */
MUST_CHECK int copy_step(struct step *step, struct error *err);
MUST_CHECK int copy_step_make_workdir(struct step *step, struct error *err);
/* Returns all that decides what a bind mount holds, and notes the files' state in `mount`. */
MUST_CHECK json_object *copy_step_describe_mount(struct step *step, json_object *mount,
                                                 struct error *err);
/* Then adds its source to `image`, at `path`. Returns 0, or 1 if the files have changed since. */
MUST_CHECK int copy_step_add_mount(struct step *step, json_object *mount, const char *path,
                                   struct image *image, struct error *err);

/* download.c: fetches a URL in a sandbox. Returns a file with no name. `checksum` may be NULL. */
MUST_CHECK int download(struct step *step, const char *url, const char *checksum,
                        struct error *err);
