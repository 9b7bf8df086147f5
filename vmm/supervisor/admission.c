#include "vmm/supervisor/admission.h"

#include <stdio.h>
#include <string.h>

#include "vmm/jail/jail.h"
#include "vmm/policy/sequence.h"
#include "vmm/supervisor/approval_request.h"
#include "vmm/supervisor/policy_input.h"

struct admission {
    struct task *task;
    struct survey survey;
    struct history history;
    struct decision decision;
};

static void admission_close(struct admission *a)
{
    survey_free(&a->survey);
    history_close(&a->history);
    decision_free(&a->decision);
}

/* Leaves the task's history locked, so that the decision holds until the call has joined it. */
static int decide(struct admission *a, struct error *err)
{
    const struct task *task = a->task;
    const struct sandbox_request *request = &task->request;
    struct decision *decision = &a->decision;

    a->history.owner = request->key_id;
    a->history.owner_name = request->key_name;
    if (request->task && history_open(&a->history, request->task, err) < 0)
        return -1;
    a->survey.question.history = request->task ? &a->history : NULL;
    if (!request->policy) {
        *decision = (struct decision){.verdict = VERDICT_ALLOW, .rule = "no policy"};
        return 0;
    }
    policy_decide(request->policy, &a->survey.question, decision);
    if (task->tool && a->survey.override)
        decision_deny(decision, "override", a->survey.override, "tools",
                      "the policy fixes how a tool runs, so a call cannot set '%s'",
                      a->survey.override);
    else if (task->choice.fell_back && !strcmp(decision->rule, "engines"))
        decision_deny(decision, "engine", a->survey.question.engine, "engines",
                      "no entry in the policy's \"engines\" allows the engine '%s', and kvm cannot "
                      "be used: %s",
                      a->survey.question.engine, task->choice.reason.message);
    return 0;
}

static int record_decision(struct admission *a, struct error *err)
{
    const struct policy *policy = a->task->request.policy;
    const struct decision *decision = &a->decision;
    struct sandbox_result *result = a->task->result;
    json_object *record = json_new_object();

    json_set_text(record, "verdict", verdict_name(decision->verdict));
    json_set_text(record, "rule", decision->rule);
    json_set_text(record, "reason", decision->reason.code ? decision->reason.message : NULL);
    if (decision->verdict != VERDICT_DENY) {
        json_set(record, "grants", json_object_get(decision->grants));
        json_set(record, "limits", trail_describe_limits(&result->limits));
    }
    json_set_text(record, "policy", policy ? policy->path : NULL);
    json_set_text(record, "policy_sha256", policy ? policy->hash.hex : NULL);
    if (a->task->request.dry_run)
        result->decision = json_object_get(record);
    return trail_write(&a->task->trail, "decision", record, err);
}

/* Fails as the decision, which is a denial, says. */
static int refuse(struct task *task, const struct decision *decision, const char *code,
                  struct error *err)
{
    task->failure = STATUS_DENIED;
    task->result->denials = json_new_array();
    json_append(task->result->denials, json_object_get(decision->denial));
    error_set(err, code, "denied: %s", decision->reason.message);
    return -1;
}

static int keep_history(struct admission *a, int64_t longer, struct error *err)
{
    const struct policy *policy = a->task->request.policy;
    const int64_t expiry =
        policy && policy->task_expiry ? (int64_t)policy->task_expiry : HISTORY_EXPIRY_DEFAULT;

    return history_save(&a->history, expiry + MIN(longer, INT64_MAX - expiry), err);
}

/* Makes the first decision final but for approval, and puts it on record. */
static int settle(struct admission *a, struct error *err)
{
    struct task *task = a->task;
    struct decision *decision = &a->decision;
    const bool denied = decision->verdict == VERDICT_DENY;
    char rule[sizeof(decision->rule)];

    if (!denied && task->request.policy)
        sandbox_request_set_limits(&task->request, &decision->limits);
    if (!denied && sandbox_request_complete(&task->request, err) < 0)
        survey_note_obstacle(&a->survey, err);
    task->result->limits = sandbox_request_limits(&task->request);
    if (!denied && a->survey.bad_input) {
        snprintf(rule, sizeof(rule), "tools.%s.input_schema", task->tool->name);
        decision_deny(decision, "input", task->tool->name, rule, "%s", a->survey.obstacle.message);
        task->failure = STATUS_INVALID_INPUT;
    }
    if (record_decision(a, err) < 0) {
        task->failure = STATUS_ERROR;
        return -1;
    }
    /* Otherwise a task could retry a denied call until its history had expired. */
    if (decision->verdict != VERDICT_ALLOW && a->history.calls && !task->request.dry_run &&
        keep_history(a, 0, err) < 0)
        return -1;
    if (denied)
        return refuse(task, decision, "denied", err);
    *err = a->survey.obstacle;
    return a->survey.obstacle.code ? -1 : 0;
}

