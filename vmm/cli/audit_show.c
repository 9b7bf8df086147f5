#include "vmm/cli/audit_show.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/audit/reader.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/suggest.h"
#include "vmm/cli/display.h"
#include "vmm/sandbox/audit_context.h"

struct show_state {
    const struct audit_filter *filter;
    json_object *runs; /* a set: the ids of runs that match the task, tool and label filters */
};

static const char *event_name(size_t index)
{
    static const char *const names[] = {
        "request",      "decision",   "approval", "files",    "start",     "egress",
        "egress_ended", "egress_end", "result",   "teardown", "command",   "exit",
        "code",         "file_call",  "snapshot", "close",    "discard",   "task_forgotten",
        "torn",         "cut",        "unsynced", "rotation", "retention", "reset",
    };

    return index < ARRAY_LEN(names) ? names[index] : NULL;
}

/* Checks that `given` is a known name. name_at(i) returns the i-th one, or NULL past the last. */
static int check_known(const char *kind, const char *given, const char *(*name_at)(size_t),
                       struct error *err)
{
    SCOPED_BUFFER struct buffer known = {0};

    if (!given)
        return 0;
    struct suggestion word = {given, .length = strlen(given)};
    for (size_t i = 0; name_at(i); i++) {
        if (!strcmp(given, name_at(i)))
            return 0;
        suggestion_offer(&word, name_at(i));
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", name_at(i));
    }
    if (word.best)
        return fail(err, ERROR_BAD_USAGE, "there is no %s '%s': did you mean '%s'?", kind, given,
                    word.best);
    return fail(err, ERROR_BAD_USAGE, "there is no %s '%.80s': --%s takes %s", kind, given, kind,
                known.data);
}

/* A run id ends with hex digits. A server may put a tag before them. */
static bool is_run_id(const char *id)
{
    const size_t digits = 2 * (size_t)SANDBOX_ID_BYTES;
    const size_t length = strlen(id);

    return length >= digits && length < SANDBOX_ID_SIZE &&
           strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-") == length &&
           strspn(id + length - digits, "0123456789abcdef") == digits;
}

int audit_filter_check(const struct audit_filter *filter, struct error *err)
{
    if (filter->id && !is_run_id(filter->id))
        return fail(err, ERROR_BAD_USAGE,
                    "'%.80s' is not a run's whole id, which ends with %d lower-case hex digits",
                    filter->id, 2 * SANDBOX_ID_BYTES);
    if (filter->tool && !*filter->tool)
        return fail(err, ERROR_BAD_USAGE, "--tool needs a tool's name");
    if ((filter->task && audit_context_check_task(filter->task, err) < 0) ||
        (filter->label && audit_context_check_label(filter->label, err) < 0) ||
        check_known("event", filter->event, event_name, err) < 0 ||
        check_known("status", filter->status, sandbox_status_name, err) < 0)
        return -1;
    if (filter->status && filter->event && strcmp(filter->event, "result") != 0)
        return fail(err, ERROR_BAD_USAGE, "--status selects results, so no %s event could pass",
                    filter->event);
    if (*filter->until.text && strcmp(filter->since.text, filter->until.text) > 0)
        return fail(err, ERROR_BAD_USAGE, "--since (%s) is later than --until (%s)",
                    filter->since.text, filter->until.text);
    return 0;
}

static bool field_matches(json_object *object, const char *key, const char *wanted)
{
    const char *text = json_get_text(object, key);

    return !wanted || (text && !strcmp(text, wanted));
}

static bool has_label(json_object *record, const char *label)
{
    size_t length = strcspn(label, "=");
    SCOPED_FREE char *key = text_copy_n(label, length);

    return field_matches(json_get(record, "labels", json_type_object), key, label + length + 1);
}

/* Applies the task, tool and label filters. A run's later records may omit those fields, so the
 * match on its "request" record is remembered for them. */
static bool run_passes(const struct show_state *show_state, json_object *record)
{
    const struct audit_filter *filter = show_state->filter;
    const char *id = json_get_text(record, "id");

    if (!filter->task && !filter->tool && !filter->label)
        return true;
    const bool matches = field_matches(record, "task", filter->task) &&
                         field_matches(record, "tool", filter->tool) &&
                         (!filter->label || has_label(record, filter->label));
    if (!id)
        return matches;
    if (matches)
        json_set_flag(show_state->runs, id, true);
    else if (field_matches(record, "event", "request"))
        json_object_object_del(show_state->runs, id);
    return json_get_flag(show_state->runs, id);
}

static bool passes(const struct show_state *show_state, json_object *record, const char *time)
{
    const struct audit_filter *filter = show_state->filter;

    return run_passes(show_state, record) && field_matches(record, "id", filter->id) &&
           field_matches(record, "event", filter->event) &&
           field_matches(record, "status", filter->status) &&
           strcmp(time, filter->since.text) >= 0 &&
           (!*filter->until.text || strcmp(time, filter->until.text) <= 0);
}

static bool is_empty(json_object *value)
{
    return !value ||
           (json_object_is_type(value, json_type_array) && json_object_array_length(value) == 0) ||
           (json_object_is_type(value, json_type_object) && json_object_object_length(value) == 0);
}

static void print_record(json_object *record)
{
    static const char *const heading[] = {"time", "id", "event", NULL};
    static const char *const chain_fields[] = {"version", "seq", "key", "prev", "hash", NULL};
    /* A run's events repeat these fields, so print them only for its "request" event. */
    static const char *const repeated[] = {"caller", "labels", "retention", NULL};
    bool is_request = field_matches(record, "event", "request") || !json_get_text(record, "id");

    for (const char *const *key = heading; *key; key++) {
        json_object *value = json_get(record, *key, json_type_string);
        fputs(key == heading ? "" : " ", stdout);
        if (value)
            display_value(value);
        else
            putchar('-');
    }
    json_object_object_foreach (record, key, value) {
        if (is_empty(value) || text_list_has(heading, key) || text_list_has(chain_fields, key) ||
            (!is_request && text_list_has(repeated, key)))
            continue;
        putchar(' ');
        display_text(key, strlen(key));
        putchar('=');
        display_value(value);
    }
    putchar('\n');
}

static int show_line(void *context, const struct audit_line *line, struct error *err)
{
    const struct show_state *show_state = context;
    SCOPED_JSON json_object *record = json_parse_object(line->text, line->size, err);
    const char *time = json_get_text(record, "time");

    if (!time) {
        error_set(err, ERROR_AUDIT_BROKEN,
                  "%s: line %" PRIu64 " is torn or damaged, and is left out", line->file,
                  line->number);
        fprintf(stderr, "mayfly: %s\n", err->message);
    } else if (passes(show_state, record, time)) {
        (show_state->filter->json ? display_json : print_record)(record);
    }
    return ferror(stdout) ? fail_errno(err, "cannot write to standard output") : 0;
}

int audit_show(const char *path, const struct audit_filter *filter, struct error *err)
{
    SCOPED_JSON json_object *runs = json_new_object();
    struct show_state show_state = {filter, runs};

    return audit_read(path, show_line, &show_state, err);
}
