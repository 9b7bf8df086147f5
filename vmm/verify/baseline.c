/* What has changed since an earlier report. */
#include "vmm/verify/report.h"
#include "vmm/verify/values.h"

#define BASELINE_MAX (16 * MIB)

json_object *baseline_load(const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_JSON json_object *report = NULL;

    if (buffer_read_file(&text, path, BASELINE_MAX, err) == 0 &&
        document_parse(text.data, text.size, &report, err) == 0) {
        if (number_at(report, "version") == REPORT_VERSION &&
            json_get(report, "checks", json_type_array))
            return TAKE(report);
        error_set(err, ERROR_BAD_USAGE, "it is not a report of version %d", REPORT_VERSION);
    }
    error_prefix(err, "--baseline takes what 'mayfly verify --json' printed, and cannot use %s",
                 path);
    return NULL;
}

static void add_facts(json_object *facts, json_object *report, const char *part)
{
    json_object *members = json_get(report, part, json_type_object);

    if (!members)
        return;
    json_object_object_foreach (members, key, value) {
        SCOPED_JSON json_object *name = new_text("%s.%s", part, key);
        if (value)
            json_set(facts, json_text(name), new_text("%s", json_object_get_string(value)));
    }
}

/* Collects the values that should not change between verify runs, as a flat object. */
static json_object *facts_of(json_object *report)
{
    json_object *facts = json_new_object();

    EACH_ITEM (check, value_at(report, "checks")) {
        SCOPED_JSON json_object *name = new_text("checks.%s", text_at(check, "id"));
        json_set_text(facts, json_text(name), text_at(check, "verdict"));
    }
    add_facts(facts, report, "subject");
    add_facts(facts, report, "inventory");
    return facts;
}

static void add_change(json_object *changes, const char *what, json_object *before,
                       json_object *now)
{
    if (json_object_equal(before, now))
        return;
    json_object *change = new_pair("what", new_text("%s", what));
    json_set(change, "before", json_object_get(before));
    json_set(change, "now", json_object_get(now));
    json_append(changes, change);
}

json_object *baseline_compare(json_object *baseline, json_object *report)
{
    SCOPED_JSON json_object *before = facts_of(baseline);
    SCOPED_JSON json_object *now = facts_of(report);
    json_object *changes = json_new_array();

    json_object_object_foreach (now, name, value) {
        add_change(changes, name, json_object_object_get(before, name), value);
    }
    json_object_object_foreach (before, gone, was) {
        if (!json_object_object_get(now, gone))
            add_change(changes, gone, was, NULL);
    }
    return changes;
}
