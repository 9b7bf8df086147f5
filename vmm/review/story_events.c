#include "vmm/review/story_events.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/review/wording.h"
#include "vmm/sandbox/spec.h"

/* Of one member. The step says what it leaves out, and `mayfly audit show` has all. */
#define SHOWN_ITEMS_MAX 50
#define SHOWN_TEXT_MAX (64 * KIB)

struct member;
typedef void member_adder(struct story_step *step, const struct member *member, json_object *value);

/* How one member of a record becomes fields. A list of these ends with zeros. */
struct member {
    const char *key;
    const char *name;
    member_adder *add; /* by default add_value() */
    bool is_claim;
};
#define MEMBERS(...) ((const struct member[]){__VA_ARGS__, {0}})

static const char *text_of(json_object *value)
{
    return json_text(value) ?: json_format(value, false, NULL);
}

static void add_value(struct story_step *step, const struct member *member, json_object *value)
{
    const bool is_flag = json_object_is_type(value, json_type_boolean);

    story_step_add(step, member->name, "%s", is_flag ? "yes" : text_of(value))->is_claim =
        member->is_claim;
}

static void add_person(struct story_step *step, const struct member *member, json_object *value)
{
    SCOPED_FREE char *person = wording_of_person(value);

    story_step_add(step, member->name, "%s", person);
}

static void add_command(struct story_step *step, const struct member *member, json_object *value)
{
    SCOPED_FREE char *command =
        wording_of_command(json_object_is_type(value, json_type_array) ? value : NULL);

    story_step_add_lines(step, member->name, command, strlen(command));
}

/* Limits and labels. */
static void add_pairs(struct story_step *step, const struct member *member, json_object *value)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (!json_object_is_type(value, json_type_object))
        return;
    json_object_object_foreach (value, key, each) {
        buffer_printf(&text, "%s%s=%s", text.size > 0 ? ", " : "", key, text_of(each));
    }
    story_step_add(step, member->name, "%s", text.data ?: "");
}

static void set_measure(struct story_field *field, json_object *measured, const char *remark)
{
    story_field_set_note(field, "%s%" PRId64 " bytes, SHA-256 %s", remark,
                         spec_number(measured, "size"), record_text(measured, "sha256"));
}

/* An item is a word, a file, a copy's two paths, a volume or a grant. */
static void add_item(struct story_step *step, const char *name, json_object *item)
{
    if (json_get_text(item, "sha256"))
        set_measure(story_step_add(step, name, "%s", record_text(item, "path")), item, "");
    else if (json_get_text(item, "guest"))
        story_step_add(step, name, "%s (in the guest, %s)", record_text(item, "host"),
                       record_text(item, "guest"));
    else if (json_get_text(item, "name"))
        story_step_add(step, name, "%s at %s, %s", record_text(item, "name"),
                       record_text(item, "path"),
                       json_get_flag(item, "read_only") ? "read-only" : "writable");
    else if (json_get_text(item, "kind"))
        story_step_add(step, name, "%s %s", record_text(item, "kind"), record_text(item, "target"));
    else
        story_step_add(step, name, "%s", text_of(item));
}

static void add_list(struct story_step *step, const struct member *member, json_object *value)
{
    const size_t count = json_object_is_type(value, json_type_array) ? json_length(value) : 0;

    for (size_t i = 0; i < MIN(count, SHOWN_ITEMS_MAX); i++)
        add_item(step, i == 0 ? member->name : "", record_item(value, i));
    if (count > SHOWN_ITEMS_MAX)
        story_field_set_note(story_step_add(step, "", "%s", ""),
                             "and %zu more, which the log lists", count - SHOWN_ITEMS_MAX);
}

/* The other grants repeat what the request and the start show. */
static void add_grants(struct story_step *step, const struct member *member, json_object *value)
{
    static const char *const kinds[] = {"input", "output", "egress", "secret", "webhook", NULL};
    SCOPED_JSON json_object *shown = json_new_array();

    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_length(value); i++) {
        if (text_list_has(kinds, record_text(record_item(value, i), "kind")))
            json_append(shown, json_object_get(record_item(value, i)));
    }
    add_list(step, member, shown);
}

