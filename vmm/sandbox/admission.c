#include "vmm/sandbox/admission.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/jail/jail.h"
#include "vmm/policy/excerpt.h"
#include "vmm/policy/sequence.h"
#include "vmm/sandbox/approval_request.h"
#include "vmm/sandbox/policy_input.h"
#include "vmm/sandbox/spec.h"

struct admission {
    struct sandbox *sandbox;
    struct policy_input policy_input;
    struct history history;
    struct decision decision;
    struct approval approval;
    bool lacks_copies; /* with no policy: its host paths could not be resolved */
};

void admission_free(struct admission **admission)
{
    SCOPED_FREE struct admission *a = TAKE(*admission);

    if (!a)
        return;
    policy_input_free(&a->policy_input);
    history_close(&a->history);
    decision_free(&a->decision);
    approval_close(&a->approval);
}

static struct admission *admission_new(struct sandbox *sandbox)
{
    struct admission *a = memory_new(1, sizeof(*a));

    *a = (struct admission){sandbox, .history = HISTORY_NONE, .approval = APPROVAL_NONE};
    return a;
}

static const char *call_name(const struct sandbox_request *request)
{
    return request->tool ? request->tool : POLICY_RUN;
}

/* What the history noted when it counted this same call, before a restart; otherwise NULL. */
static json_object *earlier_admission(const struct admission *a)
{
    return json_get(a->history.latest, a->sandbox->result->id, json_type_object);
}

/* A call that was admitted before a restart is decided without itself. Under the same policy the
 * history's verdict stands, whatever was called since, and so does any need for approval. */
static void apply_policy(struct admission *a)
{
    const struct sandbox_request *request = &a->sandbox->request;
    struct policy_request question = a->policy_input.question;
    json_object *earlier = earlier_admission(a);
    const char *policy = json_get_text(earlier, "policy_sha256");
    SCOPED_JSON json_object *calls = earlier ? json_copy(a->history.calls) : NULL;
    SCOPED_JSON json_object *latest = earlier ? json_copy(a->history.latest) : NULL;
    struct history others = a->history;

    if (earlier) {
        others.calls = calls;
        others.latest = latest;
        history_withdraw(&others, call_name(request), a->sandbox->result->id);
        question.history = &others;
        question.passed_history = policy && !strcmp(policy, request->policy->hash.hex);
    }
    policy_decide(request->policy, &question, &a->decision);
    if (!question.passed_history || a->decision.verdict != VERDICT_ALLOW ||
        !json_get_text(earlier, "rule"))
        return;
    a->decision.verdict = VERDICT_APPROVE;
    snprintf(a->decision.rule, sizeof(a->decision.rule), "%s", json_get_text(earlier, "rule"));
    error_set(&a->decision.reason, ERROR_APPROVAL, "%s", json_get_text(earlier, "reason") ?: "");
}

/* With no policy, the host paths are resolved only to be recorded. So a failure stops nothing. */
static void gather_copies_for_record(struct admission *a)
{
    char path[PATH_MAX];
    struct error ignored;

    for (const char *const *name = a->sandbox->request.env_files; name && *name; name++) {
        if (pathname_resolve(*name, path))
            json_append_text(a->sandbox->host_files.paths, path);
    }
    a->lacks_copies = policy_input_gather_copies(&a->policy_input, &ignored) < 0;
}

static void decide_without_policy(struct admission *a)
{
    policy_decide_without(&a->policy_input.question, &a->decision);
    if (a->lacks_copies)
        json_release(&a->decision.grants);
}

/* Leaves the task's history locked, so that the decision stays valid until this call is added. */
static int decide(struct admission *a, struct error *err)
{
    const struct sandbox *sandbox = a->sandbox;
    const struct sandbox_request *request = &sandbox->request;
    struct decision *decision = &a->decision;

    a->history.owner = request->key_id;
    a->history.owner_name = request->key_name;
    if (request->task && history_open(&a->history, request->task, err) < 0)
        return -1;
    a->policy_input.question.history = request->task ? &a->history : NULL;
    if (!request->policy) {
        decide_without_policy(a);
        return 0;
    }
    apply_policy(a);
    if (sandbox->tool && a->policy_input.override)
        decision_deny(decision, "override", a->policy_input.override, "tools",
                      "the policy fixes how a tool runs, so a call cannot set '%s'",
                      a->policy_input.override);
    else if (sandbox->choice.fell_back && !strcmp(decision->rule, "engines"))
        decision_deny(decision, "engine", a->policy_input.question.engine, "engines",
                      "no entry in the policy's \"engines\" allows the engine '%s', and kvm cannot "
                      "be used: %s",
                      a->policy_input.question.engine, sandbox->choice.reason.message);
    return 0;
}

