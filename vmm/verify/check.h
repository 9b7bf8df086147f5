/* A check states what must hold, and reports findings. One finding that does not hold fails it. */
#pragma once

#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

/* Checks run in this order, since later ones end the tasks that earlier ones use. */
enum check_stage {
    WHILE_RUNNING,
    AFTER_MAIN,
    AFTER_SUCCESSOR,
    AT_THE_END,
    AFTER_ALL, /* no task or server is left for another check */
    CHECK_STAGES,
};

struct check {
    const char *id;
    const char *request;
    const char *expected;
    const char *controls; /* identifiers from controls.c, with a space after each */
    /* A failure to carry the check out fails it, as does having no finding. */
    int (*run)(struct verify_run *verify, struct error *err);
    enum check_stage stage;
};

/* Each ends with a NULL id. */
extern const struct check inventory_checks[], file_checks[], network_checks[], secret_checks[],
    isolation_checks[], integrity_checks[], policy_checks[], limit_checks[], jail_checks[],
    cleanup_checks[], serve_checks[], audit_checks[], copy_checks[], credential_checks[],
    tool_checks[], disk_checks[];

/* Returns the report's "checks". It fails only if it was interrupted. */
MUST_CHECK json_object *checks_run(struct verify_run *verify, struct error *err);
/* Whether --only would choose anything by this name. */
bool checks_have(const char *name);

/* A finding says what was seen, in words that are true whether or not it holds. */
void observe(struct verify_run *verify, bool holds, const char *format, ...) PRINTF_LIKE(3, 4);
/* These return 0, for a check to return. The second leaves it out of the report. */
int not_tested(struct verify_run *verify, const char *format, ...) PRINTF_LIKE(2, 3);
int does_not_apply(struct verify_run *verify);

/* Makes a request that the policy must deny, with a denial of this kind. */
MUST_CHECK int observe_denial(struct verify_run *verify, const char *what,
                              const struct job_spec *spec, const char *kind, struct error *err);
/* Observes where a search found a token, which it must or must not have. */
void observe_token(struct verify_run *verify, json_object *search, const char *what,
                   const char *token, bool wanted);
/* The same for the guest's answers to reading each of the trial's markers. */
void observe_markers(struct verify_run *verify, json_object *outcomes);
json_object *marker_paths(const struct verify_run *verify);
