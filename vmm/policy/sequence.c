#include "vmm/policy/sequence.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/policy/fields.h"

static bool has_caps(const struct caps *caps)
{
    return caps->calls > 0 || caps->calls_per_minute > 0;
}

/* The key that makes the policy need a task; NULL if there is none. */
const char *sequence_key_needing_task(const struct policy *policy, const struct tool *tool)
{
    if (policy->sequences)
        return "sequences";
    if (has_caps(&policy->caps))
        return "tasks";
    if (tool && has_caps(&tool->caps))
        return tool->caps.calls > 0 ? "max_calls" : "max_calls_per_minute";
    return NULL;
}

/* The end of a denial, which says how to clear the history. */
struct remedy {
    char text[512];
};

static struct remedy remedy_for(const struct history *history)
{
    const char *task = history->task;
    struct remedy remedy;

    /* A client chooses the id and an operator pastes the command, so only a plain word is shown. */
    if (!task || strspn(task, ASCII_WORD "/") == 0 || task[strspn(task, ASCII_WORD "._-/:@+=,")])
        task = "ID";
    snprintf(remedy.text, sizeof(remedy.text),
             "; the operator can clear the task's history with 'mayfly task forget %s%s%s'", task,
             history->owner ? " --key " : "", history->owner ? history->owner : "");
    return remedy;
}

/* `counted` is a tool's name, or "*" for the task's own caps. */
static bool check_caps(const struct caps *caps, const char *counted, const char *call,
                       const struct history *history, struct decision *decision)
{
    bool over_total = caps->calls > 0 && history_calls(history, counted) >= caps->calls;
    bool over_rate = caps->calls_per_minute > 0 &&
                     history_calls_last_minute(history, counted) >= caps->calls_per_minute;
    bool whole_task = !strcmp(counted, "*");
    char rule[sizeof(decision->rule)];

    if (!over_total && !over_rate)
        return true;
    snprintf(rule, sizeof(rule), "%s%s.max_calls%s", whole_task ? "tasks" : "tools.",
             whole_task ? "" : counted, over_total ? "" : "_per_minute");
    return decision_deny(decision, over_total ? "calls" : "rate", call, rule,
                         "this task has reached the policy's %s of %" PRIu64 "%s", rule,
                         over_total ? caps->calls : caps->calls_per_minute,
                         over_total ? remedy_for(history).text : "");
}

/* Returns the first of `names` that the task has called. With `joined`, the history already holds
 * the open session's own call, which is not counted. */
static const char *find_called(const struct names *names, const struct history *history,
                               bool joined)
{
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        const bool has_own = joined && (!strcmp(name, POLICY_RUN) || !strcmp(name, "*"));
        if (history_calls(history, name) > (has_own ? 1 : 0))
            return name;
    }
    return NULL;
}

static void apply_sequence(const struct sequence *sequence, size_t index, const char *call,
                           const struct history *history, bool joined, struct decision *decision)
{
    const char *earlier = find_called(&sequence->after, history, joined);
    char rule[sizeof(decision->rule)];

    if (!earlier)
        return;
    snprintf(rule, sizeof(rule), "sequences[%zu]", index);
    if (names_find(&sequence->deny, call) >= 0) {
        decision_deny(decision, "sequence", call, rule,
                      "the policy's %s denies '%s' in a task that has called '%s'%s", rule, call,
                      earlier, remedy_for(history).text);
    } else if (decision->verdict == VERDICT_ALLOW && names_find(&sequence->approve, call) >= 0) {
        decision->verdict = VERDICT_APPROVE;
        memcpy(decision->rule, rule, sizeof(rule));
        error_set(&decision->reason, ERROR_APPROVAL,
                  "'%s' needs approval in a task that has called '%s'", call, earlier);
    }
}

static void apply_sequences(const struct policy *policy, const char *call,
                            const struct history *history, bool joined, struct decision *decision)
{
    size_t index = 0;

    for (const struct sequence *rule = policy->sequences; rule && decision->verdict != VERDICT_DENY;
         rule = rule->next)
        apply_sequence(rule, index++, call, history, joined, decision);
}

void decide_open_session(const struct policy *policy, const struct history *history,
                         struct decision *decision)
{
    apply_sequences(policy, POLICY_RUN, history, true, decision);
}

void decide_by_history(const struct policy *policy, const struct tool *tool,
                       const struct history *history, struct decision *decision)
{
    const char *call = tool ? tool->name : POLICY_RUN;
    const char *key = sequence_key_needing_task(policy, tool);

    if (!key)
        return;
    if (!history) {
        decision_deny(decision, "task", call, key,
                      "the policy's \"%s\" goes by a task's history, and this call names no task: "
                      "give --task ID, a request's \"task\" or a sandbox's \"mayfly.task\"",
                      key);
        return;
    }
    apply_sequences(policy, call, history, false, decision);
    if (decision->verdict != VERDICT_DENY &&
        check_caps(&policy->caps, "*", call, history, decision) && tool)
        check_caps(&tool->caps, call, call, history, decision);
}
