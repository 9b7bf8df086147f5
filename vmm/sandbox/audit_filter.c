#include "vmm/sandbox/audit_filter.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/suggest.h"
#include "vmm/base/units.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"

#define END_OF_DAY (86400 * SECOND - MILLISECOND)

static const char *event_name(size_t index)
{
    static const char *const names[] = {
        "request",      "decision",    "approval", "files",    "start",     "egress",
        "egress_ended", "egress_end",  "result",   "teardown", "command",   "exit",
        "code",         "file_call",   "snapshot", "close",    "discard",   "task_forgotten",
        "torn",         "cut",         "unsynced", "rotation", "retention", "reset",
        "key_created",  "key_revoked", "resume",   "allow",    "port",      "port_traffic",
        "volume",       "build",       "template",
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
    return fail(err, ERROR_BAD_USAGE, "there is no %s '%.80s': it must be one of %s", kind, given,
                known.data);
}

static bool is_id_prefix(const char *id)
{
    return *id && strlen(id) < SANDBOX_ID_SIZE &&
           !id[strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-")];
}

/* Parses a timestamp, a date, or a duration before now. A date with no time means the start of that
 * day plus `day_offset`. */
static int parse_time(const char *text, int64_t day_offset, struct calendar_text *formatted,
                      struct error *err)
{
    int64_t time;

    if (!text)
        return 0;
    if (!calendar_parse(text, &time)) {
        if (isdigit((unsigned char)text[strlen(text) - (*text != '\0')]) ||
            units_parse_duration(text, &time, err) < 0)
            return fail(err, ERROR_BAD_USAGE,
                        "'%.80s' is not a time such as 2026-01-31, 2026-01-31T09:30Z or 2h", text);
        time = calendar_now() - time;
    } else if (!strchr(text, ':')) {
        time += day_offset;
    }
    *formatted = calendar_format(time);
    return 0;
}

int audit_filter_begin(struct audit_filter *filter, struct error *err)
{
    filter->runs = json_new_object();
    if (parse_time(filter->since, 0, &filter->earliest, err) < 0 ||
        parse_time(filter->until, END_OF_DAY, &filter->latest, err) < 0)
        return -1;
    if (filter->id && !is_id_prefix(filter->id))
        return fail(err, ERROR_BAD_USAGE,
                    "'%.80s' is not an id or the start of one, which has only lower-case letters, "
                    "digits and '-'",
                    filter->id);
    if (filter->tool && !*filter->tool)
        return fail(err, ERROR_BAD_USAGE, "--tool needs a tool's name");
    if (filter->key && !*filter->key)
        return fail(err, ERROR_BAD_USAGE, "--key needs a key's name or id");
    if ((filter->task && audit_context_check_task(filter->task, err) < 0) ||
        (filter->label && audit_context_check_label(filter->label, err) < 0) ||
        check_known("event", filter->event, event_name, err) < 0 ||
        check_known("status", filter->status, sandbox_status_name, err) < 0)
        return -1;
    if (filter->status && filter->event && strcmp(filter->event, "result") != 0)
        return fail(err, ERROR_BAD_USAGE, "--status selects results, so no %s event could pass",
                    filter->event);
    if (filter->until && strcmp(filter->earliest.text, filter->latest.text) > 0)
        return fail(err, ERROR_BAD_USAGE, "--since (%s) is later than --until (%s)",
                    filter->earliest.text, filter->latest.text);
    return 0;
}

void audit_filter_end(struct audit_filter *filter)
{
    json_release(&filter->runs);
}

static bool field_matches(json_object *object, const char *key, const char *wanted)
{
    const char *text = json_get_text(object, key);

    return !wanted || (text && !strcmp(text, wanted));
}

static bool has_id(json_object *record, const char *prefix)
{
    return !prefix || !strncmp(json_get_text(record, "id") ?: "", prefix, strlen(prefix));
}

static bool has_label(json_object *record, const char *label)
{
    size_t length = strcspn(label, "=");
    SCOPED_FREE char *key = text_copy_n(label, length);

    return field_matches(json_get(record, "labels", json_type_object), key, label + length + 1);
}

static bool selects_runs(const struct audit_filter *filter)
{
    return filter->task || filter->tool || filter->label || filter->key || filter->key_id;
}

static bool caller_matches(const struct audit_filter *filter, json_object *record)
{
    json_object *caller = spec_part(record, "caller");

    return (field_matches(caller, "key", filter->key) ||
            field_matches(caller, "key_id", filter->key)) &&
           field_matches(caller, "key_id", filter->key_id);
}

/* After a "result" comes only a "teardown", and that only if there was a VM. So the run is then
 * still known, but need not be read again. */
static void remember(const struct audit_filter *filter, const char *id, json_object *record)
{
    if (field_matches(record, "event", "teardown") || field_matches(record, "event", "discard"))
        json_object_object_del(filter->runs, id);
    else if (field_matches(record, "event", "result"))
        json_set_int(filter->runs, id, 0);
    else if (spec_number(filter->runs, id) == 0)
        json_set_int(filter->runs, id, spec_number(record, "seq"));
}

/* Applies the filters on a run's context. Its later records may omit that, so a match is remembered
 * for them. Someone else may act on a key's sandbox, in records that have its id. */
static bool run_passes(const struct audit_filter *filter, json_object *record)
{
    const char *id = json_get_text(record, "id");

    if (!selects_runs(filter))
        return true;
    if (spec_part(record, "caller") && !caller_matches(filter, record))
        return false;
    const bool matches = field_matches(record, "task", filter->task) &&
                         field_matches(record, "tool", filter->tool) &&
                         caller_matches(filter, record) &&
                         (!filter->label || has_label(record, filter->label));
    if (!id)
        return matches;
    if (!matches && field_matches(record, "event", "request"))
        json_object_object_del(filter->runs, id);
    if (!matches && !json_get(filter->runs, id, json_type_int))
        return false;
    remember(filter, id, record);
    return true;
}

bool audit_filter_passes(const struct audit_filter *filter, json_object *record)
{
    const char *time = json_get_text(record, "time");

    return time && has_id(record, filter->id) && run_passes(filter, record) &&
           field_matches(record, "event", filter->event) &&
           field_matches(record, "status", filter->status) &&
           strcmp(time, filter->earliest.text) >= 0 &&
           (!filter->until || strcmp(time, filter->latest.text) <= 0);
}

/* A quotation mark inside a string is escaped, so the first "id" in a line is the record's own. */
static bool names_known_run(const struct audit_filter *filter, const char *line)
{
    static const char opening[] = "\"id\":\"";
    const char *found = strstr(line, opening);

    if (!found)
        return false;
    found += strlen(opening);
    SCOPED_FREE char *id = text_copy_n(found, strcspn(found, "\""));
    return json_get(filter->runs, id, json_type_int);
}

bool audit_filter_may_pass(const struct audit_filter *filter, const char *line)
{
    if (filter->id && !strstr(line, filter->id))
        return false;
    return !filter->key_id || strstr(line, filter->key_id) || names_known_run(filter, line);
}

uint64_t audit_filter_keep_open(const struct audit_filter *filter, uint64_t next)
{
    json_object_object_foreach (filter->runs, id, first) {
        if (json_object_get_int64(first) > 0)
            next = MIN(next, json_object_get_uint64(first));
        else
            json_object_object_del(filter->runs, id);
    }
    return next;
}