/* The host measured the stream. What it says is a claim, if it came from the guest. */
static void add_stream(struct story_step *step, const struct member *member, json_object *value)
{
    json_object *tail = json_get(value, "tail", json_type_string);
    json_object *text = tail ?: json_get(value, "text", json_type_string);
    const char *data = text ? json_object_get_string(text) : "";
    const size_t size = (size_t)json_object_get_string_len(text);
    const char *remark = "";

    if (spec_number(value, "size") == 0)
        return;
    if (!text)
        remark = "text not recorded; ";
    else if (tail && (int64_t)size < spec_number(value, "size"))
        remark = "only its end is shown; ";
    else if (size > SHOWN_TEXT_MAX || (!tail && json_get_flag(value, "truncated")))
        remark = "only its start is shown; ";
    struct story_field *field =
        story_step_add_lines(step, member->name, data,
                             size > SHOWN_TEXT_MAX ? text_whole_size(data, SHOWN_TEXT_MAX) : size);
    field->is_claim = member->is_claim;
    set_measure(field, value, remark);
}

static void add_omitted(struct story_step *step, const struct member *member, json_object *value)
{
    story_field_set_note(
        story_step_add(step, member->name, "%" PRId64 " more files", spec_number(value, "count")),
        "SHA-256 of their list %s", record_text(value, "sha256"));
}

static void add_cut(struct story_step *step, const struct member *member, json_object *value)
{
    if (!json_object_is_type(value, json_type_object))
        return;
    json_object_object_foreach (value, key, whole) {
        set_measure(story_step_add(step, member->name, "the log has only the start of: %s", key),
                    whole, "");
    }
}

static void add_error(struct story_step *step, const struct member *member, json_object *value)
{
    story_step_add(step, member->name, "%s", json_text(value) ?: record_text(value, "message"))
        ->is_claim = member->is_claim;
}

static bool says_nothing(json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_null:
        return true;
    case json_type_boolean:
        return !json_object_get_boolean(value);
    case json_type_array:
        return json_length(value) == 0;
    case json_type_object:
        return json_object_object_length(value) == 0;
    default:
        return false;
    }
}

static void add_members(struct story_step *step, json_object *record, const struct member *members)
{
    for (; members && members->key; members++) {
        json_object *value = json_object_object_get(record, members->key);
        if (!says_nothing(value))
            (members->add ?: add_value)(step, members, value);
    }
}

/* clang-format off */
#define ROW(key, name, add) {key, name, add, false}
#define CLAIM(key, name, add) {key, name, add, true}
#define ENDING CLAIM("exit_code", "exit status", NULL), CLAIM("signal", "signal", NULL), \
    CLAIM("stdout", "output", add_stream), CLAIM("stderr", "error output", add_stream)
#define COMMAND ROW("command", "command", add_command), ROW("user", "as the user", NULL), \
    ROW("workdir", "in the folder", NULL), ROW("env", "variables set", add_command)

static const struct member of_request[] = {
    ROW("caller", "who", add_person), ROW("input", "input", add_stream),
    ROW("input_file", "input from", NULL), COMMAND, ROW("name", "name", NULL),
    ROW("resumes", "copy of", NULL), ROW("lifetime", "to last", NULL),
    ROW("inputs", "files to send", add_list), ROW("env_files", "variables from", add_list),
    ROW("outputs", "files wanted", add_list), ROW("changes", "changes wanted", add_list),
    ROW("allow", "hosts wanted", add_list), ROW("secrets", "secrets wanted", add_list),
    ROW("publish", "ports wanted", add_list), ROW("volumes", "volumes wanted", add_list),
    ROW("build_name", "to build", NULL), ROW("labels", "labels", add_pairs),
    ROW("after_restart", "after restart", NULL), {0},
};
static const struct member of_decision[] = {
    ROW("reason", "reason", NULL), ROW("grants", "granted", add_grants), ROW("by", "who", add_person),
    {0},
};
static const struct member of_approval[] = {
    ROW("by", "who", add_person), ROW("reason", "their reason", NULL),
    ROW("command", "command", add_command), ROW("input", "input", add_stream),
    ROW("files", "files", add_list), ROW("omitted", "", add_omitted), {0},
};