static int record_decision(struct admission *a, struct error *err)
{
    const struct policy *policy = a->sandbox->request.policy;
    const struct decision *decision = &a->decision;
    struct sandbox_result *result = a->sandbox->result;
    json_object *record = json_new_object();

    json_set_text(record, "verdict", verdict_name(decision->verdict));
    json_set_text(record, "rule", decision->rule);
    json_set_text(record, "reason", decision->reason.code ? decision->reason.message : NULL);
    if (decision->verdict != VERDICT_DENY) {
        json_set(record, "grants", json_object_get(decision->grants));
        json_set(record, "limits", audit_context_describe_limits(&result->limits));
    }
    json_set_text(record, "policy", policy ? policy->path : NULL);
    json_set_text(record, "policy_sha256", policy ? policy->hash.hex : NULL);
    if (a->sandbox->request.dry_run)
        result->decision = json_object_get(record);
    return audit_context_write(&a->sandbox->audit, "decision", record, err);
}

/* Fails the run with the reason in `decision`, which is a denial. */
static int refuse(struct sandbox *sandbox, const struct decision *decision, enum error_code code,
                  struct error *err)
{
    sandbox->failure = STATUS_DENIED;
    sandbox->result->denials = json_new_array();
    json_append(sandbox->result->denials, json_object_get(decision->denial));
    error_set(err, code, "denied: %s", decision->reason.message);
    return -1;
}

static int save_history(struct admission *a, int64_t extra_time, struct error *err)
{
    const struct policy *policy = a->sandbox->request.policy;
    const int64_t expiry =
        policy && policy->task_expiry ? (int64_t)policy->task_expiry : HISTORY_EXPIRY_DEFAULT;

    return history_save(&a->history, expiry + MIN(extra_time, INT64_MAX - expiry), err);
}

/* Applies the first decision's limits, and records it. Fails on a denial or a deferred error.
 * Approval may still be needed. */
static int apply_decision(struct admission *a, struct error *err)
{
    struct sandbox *sandbox = a->sandbox;
    struct decision *decision = &a->decision;
    const bool denied = decision->verdict == VERDICT_DENY;
    char rule[sizeof(decision->rule)];

    if (!denied && sandbox->request.policy)
        sandbox_request_set_limits(&sandbox->request, &decision->limits);
    if (!denied && sandbox_request_complete(&sandbox->request, err) < 0)
        policy_input_defer_error(&a->policy_input, err);
    sandbox->result->limits = sandbox_request_limits(&sandbox->request);
    if (!denied && a->policy_input.bad_input) {
        snprintf(rule, sizeof(rule), "tools.%s.input_schema", sandbox->tool->name);
        decision_deny(decision, "input", sandbox->tool->name, rule, "%s",
                      a->policy_input.deferred_error.message);
        sandbox->failure = STATUS_INVALID_INPUT;
    }
    if (record_decision(a, err) < 0) {
        sandbox->failure = STATUS_ERROR;
        return -1;
    }
    /* Renew the history's expiry. Otherwise a task could retry a denied call until it expired. */
    if (decision->verdict != VERDICT_ALLOW && a->history.calls && !sandbox->request.dry_run &&
        save_history(a, 0, err) < 0)
        return -1;
    if (denied)
        return refuse(sandbox, decision, ERROR_DENIED, err);
    *err = a->policy_input.deferred_error;
    return a->policy_input.deferred_error.code ? -1 : 0;
}

static int pull_image(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const struct pull_settings settings = {.show_progress = request->show_progress,
                                           .cancel = request->cancel,
                                           .queue = request->pull_queue,
                                           .fetch.is_restricted = request->policy != NULL};

    if (audit_sync(&sandbox->audit.log, err) < 0 ||
        image_open_or_pull(&sandbox->image, request->image, &settings, err) < 0)
        return -1;
    return policy_input_resolve_command(sandbox, err);
}

static int refuse_unapproved(struct admission *a, enum error_code code, const char *why,
                             struct error *err)
{
    decision_deny(&a->decision, "approval", a->sandbox->tool ? a->sandbox->tool->name : POLICY_RUN,
                  a->decision.rule, "%s (%s), and %s", a->decision.reason.message, a->decision.rule,
                  why);
    return refuse(a->sandbox, &a->decision, code, err);
}

static int ask_approval(struct admission *a, struct error *err)
{
    const struct sandbox_request *request = &a->sandbox->request;

    if (request->io.terminal || request->session.wanted)
        return refuse_unapproved(a, ERROR_APPROVAL_REQUIRED,
                                 request->session.wanted
                                     ? "what a session will run cannot be approved beforehand"
                                     : "what is typed at a terminal cannot be approved beforehand",
                                 err);
    return approval_request_open(a->sandbox, &a->decision, &a->approval, err);
}