static int pull_image(struct task *task, struct error *err)
{
    if (audit_sync(&task->trail.log, err) < 0 ||
        image_open_or_pull(&task->image, task->request.image, task->request.show_progress, err) < 0)
        return -1;
    return survey_resolve_command(task, err);
}

static int refuse_unapproved(struct admission *a, const char *code, const char *why,
                             struct error *err)
{
    decision_deny(&a->decision, "approval", a->task->tool ? a->task->tool->name : POLICY_RUN,
                  a->decision.rule, "%s (%s), and %s", a->decision.reason.message, a->decision.rule,
                  why);
    return refuse(a->task, &a->decision, code, err);
}

static int await_approval(struct admission *a, struct error *err)
{
    struct task *task = a->task;

    if (task->request.io.terminal || task->request.session)
        return refuse_unapproved(a, "approval_required",
                                 task->request.session
                                     ? "what a session will run cannot be approved beforehand"
                                     : "what is typed at a terminal cannot be approved beforehand",
                                 err);
    SCOPED_JSON json_object *answer = consent_ask(task, &a->decision, err);
    if (!answer || trail_write(&task->trail, "approval", json_object_get(answer), err) < 0)
        return -1;
    const char *word = json_get_text(answer, "answer");
    const char *reason = json_get_text(answer, "reason");
    char why[ERROR_MESSAGE_MAX];
    if (!strcmp(word, "allowed"))
        return 0;
    if (!strcmp(word, "cancelled"))
        return fail_interrupted(err);
    if (!strcmp(word, "expired"))
        return refuse_unapproved(a, "approval_expired", "nobody answered in time", err);
    snprintf(why, sizeof(why), "it was refused%s%s", reason ? ": " : "", reason ? reason : "");
    return refuse_unapproved(a, "approval_denied", why, err);
}

/* These take time, so the history is let go meanwhile, and the decision is then made again. */
static int pull_and_ask(struct admission *a, struct error *err)
{
    bool approved = false;

    while (a->survey.question.needs_pull || (a->decision.verdict == VERDICT_APPROVE && !approved)) {
        history_close(&a->history);
        if ((a->survey.question.needs_pull ? pull_image(a->task, err) : await_approval(a, err)) < 0)
            return -1;
        approved = !a->survey.question.needs_pull;
        a->survey.question.needs_pull = false;
        enum verdict before = a->decision.verdict;
        if (decide(a, err) < 0 || (a->decision.verdict > before && record_decision(a, err) < 0))
            return -1;
        if (a->decision.verdict == VERDICT_DENY)
            return refuse(a->task, &a->decision, "denied", err);
    }
    return 0;
}

static int join_history(struct admission *a, struct error *err)
{
    const struct sandbox_request *request = &a->task->request;

    if (!request->task)
        return 0;
    history_add(&a->history, request->tool ? request->tool : POLICY_RUN);
    /* It must outlast this call, whose output is what later calls are guarded against. */
    return keep_history(a, request->timeout == NO_DEADLINE ? 0 : request->timeout, err);
}

int admit(struct task *task, struct error *err)
{
    SCOPED(admission_close)
    struct admission a = {.task = task, .history = HISTORY_NONE};

    if (survey_take(&a.survey, task, err) < 0 || decide(&a, err) < 0 || settle(&a, err) < 0)
        return -1;
    /* Before any jail starts: the image converter's comes first. */
    if (task->request.policy && jail_require(task->request.policy->jail, err) < 0)
        return -1;
    if (!task->request.dry_run)
        return pull_and_ask(&a, err) < 0 ? -1 : join_history(&a, err);
    if (a.decision.verdict == VERDICT_APPROVE)
        return refuse_unapproved(&a, "approval_required", "a dry run asks nobody", err);
    return 0;
}

int admit_more(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    SCOPED(admission_close)
    struct admission a = {task, .history = HISTORY_NONE, .decision.verdict = VERDICT_ALLOW};

    if (!request->policy || !request->policy->sequences)
        return 0;
    a.history.owner = request->key_id;
    a.history.owner_name = request->key_name;
    if (history_open(&a.history, request->task, err) < 0)
        return -1;
    decide_open_session(request->policy, &a.history, &a.decision);
    if (a.decision.verdict == VERDICT_ALLOW)
        return 0;
    /* Nobody can be asked. */
    a.decision.verdict = VERDICT_DENY;
    if (record_decision(&a, err) < 0 || keep_history(&a, 0, err) < 0)
        return -1;
    return fail(err, "denied", "denied: %s", a.decision.reason.message);
}

int admit_copied_inputs(struct task *task, struct error *err)
{
    const struct place *changed = task->approved ? consent_find_change(task) : NULL;
    SCOPED_DECISION struct decision decision = {0};

    if (!changed)
        return 0;
    decision_deny(&decision, "approval", changed->host, "approvals",
                  "%s has changed since the call was approved", changed->host);
    return refuse(task, &decision, "approval_stale", err);
}
