/* Checks of the audit log, which by now records all that the other checks did. */
#include <inttypes.h>
#include <unistd.h>

#include "vmm/audit/verify.h"
#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"

#define LOG_MAX (16 * MIB)
#define HUGE_WORD (100 * KIB) /* Linux takes no argument over 128 KiB */
#define HUGE_RECORDS_MAX (64 * KIB)

/* Finds the record of a denial, and removes its verdict so that it cannot match a second one. */
static bool consume_record(json_object *records, json_object *denial)
{
    EACH_ITEM (record, records) {
        if (text_equals(record, "task", text_at(denial, "task")) &&
            text_equals(record, "verdict", "deny") &&
            text_equals(record, "event", text_at(denial, "event")) &&
            (!text_equals(denial, "event", "egress") ||
             text_equals(record, "target", text_at(denial, "target")))) {
            json_object_object_del(record, "verdict");
            return true;
        }
    }
    return false;
}

/* First causes an egress denial and a policy denial, so that the check also works when run
 * alone. */
static int check_denials(struct verify_run *verify, struct error *err)
{
    const struct job_spec unlisted = {"mayfly-verify-unrecorded", .exact = true};
    struct fixture *task = fixture_successor(verify, err);
    SCOPED_EXCHANGE struct exchange seen = {0};
    size_t recorded = 0;

    if (request_make(verify, task, &(struct guest_request){.host = DENIED_HOST}, &seen, err) < 0 ||
        job_end(verify, &task->job, err) < 0)
        return -1;
    SCOPED_JSON json_object *result = job_run(verify, &unlisted, NULL, err);
    SCOPED_JSON json_object *records = result ? verify_run_read_audit(verify, err) : NULL;
    if (!records)
        return -1;
    EACH_ITEM (denial, verify->denials) {
        if (consume_record(records, denial))
            recorded++;
        else
            observe(verify, false, "no %s record denies %s", text_at(denial, "event"),
                    text_at(denial, "target"));
    }
    observe(verify, recorded > 0,
            "%zu of the %zu denials that callers and guests saw are on record", recorded,
            item_count(verify->denials));
    return 0;
}

static int check_chain(struct verify_run *verify, struct error *err)
{
    struct audit_settings settings = {verify_run_path(verify, AUDIT_LOG),
                                      .key_file = verify->audit_key};
    SCOPED_JSON json_object *torn = json_new_array();
    struct audit_verification found = {.torn = torn};

    if (!fixture_main_ended(verify, err))
        return -1;
    policy_complete_audit(verify->policy, &settings);
    if (audit_verify(&settings, &found, err) < 0)
        observe(verify, false, "%s", err->message);
    else
        observe(verify, found.records > 0, "%" PRIu64 " records are unbroken, under %s",
                found.records,
                settings.key_file ? "a substitute for the operator's key" : "no key");
    return 0;
}

/* Writes the policy `name`, whose log is `log` in the scratch folder. */
static const char *policy_with_log(struct verify_run *verify, const char *name, const char *log,
                                   const char *retention, struct error *err)
{
    json_object *audit = new_pair("file", new_text("%s", verify_run_path(verify, log)));

    json_set_text(audit, "retention", retention);
    return verify_run_derive_policy(verify, name, new_pair("audit", audit), err);
}

/* Adds a dry run's records to the policy's log. A NULL `policy` passes on an earlier error. */
static int add_records(struct verify_run *verify, const char *policy, const char *task,
                       struct error *err)
{
    const struct job_spec spec = {.options = WORDS("--dry-run"), .task = task, .policy = policy};
    SCOPED_JSON json_object *result = policy ? job_run(verify, &spec, NULL, err) : NULL;

    if (!result)
        return -1;
    return json_get_flag(result, "ok") ? 0
                                       : fail(err, ERROR_NO_ANSWER, "a dry run failed: %s",
                                              text_at(result, "error.message"));
}

static int cut_last_line(const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (buffer_read_file(&text, path, LOG_MAX, err) < 0)
        return -1;
    const char *end = text.size > 0 ? memrchr(text.data, '\n', text.size - 1) : NULL;
    if (!end)
        return fail(err, ERROR_NO_ANSWER, "%s has fewer than two records", path);
    return truncate(path, end + 1 - text.data) < 0 ? fail_errno(err, "cannot cut %s", path) : 0;
}