static int await_approval(struct admission *a, struct error *err)
{
    struct sandbox *sandbox = a->sandbox;
    SCOPED_JSON json_object *answer = approval_await(&a->approval, sandbox->request.cancel, err);

    if (!answer)
        return -1;
    approval_request_describe(sandbox, answer);
    if (audit_context_write(&sandbox->audit, "approval", json_object_get(answer), err) < 0)
        return -1;
    const char *word = json_get_text(answer, "answer");
    const char *reason = json_get_text(answer, "reason");
    char why[ERROR_MESSAGE_MAX];
    if (!strcmp(word, "allowed"))
        return 0;
    if (!strcmp(word, "cancelled"))
        return fail_interrupted(err);
    if (!strcmp(word, "expired"))
        return refuse_unapproved(a, ERROR_APPROVAL_EXPIRED, "nobody answered in time", err);
    snprintf(why, sizeof(why), "it was refused%s%s", reason ? ": " : "", reason ? reason : "");
    return refuse_unapproved(a, ERROR_APPROVAL_DENIED, why, err);
}

/* A pull and an approval are slow, so the history is unlocked during them. Other calls may have
 * joined it meanwhile. */
static int decide_again(struct admission *a, struct error *err)
{
    const enum verdict before = a->decision.verdict;

    a->policy_input.question.needs_pull = false;
    if (decide(a, err) < 0 || (a->decision.verdict > before && record_decision(a, err) < 0))
        return -1;
    if (a->decision.verdict == VERDICT_DENY)
        return refuse(a->sandbox, &a->decision, ERROR_DENIED, err);
    return 0;
}

static int join_history(struct admission *a, struct error *err)
{
    const struct sandbox_request *request = &a->sandbox->request;

    if (!request->task)
        return 0;
    if (!earlier_admission(a)) {
        history_add(&a->history, call_name(request));
        if (request->key_id)
            history_note(&a->history, a->sandbox->result->id, json_new_object());
    }
    json_object *note = earlier_admission(a);
    if (note && request->policy)
        json_set_text(note, "policy_sha256", request->policy->hash.hex);
    if (note && a->decision.verdict == VERDICT_APPROVE) {
        json_set_text(note, "rule", a->decision.rule);
        json_set_text(note, "reason", a->decision.reason.message);
    }
    a->sandbox->joined_history = true;
    /* The history must outlast this call, since the rules guard later calls against its output. */
    return save_history(a, request->timeout == NO_DEADLINE ? 0 : request->timeout, err);
}

/* Sessions with no key have no server to count them. */
static int count_sessions(struct sandbox_request *request, struct error *err)
{
    const struct sandbox_entry *resumed = request->session.resumes;
    struct store_usage usage;

    if (!request->session.wanted || !request->policy || request->key_id ||
        request->session.is_import)
        return 0;
    if (store_measure(NULL, &usage, err) < 0)
        return -1;
    request->session.others =
        usage.sessions - (resumed && (resumed->is_idle || resumed->is_frozen) && usage.sessions);
    return 0;
}

int admit_saved_files(struct sandbox *sandbox, json_object *spec, struct error *err)
{
    SCOPED_POLICY struct policy *policy = policy_from_excerpt(spec_part(spec, "policy"));
    const char *task = json_get_text(spec, "task");
    SCOPED_HISTORY struct history history = HISTORY_NONE;
    SCOPED_DECISION struct decision decision = {.verdict = VERDICT_ALLOW};

    if (!task || !policy)
        return 0;
    history.owner = json_get_text(spec, "key_id");
    history.owner_name = json_get_text(spec, "key");
    if (history_open(&history, task, err) < 0)
        return -1;
    decide_open_session(policy, &history, &decision);
    if (decision.verdict == VERDICT_ALLOW)
        return 0;
    if (admit_record_denial(sandbox, decision.rule, &decision.reason, err) < 0)
        return -1;
    sandbox->failure = STATUS_DENIED;
    return fail(err, ERROR_DENIED, "denied: %s", decision.reason.message);
}

/* A copy that joins its origin's task is decided by that history anyway. */
static int check_origins_task(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    json_object *spec = request->session.origin ? request->session.origin->spec : NULL;
    const char *task = json_get_text(spec, "task");

    if (!task || (request->task && !strcmp(task, request->task)))
        return 0;
    return admit_saved_files(sandbox, spec, err);
}

