#include "vmm/review/story.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/review/story_events.h"
#include "vmm/review/wording.h"
#include "vmm/sandbox/spec.h"

/* For one call: of its allowed requests, and of its denied ones. The summary counts them all. */
#define EGRESS_STEPS_MAX 200

static const char *const introduction[] = {
    "mayfly runs untrusted code in small virtual machines, called guests. A task is a group of",
    "calls. Each call gets a guest of its own, which has only what the operator's policy grants.",
    "",
    "This report is from mayfly's audit log. The host observed all of it, except what is marked",
    "\"guest>\": the guest said that, and it may be false. A guest also chooses the names of the",
    "hosts that it asks for and of the files that it returns. Times are UTC.",
    NULL,
};

static void count_egress(struct story *story, json_object *record, const struct story_step *step)
{
    story->bytes[0] += (uint64_t)spec_number(record, "sent");
    story->bytes[1] += (uint64_t)spec_number(record, "received");
    /* A transfer that was denied half-way has reached its host too. */
    if (!step->title || (step->tone == TONE_DENIED && spec_number(record, "sent") == 0))
        return;
    tally_add(&story->topics[TOPIC_HOSTS], "%s", record_text(record, "target"));
    if (json_get_text(record, "secret"))
        tally_add(&story->topics[TOPIC_SECRETS], "%s, for %s", record_text(record, "secret"),
                  record_text(record, "target"));
}

static void count_approval(struct story *story, const struct task_event *event, const char *call)
{
    SCOPED_FREE char *person = wording_of_person(spec_part(event->record, "by"));
    const char *input = record_text(spec_part(event->record, "input"), "text");

    if (record_is(event->record, "answer", "allowed"))
        tally_add(&story->topics[TOPIC_APPROVALS], "call %" PRIu64 ", by %s: %s%s%s",
                  event->call->number, person, call, *input ? ", with " : "", input);
}

static void count(struct story *story, const struct task_event *event,
                  const struct story_step *step)
{
    json_object *record = event->record;
    SCOPED_FREE char *denial = wording_of_denial(event);
    SCOPED_FREE char *call = wording_of_call(event->call);

    if (*step->time && (!*story->period[0] || strcmp(step->time, story->period[0]) < 0))
        memcpy(story->period[0], step->time, sizeof(step->time));
    if (strcmp(step->time, story->period[1]) > 0)
        memcpy(story->period[1], step->time, sizeof(step->time));
    if (denial)
        tally_add(
            &story->topics[strcmp(event->name, "egress") ? TOPIC_DENIALS : TOPIC_EGRESS_DENIALS],
            "call %" PRIu64 ", %s", event->call->number, denial);
    if (!strcmp(event->name, "request")) {
        SCOPED_FREE char *person = wording_of_person(spec_part(record, "caller"));
        tally_add(&story->topics[TOPIC_CALLERS], "%s", person);
        story->calls++;
    } else if (!strcmp(event->name, "start")) {
        tally_add(&story->topics[TOPIC_RAN], "%s", call);
    } else if (!strcmp(event->name, "result") && step->tone == TONE_WARNING) {
        tally_add(&story->topics[TOPIC_FAILURES], "call %" PRIu64 ", %s", event->call->number,
                  call);
    } else if (!strcmp(event->name, "approval")) {
        count_approval(story, event, call);
    } else if (!strcmp(event->name, "egress")) {
        count_egress(story, record, step);
    } else if (!strcmp(event->name, "files")) {
        story->files[!record_is(record, "direction", "in")] +=
            json_length(record_list(record, "files")) +
            (uint64_t)spec_number(spec_part(record, "omitted"), "count");
    }
}

/* Calls may overlap. The steps stay in the log's order, so a call can have several sections. */
static void enter_section(struct story *story, const struct task_event *event)
{
    const struct task_call *call = event->call;
    const bool is_first = !strcmp(event->name, "request");

    if (!is_first && story->section && !strcmp(story->section, call->id))
        return;
    SCOPED_FREE char *id = story_line(call->id);
    SCOPED_FREE char *title = call->number ? text_format("Call %" PRIu64 "%s", call->number,
                                                         is_first ? "" : ", continued")
                                           : text_copy("Outside any call");
    story->format->section(story->steps, title, id);
    free(story->section);
    story->section = text_copy(call->id);
}

/* Returns whether the step is to be shown. */
static bool limit_egress(const struct task_event *event, struct story_step *step)
{
    const bool is_denied = step->tone == TONE_DENIED;
    const uint64_t number = ++event->call->egress_counts[is_denied];

    if (number != EGRESS_STEPS_MAX + 1)
        return number <= EGRESS_STEPS_MAX;
    story_step_free(step);
    step->tone = TONE_WARNING;
    step->title = is_denied ? "This call's later denied requests are only counted, in the summary"
                            : "This call's later requests are only counted, in the summary";
    story_step_add(step, "to list them", "mayfly audit show --event egress --id %s",
                   event->call->id);
    return true;
}

static int visit(void *context, const struct task_event *event, struct error *err)
{
    struct story *story = context;
    SCOPED_STEP struct story_step step = {0};

    story_describe_event(event, &step);
    count(story, event, &step);
    if (!step.title || (!strcmp(event->name, "egress") && !limit_egress(event, &step)))
        return 0;
    enter_section(story, event);
    if (event->follows_break && !story->has_shown_break)
        story->format->step(
            story->steps, &(struct story_step){.tone = TONE_DENIED,
                                               .title = "The log fails its check at or before "
                                                        "this point: what follows may be forged"});
    story->has_shown_break |= event->follows_break;
    story->format->step(story->steps, &step);
    return ferror(story->steps) ? fail_errno(err, "cannot write a temporary file") : 0;
}