static const struct {
    const char *event;
    const char *title;
    const char *subject; /* a member's key, or NULL */
    const struct member *members;
} plain_events[] = {
    {"start", "A new virtual machine started", NULL,
     MEMBERS(ROW("command", "runs", add_command), ROW("image", "image", NULL),
             ROW("image_digest", "", NULL), ROW("engine", "engine", NULL),
             ROW("volumes", "volumes", add_list), ROW("by", "who", add_person))},
    {"teardown", "The virtual machine was destroyed", NULL, NULL},
    {"command", "A command was started", NULL,
     MEMBERS(ROW("process", "number", NULL), ROW("by", "who", add_person), COMMAND)},
    {"exit", "A command ended", NULL,
     MEMBERS(ROW("process", "number", NULL), ROW("timed_out", "out of time", NULL),
             ROW("error", "error", NULL), ROW("stdin", "input", add_stream), ENDING)},
    {"code", "A cell of code was run", NULL, MEMBERS(ROW("code", "code", add_stream))},
    {"file_call", "A file operation was asked for", "call",
     MEMBERS(ROW("path", "path", NULL), ROW("destination", "to", NULL), ROW("by", "who", add_person))},
    {"allow", "The hosts that it may reach were replaced", NULL,
     MEMBERS(ROW("by", "who", add_person), ROW("allow", "hosts", add_list),
             ROW("secrets", "secrets", add_list))},
    {"egress_ended", "Its network access was ended", NULL, MEMBERS(ROW("message", "reason", NULL))},
    {"port", "A connection to a port of the guest", "port", MEMBERS(ROW("peer", "from", NULL))},
    {"port_traffic", "Traffic to the guest's ports", NULL,
     MEMBERS(ROW("ports", "by port", add_pairs), ROW("peers", "by client", add_pairs),
             ROW("bytes_in", "bytes in", NULL), ROW("bytes_out", "bytes out", NULL))},
    {"snapshot", "A save of the virtual machine", "purpose",
     MEMBERS(ROW("name", "name", NULL), ROW("file", "file", NULL), ROW("size", "bytes", NULL),
             ROW("error", "failed", NULL), ROW("by", "who", add_person))},
    {"resume", "The virtual machine ran on", NULL, MEMBERS(ROW("by", "who", add_person))},
    {"close", "The session was closed", "reason", MEMBERS(ROW("by", "who", add_person))},
    {"discard", "A saved virtual machine was removed", "reason", MEMBERS(ROW("by", "who", add_person))},
    {"volume", "An action on a volume", "action",
     MEMBERS(ROW("caller", "who", add_person), ROW("name", "volume", NULL), ROW("path", "path", NULL),
             ROW("error", "refused", NULL))},
    {"build", "The build ended", "status",
     MEMBERS(ROW("name", "image", NULL), ROW("digest", "", NULL), ROW("error", "error", NULL),
             ROW("steps", "steps", NULL), ROW("cached", "from the cache", NULL),
             ROW("dockerfile_sha256", "its Dockerfile", NULL))},
    {"task_forgotten", "The task's history was cleared, which lifted its rules", NULL,
     MEMBERS(ROW("caller", "who", add_person), ROW("key_name", "of the key", NULL))},
};
/* clang-format on */

static void describe_request(const struct task_event *event, struct story_step *step)
{
    SCOPED_FREE char *call = wording_of_call(event->call);

    step->title = json_get_flag(event->record, "dry_run")
                      ? "Asked only whether this would be allowed"
                      : "Asked for";
    story_step_set_subject(step, call);
    add_members(step, event->record, of_request);
}

