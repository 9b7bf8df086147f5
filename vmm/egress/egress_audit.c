#include "vmm/egress/egress_audit.h"

#include <string.h>

#include "vmm/base/hex.h"
#include "vmm/base/unicode.h"
#include "vmm/egress/plan.h"

static void make_printable(char *text, size_t size)
{
    text[size - 1] = '\0';
    for (; *text; text++) {
        if (*text < ' ' || *text > '~')
            *text = '?';
    }
}

static void set_if_known(json_object *details, const char *key, char *text, size_t size)
{
    make_printable(text, size);
    if (*text)
        json_set_text(details, key, text);
}

static void describe_end(json_object *details, struct broker_event *event)
{
    if (event->status)
        json_set_int(details, "status", event->status);
    set_if_known(details, "address", event->address, sizeof(event->address));
    json_set_int(details, "sent", (int64_t)event->sent);
    json_set_int(details, "received", (int64_t)event->received);
    set_if_known(details, "error", event->reason, sizeof(event->reason));
}

/* A path keeps its UTF-8, so that a rule can be written from the log. It has no query, so a '?'
 * can only stand for a byte that was replaced. */
static void set_path(json_object *details, char *path, size_t room)
{
    const size_t size = strnlen(path, room - 1);

    for (size_t at = 0, length; at < size; at += length) {
        uint32_t point;

        length = unicode_decode(path + at, size - at, &point);
        if (length > 0 && point >= ' ' && (point <= '~' || point >= 0xa0))
            continue;
        path[at] = '?';
        length = 1;
    }
    path[size] = '\0';
    if (size > 0)
        json_set_text(details, "path", path);
}

static void describe_path(json_object *details, struct broker_event *event)
{
    char hash[2 * sizeof(event->path_sha256) + 1];

    set_path(details, event->path, sizeof(event->path));
    if (event->path_size == 0)
        return;
    hex_encode(hash, event->path_sha256, sizeof(event->path_sha256));
    json_object *cut = json_new_object();
    json_object *whole = json_new_object();
    json_set_int(whole, "size", (int64_t)event->path_size);
    json_set_text(whole, "sha256", hash);
    json_set(cut, "path", whole);
    json_set(details, "cut", cut);
}

json_object *egress_audit_describe(json_object *plan, struct broker_event *event, const char **name)
{
    json_object *rule = event->rule < 0 ? NULL : plan_rule(plan, (size_t)event->rule);

    if (event->type < BROKER_ALLOWED || event->type > BROKER_ENDED)
        return NULL;
    json_object *details = json_new_object();
    make_printable(event->endpoint.host, sizeof(event->endpoint.host));
    json_set_int(details, "request", (int64_t)event->number);
    json_set_text(details, "target",
                  *event->endpoint.host ? endpoint_format(&event->endpoint, 0).text
                                        : "(unreadable)");
    *name = event->type == BROKER_ENDED ? "egress_end" : "egress";
    if (event->type == BROKER_ENDED) {
        describe_end(details, event);
        return details;
    }
    json_set_text(details, "verdict", event->type == BROKER_ALLOWED ? "allow" : "deny");
    set_if_known(details, "method", event->method, sizeof(event->method));
    describe_path(details, event);
    set_if_known(details, "reason", event->reason, sizeof(event->reason));
    if (rule)
        json_set_text(details, "rule", json_get_text(rule, "name"));
    if (event->type == BROKER_ALLOWED && *event->path && json_get_text(rule, "secret"))
        json_set_text(details, "secret", json_get_text(rule, "secret"));
    return details;
}

void egress_audit_deny(json_object *denials, const char *target, const char *reason)
{
    SCOPED_JSON json_object *denial = json_new_object();
    const size_t count = json_object_array_length(denials);

    json_set_text(denial, "kind", "egress");
    json_set_text(denial, "target", target);
    json_set_text(denial, "reason", reason);
    for (size_t i = 0; i < count; i++) {
        if (json_object_equal(denial, json_object_array_get_idx(denials, i)))
            return;
    }
    if (count < EGRESS_AUDIT_DENIALS_MAX)
        json_append(denials, TAKE(denial));
}