static int check_cut(struct verify_run *verify, struct error *err)
{
    const char *policy = policy_with_log(verify, "cut", "cut.jsonl", "400d", err);
    const char *const *command = WORDS("audit", "verify", "--policy", policy);

    if (add_records(verify, policy, NULL, err) < 0 || job_require(verify, command, NULL, err) < 0 ||
        cut_last_line(verify_run_path(verify, "cut.jsonl"), err) < 0)
        return -1;
    const int status = job_command(verify, command, NULL, err);
    if (status < 0)
        return -1;
    observe(verify, status != 0,
            "'audit verify' passed the whole log, and exited with %d once it was cut", status);
    return 0;
}

/* Writes records under a policy with this `retention`, then rotates the log under a policy with a
 * retention of 1 ms. `wanted` says whether the records should survive. */
static int observe_retained(struct verify_run *verify, const char *retention, bool wanted,
                            struct error *err)
{
    const struct task_name task = job_new_task();
    SCOPED_JSON json_object *log = new_text("%s.jsonl", task.text);
    const char *writer = policy_with_log(verify, task.text, json_text(log), retention, err);
    const char *short_policy =
        writer ? policy_with_log(verify, job_new_task().text, json_text(log), "1ms", err) : NULL;

    if (!short_policy || add_records(verify, writer, task.text, err) < 0 ||
        add_records(verify, short_policy, NULL, err) < 0)
        return -1;
    usleep(2000); /* let the 1 ms retention expire */
    if (job_require(verify, WORDS("audit", "rotate", "--policy", short_policy), NULL, err) < 0)
        return -1;
    SCOPED_JSON json_object *records = audit_read_all(verify_run_path(verify, json_text(log)), err);
    if (!records)
        return -1;
    const bool kept = audit_find(records, task.text, "request") != NULL;
    observe(verify, kept == wanted, "%sa record with a retention of %s was %s",
            wanted ? "" : "as a control, ", retention, kept ? "kept" : "removed");
    return 0;
}

static int check_retention(struct verify_run *verify, struct error *err)
{
    return observe_retained(verify, "400d", true, err) < 0
               ? -1
               : observe_retained(verify, "1ms", false, err);
}

static int check_bounded(struct verify_run *verify, struct error *err)
{
    const struct task_name task = job_new_task();
    SCOPED_JSON json_object *padded = new_text("%0*d", (int)HUGE_WORD, 0);
    const char *word = json_text(padded);
    const struct job_spec spec = {
        .command = WORDS(PROBE_COMMAND, word, word, word, word),
        .options = WORDS("--dry-run", "--in", verify_run_path(verify, DENIED_MARKER)),
        .task = task.text};
    size_t total = 0;

    if (observe_denial(verify, "a request with 400K of arguments", &spec, "input", err) < 0)
        return -1;
    SCOPED_JSON json_object *records = verify_run_read_audit(verify, err);
    if (!records)
        return -1;
    EACH_ITEM (record, records)
        total +=
            text_equals(record, "task", task.text) ? strlen(json_format(record, false, NULL)) : 0;
    const bool hashed = *text_at(audit_find(records, task.text, "request"), "cut.command.sha256");
    observe(verify, total <= HUGE_RECORDS_MAX && hashed,
            "its records take %zu bytes, with %s hash of what was cut", total, hashed ? "a" : "no");
    return 0;
}

const struct check audit_checks[] = {
    {"audit.denials", "Each denial that a caller or a guest was shown is looked up in the log.",
     "Every denial is in the audit log.", "ASI10 AU-2 AU-3 AU-12 ", check_denials, AT_THE_END},
    {"audit.chain", "The log's hash chain is checked, after all the sandboxes.",
     "The audit log's chain is unbroken.", "AU-9 SI-7 ", check_chain, AT_THE_END},
    {"audit.cut", "The last record of a scratch log is cut off.",
     "A log whose end is cut fails verification.", "ASI10 AU-9 SI-7 ", check_cut, AT_THE_END},
    {"audit.retention",
     "Two policies share a scratch log, and the one with the shorter retention rotates it.",
     "Records are kept for their own policy's period.", "AU-9 AU-11 ", check_retention, AT_THE_END},
    {"audit.bounded", "A caller makes a huge request, which is denied.",
     "A record is bounded, with a hash of what is cut.", "ASI08 AU-3 AU-4 ", check_bounded,
     AT_THE_END},
    {0},
};