static void describe_decision(const struct task_event *event, struct story_step *step)
{
    json_object *record = event->record;
    const char *policy = json_get_text(record, "policy");

    step->title = record_is(record, "verdict", "deny")      ? "Denied by the rule"
                  : record_is(record, "verdict", "approve") ? "Held for approval by the rule"
                  : policy                                  ? "Allowed by the rule"
                           : "Allowed, since no policy was in force";
    if (policy || !record_is(record, "verdict", "allow"))
        story_step_set_subject(step, record_text(record, "rule"));
    add_members(step, record, of_decision);
    if (!event->call->has_started)
        add_members(step, record, MEMBERS(ROW("limits", "limits", add_pairs)));
    if (policy && json_get_text(record, "policy_sha256"))
        story_field_set_note(story_step_add(step, "policy", "%s", policy), "SHA-256 %s",
                             record_text(record, "policy_sha256"));
}

static void describe_approval(const struct task_event *event, struct story_step *step)
{
    json_object *record = event->record;

    step->tone = record_is(record, "answer", "allowed") ? TONE_GOOD : TONE_DENIED;
    step->title = step->tone == TONE_GOOD                 ? "Approved"
                  : record_is(record, "answer", "denied") ? "Approval was refused"
                  : record_is(record, "answer", "expired")
                      ? "Nobody approved it in time"
                      : "The request for approval was withdrawn";
    add_members(step, record, of_approval);
}

static void describe_files(const struct task_event *event, struct story_step *step)
{
    json_object *complete = json_get(event->record, "complete", json_type_boolean);

    step->title = record_is(event->record, "direction", "in") ? "Files went in" : "Files came out";
    add_members(step, event->record,
                MEMBERS(ROW("files", "files", add_list), ROW("omitted", "", add_omitted)));
    if (complete && !json_object_get_boolean(complete))
        story_step_add(step, "transfer", "cut short");
}

static void describe_egress(const struct task_event *event, struct story_step *step)
{
    json_object *record = event->record;
    SCOPED_FREE char *request = wording_of_egress(record);
    const int64_t sent = spec_number(record, "sent");
    const int64_t received = spec_number(record, "received");
    const bool is_request = json_get_text(record, "path");
    const bool has_ended = json_get(record, "sent", json_type_int);

    if (record_is(record, "verdict", "deny"))
        step->title =
            record_is(record, "method", "DNS") ? "Denied a look-up of" : "Denied access to";
    else if (is_request)
        step->title = "The guest sent a request";
    /* A connection that only carried requests has no bytes of its own, and they tell all. */
    else if (!has_ended || sent || received || json_get_text(record, "error"))
        step->title = "The guest connected to";
    story_step_set_subject(step, request);
    add_members(step, record,
                MEMBERS(ROW("reason", "reason", NULL), ROW("secret", "with secret", NULL)));
    if (is_request)
        add_members(step, record, MEMBERS(ROW("status", "HTTP status", NULL)));
    if (!record_is(record, "verdict", "deny"))
        add_members(step, record, MEMBERS(ROW("error", "error", NULL)));
    if (has_ended)
        story_step_add(step, "traffic", "%" PRId64 " bytes sent, %" PRId64 " received%s", sent,
                       received, is_request ? "" : ", not read by mayfly");
    else if (record_is(record, "verdict", "allow"))
        story_step_add(step, "traffic", "its end is not on record");
}

