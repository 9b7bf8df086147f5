#include "vmm/cli/audit_show.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/audit/follow.h"
#include "vmm/base/json_list.h"
#include "vmm/cli/display.h"

#define FOLLOW_INTERVAL_MS 100

struct show_state {
    const struct audit_filter *filter;
    bool as_json;
};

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
    const char *event = json_get_text(record, "event");
    bool is_request = (event && !strcmp(event, "request")) || !json_get_text(record, "id");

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
    } else if (audit_filter_passes(show_state->filter, record)) {
        (show_state->as_json ? display_json : print_record)(record);
    }
    return ferror(stdout) ? fail_errno(err, "cannot write to standard output") : 0;
}

int audit_show(const char *path, const struct audit_filter *filter, bool as_json, struct error *err)
{
    return audit_read(path, show_line, &(struct show_state){filter, as_json}, err);
}

int audit_show_following(const char *path, const struct audit_filter *filter, bool as_json,
                         struct error *err)
{
    SCOPED(audit_follower_close) struct audit_follower follower = AUDIT_FOLLOWER_OF(path);
    struct pollfd output = {.fd = STDOUT_FILENO}; /* has an event once its reader has gone */

    do {
        if (audit_follow(&follower, show_line, &(struct show_state){filter, as_json}, err) < 0)
            return -1;
        if (fflush(stdout) != 0)
            return fail_errno(err, "cannot write to standard output");
    } while (poll(&output, 1, FOLLOW_INTERVAL_MS) <= 0);
    return 0;
}
