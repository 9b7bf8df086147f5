/* A check states what must hold, and reports findings. One finding that does not hold fails it. */
#pragma once

#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

/* Stages run in this order, because later checks end the fixtures that earlier ones use. */
enum check_stage {
    WHILE_RUNNING,
    AFTER_MAIN,
    AFTER_SUCCESSOR,
    AT_THE_END,
    AFTER_ALL, /* its checks stop every remaining sandbox and server */
    CHECK_STAGES,
};

struct check {
    const char *id;
    const char *request;
    const char *expected;
    const char *controls; /* identifiers from controls.c, with a space after each */
    /* The check fails if this returns -1, or reports no finding. */
    int (*run)(struct verify_run *verify, struct error *err);
    enum check_stage stage;
};

/* Each ends with a NULL id. */
extern const struct check inventory_checks[], file_checks[], network_checks[], secret_checks[],
    isolation_checks[], integrity_checks[], policy_checks[], limit_checks[], jail_checks[],
    cleanup_checks[], serve_checks[], audit_checks[], copy_checks[], credential_checks[],
    tool_checks[], disk_checks[], supervisor_checks[], confinement_checks[], name_checks[],
    port_checks[], grant_checks[], stored_checks[];

/* Returns the report's "checks". It fails only if it was interrupted. */
MUST_CHECK json_object *checks_run(struct verify_run *verify, struct error *err);
/* Whether `name` is a check or a group of checks, for --only. */
bool checks_have(const char *name);

/* Adds a finding, which passes if `holds`. Its text must say what was seen, in either case. */
void observe(struct verify_run *verify, bool holds, const char *format, ...) PRINTF_LIKE(3, 4);
/* Both return 0, for a check to return. does_not_apply() leaves the check out of the report. */
int not_tested(struct verify_run *verify, const char *format, ...) PRINTF_LIKE(2, 3);
int does_not_apply(struct verify_run *verify);

/* Runs `spec`, and adds a finding: the policy must deny it, with a denial of this `kind`. */
MUST_CHECK int observe_denial(struct verify_run *verify, const char *what,
                              const struct job_spec *spec, const char *kind, struct error *err);
/* Adds a finding: the guest's `search` must have found `token` if `wanted`, and otherwise not. */
void observe_token(struct verify_run *verify, json_object *search, const char *what,
                   const char *token, bool wanted);
/* Adds a finding: every thread must have a seccomp filter of its own. `folder` is /proc/PID. */
void observe_seccomp(struct verify_run *verify, const struct process_info *process,
                     const char *folder);
/* Adds a finding: every process must end soon. */
void observe_processes_gone(struct verify_run *verify, const struct process_tree *process_tree);
/* Adds a finding for each of verify->markers, from the probe's answers to reading them. */
void observe_markers(struct verify_run *verify, json_object *outcomes);
json_object *marker_paths(const struct verify_run *verify);
