#include "vmm/review/wording.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/fields.h"
#include "vmm/sandbox/spec.h"

char *wording_of_person(json_object *person)
{
    const char *peer = record_text(person, "peer");

    if (json_get_text(person, "key_id"))
        return text_format("the API key %s (id %s)%s%s", record_text(person, "key"),
                           record_text(person, "key_id"), *peer ? ", from " : "", peer);
    if (!json_get(person, "uid", json_type_int))
        return text_copy(person ? json_format(person, false, NULL) : "nobody on record");
    return text_format("the host's user %s (uid %" PRId64 ")",
                       json_get_text(person, "user") ?: "with no name", spec_number(person, "uid"));
}

char *wording_of_command(json_object *command)
{
    struct buffer text = {0};

    buffer_append(&text, "", 0);
    for (size_t i = 0; i < json_length(command); i++) {
        const char *word = json_text(record_item(command, i)) ?: "";
        const char *quote = *word && !word[strspn(word, ASCII_WORD "_-+=/.,:@%")] ? "" : "'";

        buffer_printf(&text, "%s%s", i > 0 ? " " : "", quote);
        for (; *word; word++) {
            if (*word == '\'')
                buffer_printf(&text, "'\\''");
            else
                buffer_append(&text, word, 1);
        }
        buffer_printf(&text, "%s", quote);
    }
    return text.data;
}

char *wording_of_call(const struct task_call *call)
{
    json_object *request = call->request;
    const char *program = json_text(record_item(record_list(request, "command"), 0));

    if (!request)
        return text_copy("an earlier sandbox");
    if (json_get_text(request, "tool"))
        return text_format("the tool %.80s", record_text(request, "tool"));
    if (json_get_flag(request, "session"))
        return text_copy("a session");
    if (json_get_flag(request, "volume_helper"))
        return text_copy("mayfly's helper for a volume");
    if (program)
        return text_format("the command %.80s", program);
    return text_copy(json_get_flag(request, "build") ? "the build of an image"
                                                     : "the image's command");
}

char *wording_of_egress(json_object *record)
{
    const char *path = json_get_text(record, "path");

    if (!path)
        return text_copy(record_text(record, "target"));
    return text_format("%s %s%s%s", record_text(record, "method"), record_text(record, "target"),
                       path, spec_part(record, "cut") ? "..." : "");
}

static char *describe_refused_approval(const struct task_event *event, const char *call)
{
    json_object *record = event->record;
    SCOPED_FREE char *person = wording_of_person(spec_part(record, "by"));
    const char *reason = record_text(record, "reason");

    if (record_is(record, "answer", "allowed"))
        return NULL;
    if (record_is(record, "answer", "denied"))
        return text_format("%s: refused by %s%s%s", call, person, *reason ? ": " : "", reason);
    return text_format("%s: the request for approval %s", call,
                       record_is(record, "answer", "expired") ? "expired" : "was withdrawn");
}

char *wording_of_denial(const struct task_event *event)
{
    json_object *record = event->record;
    const bool is_deny = record_is(record, "verdict", "deny");
    SCOPED_FREE char *call = wording_of_call(event->call);

    if (!strcmp(event->name, "approval"))
        return describe_refused_approval(event, call);
    if (!strcmp(event->name, "egress") && is_deny) {
        SCOPED_FREE char *request = wording_of_egress(record);
        return text_format("%s: %s", request, record_text(record, "reason"));
    }
    if (!strcmp(event->name, "port") && is_deny)
        return text_format("a connection to the guest's port %" PRId64,
                           spec_number(record, "port"));
    if (!strcmp(event->name, "volume") && record_is(record, "error", "denied"))
        return text_format("%s of the volume %s", record_text(record, "action"),
                           record_text(record, "name"));
    if (!strcmp(event->name, "snapshot") && record_is(record, "error", "denied"))
        return text_format("%s: saving it (%s)", call, record_text(record, "purpose"));
    if (is_deny)
        return text_format("%s: %s", call, record_text(record, "reason"));
    /* Such as a file that changed after it was approved. */
    if (!strcmp(event->name, "result") && record_is(record, "status", "denied") &&
        !event->call->was_denied)
        return text_format("%s: %s", call, record_text(spec_part(record, "error"), "message"));
    return NULL;
}
