#include "vmm/server/api/native/audit_redact.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/sandbox/spec.h"

/* Only what is listed is shown, so a new event or member is private until it is added here. */

/* clang-format off */
static const char *const events_of_calls[] = {
    "request", "decision", "approval", "start", "result", "teardown", "discard", NULL,
};
static const char *const members_of_calls[] = {
    "time", "event", "seq", "id", "caller", "task", "labels", "tool", "retention", "by", "input",
    "engine", "image", "image_digest", "start", "jail", "limits", "dry_run", "verdict", "rule",
    "reason", "policy_sha256", "answer", "request_sha256", "status", "ok", "exit_code", "signal",
    "limit", "usage", "error", NULL,
};
/* A key has a free hand in its own commands' VMs, so it may also see what they did. */
static const char *const members_of_commands[] = {
    "cut", "command", "env", "user", "workdir", "inputs", "outputs", "changes", "exclude", "allow",
    "secrets", "session", "name", "resumes", "direction", "files", "omitted", "complete", "request",
    "target", "method", "path", "path_base64", "secret", "sent", "received", "denials", "stdin",
    "stdout", "stderr", "process", "terminal", "timed_out", "code", "call", "destination",
    "purpose", "size", "lifetime", NULL,
};
/* clang-format on */

/* Returns whether the record is a command's. Only a "request" is sure to name its tool. A later
 * record may have had no room for that. */
static bool learn(json_object *commands, const char *event, const char *id, json_object *record)
{
    if (!strcmp(event, "request") && !json_get_text(record, "tool"))
        json_set_flag(commands, id, true);
    const bool is_command = json_get_flag(commands, id);
    if (!strcmp(event, "result"))
        json_object_object_del(commands, id);
    return is_command;
}

bool audit_redact(json_object *commands, json_object *record, const char *key_id)
{
    const char *id = json_get_text(record, "id");
    const char *event = json_get_text(record, "event");
    const bool is_command = id && event && learn(commands, event, id, record);
    json_object *by = spec_part(record, "by");
    const char *by_key = json_get_text(by, "key_id");
    json_object *error = spec_part(record, "error");

    if (!event || (!is_command && !text_list_has(events_of_calls, event)))
        return false;
    if (by && (!by_key || strcmp(by_key, key_id) != 0)) {
        json_set(record, "by", json_new_object());
        json_set_flag(spec_part(record, "by"), "other", true);
    }
    if (error)
        json_object_object_del(error, "message");
    json_object_object_foreach (record, member, value) {
        (void)value;
        if (!text_list_has(members_of_calls, member) &&
            !(is_command && text_list_has(members_of_commands, member)))
            json_object_object_del(record, member);
    }
    return true;
}