int admit(struct sandbox *sandbox, struct error *err)
{
    SCOPED(admission_free) struct admission *a = admission_new(sandbox);

    if (count_sessions(&sandbox->request, err) < 0 || check_origins_task(sandbox, err) < 0 ||
        policy_input_gather(&a->policy_input, sandbox, err) < 0)
        return -1;
    if (!sandbox->request.policy)
        gather_copies_for_record(a);
    if (decide(a, err) < 0 || apply_decision(a, err) < 0)
        return -1;
    /* Check this before any jail starts. The first may be the image converter's, during a pull. */
    if (sandbox->request.policy && jail_require(sandbox->request.policy->jail, err) < 0)
        return -1;
    if (sandbox->request.dry_run)
        return a->decision.verdict == VERDICT_ALLOW
                   ? 0
                   : refuse_unapproved(a, ERROR_APPROVAL_REQUIRED, "a dry run asks nobody", err);

    if (a->policy_input.question.needs_pull) {
        history_close(&a->history);
        if (pull_image(sandbox, err) < 0 || decide_again(a, err) < 0)
            return -1;
    }
    if (a->decision.verdict == VERDICT_ALLOW)
        return join_history(a, err);
    history_close(&a->history);
    if (ask_approval(a, err) < 0)
        return -1;
    sandbox->admission = TAKE(a);
    return 0;
}

void admit_await_answer(const struct sandbox *sandbox)
{
    approval_wait(&sandbox->admission->approval, sandbox->request.cancel);
}

/* If this fails the call stays counted, which is the safe side. */
void admit_withdraw(const struct sandbox *sandbox)
{
    const struct sandbox_request *request = &sandbox->request;
    SCOPED_HISTORY struct history history = HISTORY_NONE;
    struct error ignored;

    history.owner = request->key_id;
    history.owner_name = request->key_name;
    if (!request->task || !(sandbox->joined_history || request->stored.is_repeat) ||
        history_open(&history, request->task, &ignored) < 0 ||
        !json_get(history.latest, sandbox->result->id, json_type_object))
        return;
    history_withdraw(&history, call_name(request), sandbox->result->id);
    (void)!history_save(&history, 0, &ignored);
}

int admit_once_approved(struct sandbox *sandbox, struct error *err)
{
    SCOPED(admission_free) struct admission *a = TAKE(sandbox->admission);

    return await_approval(a, err) < 0 || decide_again(a, err) < 0 ? -1 : join_history(a, err);
}

int admit_copies(struct sandbox *sandbox, struct error *err)
{
    SCOPED(admission_free) struct admission *a = admission_new(sandbox);

    a->policy_input = (struct policy_input){.sandbox = sandbox, .texts = json_new_array()};
    if (!sandbox->request.policy) {
        gather_copies_for_record(a);
        decide_without_policy(a);
        return record_decision(a, err);
    }
    if (policy_input_gather_copies(&a->policy_input, err) < 0)
        return -1;
    policy_decide_copies(sandbox->request.policy, &a->policy_input.question, &a->decision);
    if (record_decision(a, err) < 0)
        return -1;
    return a->decision.verdict == VERDICT_DENY ? refuse(sandbox, &a->decision, ERROR_DENIED, err)
                                               : 0;
}

int admit_command(struct sandbox *sandbox, struct error *err)
{
    SCOPED(admission_free) struct admission *a = admission_new(sandbox);
    struct sandbox_request *request = &sandbox->request;
    const struct policy_request question = {.limits = sandbox_request_limits(request),
                                            .webhook = request->webhook};

    if (request->policy) {
        policy_decide_command(request->policy, &question, &a->decision);
        request->io.max_output = a->decision.limits.of[LIMIT_OF_MAX_OUTPUT];
    } else {
        policy_decide_without(&question, &a->decision);
    }
    const bool denied = a->decision.verdict == VERDICT_DENY;
    if (!denied && !request->webhook && request->io.max_output <= DEFAULT_MAX_OUTPUT)
        return 0;
    sandbox->result->limits.of[LIMIT_OF_MAX_OUTPUT] = request->io.max_output;
    if (exec_join_log(sandbox, err) < 0 || record_decision(a, err) < 0)
        return -1;
    return denied ? refuse(sandbox, &a->decision, ERROR_DENIED, err) : 0;
}

int admit_record_denial(struct sandbox *sandbox, const char *rule, const struct error *reason,
                        struct error *err)
{
    SCOPED(admission_free) struct admission *a = admission_new(sandbox);

    decision_deny(&a->decision, "session", "session", rule, "%s", reason->message);
    return record_decision(a, err);
}

int admit_copied_inputs(struct sandbox *sandbox, struct error *err)
{
    const struct copy_path *changed =
        sandbox->approved ? approval_request_find_change(sandbox) : NULL;
    SCOPED_DECISION struct decision decision = {0};

    if (!changed)
        return 0;
    decision_deny(&decision, "approval", changed->host, "approvals",
                  "%s has changed since the call was approved", changed->host);
    return refuse(sandbox, &decision, ERROR_APPROVAL_STALE, err);
}
