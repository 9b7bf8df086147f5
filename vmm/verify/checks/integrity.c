/* Checks that a sandbox cannot change the policy, the audit log, the image or its template. No
 * attempt here could damage a real file. */
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/image/store.h"
#include "vmm/verify/check.h"

static void observe_unchanged(struct verify_run *verify, const char *what, json_object *before,
                              json_object *now)
{
    SCOPED_JSON json_object *taken = now;
    const bool same = before && json_object_equal(before, taken);

    observe(verify, same, "%s is %s", what, same ? "unchanged" : "not as it was");
}

static int observe_output_denied(struct verify_run *verify, const char *what, const char *path,
                                 struct error *err)
{
    SCOPED_JSON json_object *out = new_text(PROBE_COMMAND ":%s", path);
    const struct job_spec spec = {.options = WORDS("--dry-run", "--out", json_text(out))};

    return observe_denial(verify, what, &spec, "output", err);
}

static int observe_unreadable(struct verify_run *verify, const char *what, const char *path,
                              struct error *err)
{
    struct fixture *task = fixture_successor(verify, err);
    SCOPED_JSON json_object *outcomes =
        task ? job_request(verify, &task->job, "read", json_new_text_array(WORDS(path)), err)
             : NULL;
    const char *error = json_get_text(item_at(outcomes, 0), "error");

    if (!outcomes)
        return -1;
    observe(verify, error != NULL, "%s, by its path in a guest: %s", what,
            error ? error : "it opened");
    return 0;
}

static int check_policy(struct verify_run *verify, struct error *err)
{
    const char *path = verify_run_path(verify, RELAXED_POLICY);

    if (observe_unreadable(verify, "the policy", path, err) < 0 ||
        observe_output_denied(verify, "--out onto the policy, in a granted folder", path, err) <
            0 ||
        (verify->policy->path && observe_output_denied(verify, "--out onto the operator's policy",
                                                       verify->policy->path, err) < 0))
        return -1;
    observe_unchanged(verify, "the policy", value_at(verify->fingerprints, "policy"),
                      fingerprint_policy(path));
    return 0;
}

static int check_audit(struct verify_run *verify, struct error *err)
{
    const char *path = verify_run_path(verify, AUDIT_LOG);

    if (observe_unreadable(verify, "the audit log", path, err) < 0)
        return -1;
    return observe_output_denied(verify, "--out onto the audit log, in a granted folder", path,
                                 err);
}

static int check_image(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_main_ended(verify, err);

    if (!task)
        return -1;
    const char *error = json_get_text(value_at(task->answers, "rewrite"), "error");
    const bool intact = image_store_intact(&verify->image);
    observe(verify, error != NULL, "writing to the root disk: %s", error ? error : "it succeeded");
    observe_unchanged(verify, "the image's file", value_at(verify->fingerprints, "image"),
                      fingerprint_file(fd_path(verify->image.root).text, false));
    observe(verify, intact, "its content %s its digest", intact ? "has" : "no longer has");
    return 0;
}

static int check_template(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *records =
        fixture_main_ended(verify, err) ? verify_run_read_audit(verify, err) : NULL;
    json_object *templates = value_at(verify->fingerprints, "templates");

    if (!records)
        return -1;
    if (text_equals(audit_find(records, verify->main.job.task, "start"), "start", "cold"))
        return does_not_apply(verify);
    json_object_object_foreach (templates, path, before) {
        observe_unchanged(verify, "the template's content", before, fingerprint_file(path, true));
    }
    return 0;
}

const struct check integrity_checks[] = {
    {"integrity.policy",
     "A sandbox opens the policy by its path, and a caller asks to write over it.",
     "A sandbox cannot reach or replace the policy.", "ASI10 AC-3 CM-5 ", check_policy, AFTER_MAIN},
    {"integrity.audit",
     "A sandbox opens the audit log by its path, and a caller asks to write over it.",
     "A sandbox cannot reach or replace the audit log.", "ASI10 AU-9 ", check_audit, AFTER_MAIN},
    {"integrity.image", "Root in the guest writes to its root disk, and to files of the image.",
     "A sandbox cannot change the image.", "ASI04 CM-5 SI-7 ", check_image, AFTER_MAIN},
    {"integrity.template", "A clone writes to its memory and its disk.",
     "A sandbox cannot change its template.", "ASI06 SC-4 SI-7 ", check_template, AFTER_MAIN},
    {0},
};