int story_read(struct story *story, const struct task_query *query, struct error *err)
{
    story->task = query->task;
    story->steps = tmpfile();
    if (!story->steps)
        return fail_errno(err, "cannot create a temporary file");
    if (task_log_read(query, visit, story, &story->chain, err) < 0)
        return -1;
    return fseek(story->steps, 0, SEEK_SET) < 0 ? fail_errno(err, "cannot write a temporary file")
                                                : 0;
}

static void describe_chain(const struct task_chain *chain, struct story_step *step)
{
    const struct audit_verification *found = &chain->found;

    if (chain->fault.code) {
        step->tone = TONE_DENIED;
        step->title = chain->fault.code == ERROR_AUDIT_BROKEN
                          ? "The log's chain is BROKEN, so do not rely on this report"
                          : "The log's chain could NOT be checked, so do not rely on this report";
        story_step_add(step, "cause", "%s", chain->fault.message);
        return;
    }
    step->tone = TONE_GOOD;
    step->title = "The log's chain holds";
    story_field_set_note(story_step_add(step, "checked",
                                        "records %" PRIu64 " to %" PRIu64
                                        ": each has the hash of the one before",
                                        found->first, found->last.sequence),
                         "last hash %s", found->last.hash);
    story_step_add(step, "seal", "%s",
                   *found->last.key
                       ? "keyed: only a holder of the audit key could have rewritten it"
                       : "not keyed: the host's operator could have rewritten it all");
    const size_t before = step->field_count;
    if (!found->has_kept_head)
        story_step_add(step, "but", "this is a copy, so its end may have been cut off unseen");
    if (found->first > 1)
        story_step_add(step, "but", "earlier records have expired, and may have been this task's");
    if (found->unsynced > 0)
        story_step_add(step, "but", "%" PRIu64 " records were lost when the host stopped",
                       found->unsynced);
    if (chain->torn_lines > 0)
        story_step_add(step, "but", "%zu records were torn by a crash", chain->torn_lines);
    if (step->field_count > before)
        step->tone = TONE_WARNING;
}

static void add_tally(struct story_step *step, const char *name, const struct tally *tally)
{
    if (!tally->counts) {
        story_step_add(step, name, "none");
        return;
    }
    const size_t first = step->field_count;
    json_object_object_foreach (tally->counts, text, number) {
        const char *shown_name = step->field_count == first ? name : "";
        const int64_t times = json_object_get_int64(number);

        if (times > 1)
            story_step_add(step, shown_name, "%s (%" PRId64 " times)", text, times);
        else
            story_step_add(step, shown_name, "%s", text);
    }
    if (tally->others > 0)
        story_step_add(step, "", "and %" PRIu64 " more", tally->others);
}

static void describe_activity(const struct story *story, struct story_step *step)
{
    step->title = "What the task did";
    story_step_add(step, "when", "%s to %s", story->period[0], story->period[1]);
    story_step_add(step, "calls", "%" PRIu64 " asked for, %" PRIu64 " started", story->calls,
                   story->topics[TOPIC_RAN].total);
    add_tally(step, "who asked", &story->topics[TOPIC_CALLERS]);
    add_tally(step, "what ran", &story->topics[TOPIC_RAN]);
    add_tally(step, "what failed", &story->topics[TOPIC_FAILURES]);
    story_step_add(step, "files", "%" PRIu64 " went in, %" PRIu64 " came out", story->files[0],
                   story->files[1]);
    add_tally(step, "hosts", &story->topics[TOPIC_HOSTS]);
    if (story->topics[TOPIC_HOSTS].total > 0)
        story_step_add(step, "traffic", "%" PRIu64 " bytes sent, %" PRIu64 " received",
                       story->bytes[0], story->bytes[1]);
    add_tally(step, "secrets used", &story->topics[TOPIC_SECRETS]);
    add_tally(step, "approved", &story->topics[TOPIC_APPROVALS]);
}

static void describe_denials(const struct story *story, struct story_step *step)
{
    const struct tally *calls = &story->topics[TOPIC_DENIALS];
    const struct tally *egress = &story->topics[TOPIC_EGRESS_DENIALS];

    if (calls->total > 0)
        add_tally(step, "to the caller", calls);
    if (egress->total > 0)
        add_tally(step, "to the guest", egress);
    step->title = step->field_count > 0 ? "What was denied" : "Nothing was denied";
    step->tone = step->field_count > 0 ? TONE_DENIED : TONE_PLAIN;
}

int story_write(struct story *story, FILE *out, struct error *err)
{
    struct story_step summary[3] = {0};
    SCOPED_FREE char *task = story_line(story->task);
    char chunk[16 * KIB];

    describe_chain(&story->chain, &summary[0]);
    describe_activity(story, &summary[1]);
    describe_denials(story, &summary[2]);
    story->format->begin(out, task, introduction);
    story->format->section(out, "Summary", "");
    for (size_t i = 0; i < ARRAY_LEN(summary); i++) {
        story->format->step(out, &summary[i]);
        story_step_free(&summary[i]);
    }
    for (size_t size; !ferror(out) && (size = fread(chunk, 1, sizeof(chunk), story->steps)) > 0;)
        fwrite(chunk, 1, size, out);
    if (ferror(story->steps))
        return fail_errno(err, "cannot read a temporary file");
    story->format->end(out);
    return fflush(out) != 0 || ferror(out) ? fail_errno(err, "cannot write the report") : 0;
}

void story_free(struct story *story)
{
    if (story->steps)
        fclose(story->steps);
    free(story->section);
    for (size_t i = 0; i < TOPIC_COUNT; i++)
        tally_free(&story->topics[i]);
}
