#include "vmm/audit/bounds.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/sha256.h"
#include "vmm/base/unicode.h"

/* How many bytes of the run's context each record repeats, besides the id. Egress records get the
 * least, since the guest controls how many there are. */
#define CONTEXT_ROOM 1024
#define EGRESS_CONTEXT_ROOM 128
/* Counted for a number, a flag, or the punctuation around any other value. */
#define VALUE_COST 4

/* What is left of a member's limit, while it is copied. */
struct budget {
    int64_t left;
    bool exceeded;
};

static json_object *copy_within(json_object *value, int64_t text_max, struct budget *budget);

/* Truncates at a character boundary. Each character costs its size in JSON, with escapes. */
static json_object *copy_text(json_object *value, int64_t limit, struct budget *budget)
{
    const char *text = json_object_get_string(value);
    const size_t size = (size_t)json_object_get_string_len(value);
    size_t kept = 0;

    while (kept < size) {
        uint32_t point;
        const size_t length = unicode_decode(text + kept, size - kept, &point);
        int64_t cost = (int64_t)length;

        if (length == 0)
            cost = sizeof("\xef\xbf\xbd") - 1;
        else if (point == '"' || point == '\\' || point == '\n' || point == '\t')
            cost = 2;
        else if (point < ' ')
            cost = sizeof("\\u0000") - 1;
        if (cost > limit)
            break;
        limit -= cost;
        budget->left -= cost;
        kept += MAX(length, 1);
    }
    budget->exceeded |= kept < size;
    return kept == size ? json_object_get(value) : json_object_new_string_len(text, (int)kept);
}

/* One string may use all of a list's limit, as a script among a command's arguments does. */
static json_object *copy_list(json_object *list, struct budget *budget)
{
    json_object *copy = json_new_array();

    for (size_t i = 0; i < json_length(list) && budget->left > 0 && !budget->exceeded; i++)
        json_append(copy, copy_within(json_object_array_get_idx(list, i), budget->left, budget));
    budget->exceeded |= json_length(copy) < json_length(list);
    return copy;
}

static json_object *copy_object(json_object *object, struct budget *budget)
{
    json_object *copy = json_new_object();

    json_object_object_foreach (object, key, value) {
        budget->left -= (int64_t)strlen(key) + VALUE_COST;
        if (budget->left <= 0) {
            budget->exceeded = true;
            break;
        }
        json_set(copy, key,
                 copy_within(value, MIN(budget->left, (int64_t)BOUNDS_TEXT_MAX), budget));
    }
    return copy;
}

static json_object *copy_within(json_object *value, int64_t text_max, struct budget *budget)
{
    budget->left -= VALUE_COST;
    switch (json_object_get_type(value)) {
    case json_type_string:
        return copy_text(value, text_max, budget);
    case json_type_array:
        return copy_list(value, budget);
    case json_type_object:
        return copy_object(value, budget);
    default:
        return json_object_get(value);
    }
}

static void note_cut(json_object *record, const char *member, uint64_t size, const char *sha256)
{
    json_object *note = json_new_object();

    if (!json_get(record, "cut", json_type_object))
        json_set(record, "cut", json_new_object());
    json_set_int(note, "size", (int64_t)size);
    json_set_text(note, "sha256", sha256);
    json_set(json_get(record, "cut", json_type_object), member, note);
}

static void set_bounded(json_object *record, const char *key, json_object *value)
{
    struct budget budget = {.left = BOUNDS_LIST_MAX};
    size_t size;

    json_set(record, key, copy_within(value, BOUNDS_TEXT_MAX, &budget));
    if (!budget.exceeded)
        return;
    const bool is_text = json_object_is_type(value, json_type_string);
    const char *whole = is_text ? json_object_get_string(value) : json_format(value, false, &size);
    if (is_text)
        size = (size_t)json_object_get_string_len(value);
    note_cut(record, key, size, sha256_of(whole, size).hex);
}

/* The code that makes these members bounds them, and adds a hash of what it leaves out. */
static bool has_own_limit(const char *key)
{
    static const char *const keys[] = {"files", "input", "stdin", "stdout", "stderr", "code", NULL};

    return text_list_has(keys, key);
}

/* The labels are kept whole, since `audit show` filters by them and their size has a limit. */
static void set_whole_context(json_object *record, json_object *context)
{
    json_object_object_foreach (context, key, value) {
        if (!strcmp(key, "labels"))
            json_set(record, key, json_object_get(value));
        else
            set_bounded(record, key, value);
    }
}

/* Returns the room that is left. */
static int64_t set_if_it_fits(json_object *record, const char *key, json_object *value,
                              int64_t room)
{
    struct budget budget = {.left = room - (int64_t)strlen(key)};
    SCOPED_JSON json_object *copy = copy_within(value, budget.left, &budget);

    if (!value || budget.exceeded || budget.left < 0)
        return room;
    json_set(record, key, TAKE(copy));
    return budget.left;
}

/* The task id goes in first, since it is what readers most often filter by. */
static void set_brief_context(json_object *record, json_object *context, int64_t room)
{
    json_set_text(record, "id", json_get_text(context, "id"));
    room = set_if_it_fits(record, "task", json_get(context, "task", json_type_string), room);
    json_object_object_foreach (context, key, value) {
        if (strcmp(key, "id") != 0 && strcmp(key, "task") != 0)
            room = set_if_it_fits(record, key, value, room);
    }
}

static void set_context(json_object *record, const char *event, json_object *context)
{
    /* These events may have no "request" record before them, so they get the whole context. */
    static const char *const first_events[] = {"request", "discard", "task_forgotten", NULL};

    if (text_list_has(first_events, event))
        set_whole_context(record, context);
    else if (!strcmp(event, "egress_end"))
        json_set_text(record, "id", json_get_text(context, "id"));
    else
        set_brief_context(record, context,
                          !strcmp(event, "egress") ? EGRESS_CONTEXT_ROOM : CONTEXT_ROOM);
}

json_object *bounds_apply(const char *event, json_object *context, json_object *details)
{
    json_object *record = json_new_object();

    if (context)
        set_context(record, event, context);
    if (!details)
        return record;
    json_object_object_foreach (details, key, value) {
        if (has_own_limit(key))
            json_set(record, key, json_object_get(value));
        else
            set_bounded(record, key, value);
    }
    return record;
}