static void describe_result(const struct task_event *event, struct story_step *step)
{
    static const char *const titles[][2] = {
        {"exited", "The command ended"},
        {"signaled", "The command ended"},
        {"out_of_memory", "The command ended, and the guest says that memory ran out"},
        {"timed_out", "It was stopped at its time limit"},
        {"spawn_failed", "The guest says that the command could not start"},
        {"allowed", "Nothing ran"},
        {"closed", "The session ended"},
        {"denied", "Nothing ran"},
        {"invalid_input", "Nothing ran, since the input was not valid"},
        {"invalid_output", "The tool's output was not valid, and was withheld"},
        {"cancelled", "It was cancelled"},
    };
    json_object *record = event->record;

    step->title = "It failed";
    for (size_t i = 0; i < ARRAY_LEN(titles); i++) {
        if (record_is(record, "status", titles[i][0]))
            step->title = titles[i][1];
    }
    if (event->call->was_denied)
        return;
    step->tone = json_get_flag(record, "ok") ? TONE_PLAIN : TONE_WARNING;
    /* Once a guest runs, an error's message may quote it. */
    add_members(step, record,
                MEMBERS({"error", "error", add_error, event->call->has_started},
                        ROW("by", "who", add_person)));
    /* A tool's input is in its request. */
    if (!json_get_text(event->call->request, "tool"))
        add_members(step, record, MEMBERS(ROW("stdin", "input", add_stream)));
    add_members(step, record, MEMBERS(ENDING));
}

static void describe_end(const struct task_event *event, struct story_step *step)
{
    const struct task_call *call = event->call;

    if (call->has_result || call->was_denied ||
        !(call->has_started || record_is(call->decision, "verdict", "approve")))
        return;
    step->tone = TONE_WARNING;
    step->title = "Its end is not on record: it is still under way, or mayfly was killed";
}

/* An event that has no wording of its own is shown as the log has it. */
static void describe_other(const struct task_event *event, struct story_step *step)
{
    static const char *const hidden[] = {"time",    "event",     "id",  "task", "labels",
                                         "version", "seq",       "key", "prev", "hash",
                                         "cut",     "retention", NULL};

    for (size_t i = 0; i < ARRAY_LEN(plain_events); i++) {
        if (strcmp(event->name, plain_events[i].event) != 0)
            continue;
        step->title = plain_events[i].title;
        json_object *subject = plain_events[i].subject
                                   ? json_object_object_get(event->record, plain_events[i].subject)
                                   : NULL;
        story_step_set_subject(step, subject ? text_of(subject) : "");
        add_members(step, event->record, plain_events[i].members);
        return;
    }
    step->title = "An event";
    story_step_set_subject(step, event->name);
    json_object_object_foreach (event->record, key, value) {
        if (!text_list_has(hidden, key) && !says_nothing(value))
            (strcmp(key, "caller") ? add_value
                                   : add_person)(step, &(struct member)ROW(key, key, NULL), value);
    }
}

static void set_time(struct story_step *step, const char *text)
{
    int64_t time;

    if (!calendar_parse(text, &time))
        return;
    const struct calendar_text written = calendar_format(time);
    snprintf(step->time, sizeof(step->time), "%.10s %.8s", written.text,
             written.text + strlen("2026-01-31T"));
}

void story_describe_event(const struct task_event *event, struct story_step *step)
{
    static const struct {
        const char *event;
        void (*describe)(const struct task_event *event, struct story_step *step);
    } describers[] = {
        {"request", describe_request},   {"decision", describe_decision},
        {"approval", describe_approval}, {"files", describe_files},
        {"egress", describe_egress},     {"result", describe_result},
        {"end", describe_end},
    };
    SCOPED_FREE char *denial = wording_of_denial(event);
    size_t i = 0;

    while (i < ARRAY_LEN(describers) && strcmp(event->name, describers[i].event) != 0)
        i++;
    (i < ARRAY_LEN(describers) ? describers[i].describe : describe_other)(event, step);
    if (!event->record)
        return;
    if (denial)
        step->tone = TONE_DENIED;
    if (denial && !strcmp(event->name, "port"))
        step->title = "Denied a connection to a port of the guest";
    set_time(step, record_text(event->record, "time"));
    add_members(step, event->record, MEMBERS(ROW("cut", "shortened", add_cut)));
}
