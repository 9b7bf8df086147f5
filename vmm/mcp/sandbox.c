#include "vmm/mcp/sandbox.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/mcp/content.h"
#include "vmm/mcp/keyed_lock.h"
#include "vmm/policy/sequence.h"
#include "vmm/sandbox/client.h"

#define NEW "new"

static char *describe_end(const struct mcp_call *call, const char *when)
{
    return text_format(
        "Your sandbox expired or was stopped %s. Its files and processes are gone. "
        "A sandbox lasts at most %s. %s starts a new, empty one.",
        when, units_format_duration((int64_t)call->request.policy->session_lifetime).text,
        call->settings->conversation ? "The next call" : "A call with \"sandbox\": \"" NEW "\"");
}

static int lock_conversation(const struct mcp_call *call, struct keyed_lock *lock,
                             struct error *err)
{
    const char *key = call->settings->conversation;

    return key ? keyed_lock_take(lock, key, call->request.cancel, err) : 0;
}

/* Sets `id` to the sandbox that the call means, or to "" for one that is yet to be started. */
static int find_id(struct mcp_call *call, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const char *given = json_get_text(call->arguments, "sandbox");

    if (call->settings->conversation)
        return call->settings->backend->recall(call, id, err);
    if (!given || (strcmp(given, NEW) != 0 && !store_is_id(given)))
        return fail(err, ERROR_BAD_ARGUMENTS,
                    "\"sandbox\" must be the id that an earlier call returned, or \"" NEW "\"");
    snprintf(id, SANDBOX_ID_SIZE, "%s", strcmp(given, NEW) ? given : "");
    return 0;
}

static int remember(struct mcp_call *call, const char *id, struct error *err)
{
    return call->settings->conversation ? call->settings->backend->remember(call, id, err) : 0;
}

static int start(struct mcp_call *call, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const struct mcp_backend *backend = call->settings->backend;
    struct sandbox_request request = call->request;
    struct error ignored;

    request.timeout = 0;
    request.io = PROCESS_IO_NONE;
    request.session.wanted = true;
    request.session.expires_in = (int64_t)request.policy->session_lifetime;
    if (backend->create(call, &request, id, err) < 0)
        return fail_within(err, "cannot start a sandbox");
    if (remember(call, id, err) == 0)
        return 0;
    backend->kill(call, id, &ignored);
    return -1;
}

/* A supervisor holds its sandbox to the rules over that sandbox's own task. So a sandbox of another
 * task would be a way around the rules over this one. */
static int check_task(const struct mcp_call *call, const struct sandbox_entry *entry,
                      struct error *err)
{
    const char *task = json_get_text(entry->spec, "task");
    const char *rule = sequence_key_needing_task(call->request.policy, NULL);

    if (!rule || (task && !strcmp(task, call->request.task)))
        return 0;
    return fail(err, ERROR_DENIED,
                "denied: the policy's \"%s\" goes by a task's history, and the sandbox belongs to "
                "another task than this call",
                rule);
}

int mcp_sandbox_open(struct mcp_call *call, struct mcp_sandbox *sandbox, struct error *err)
{
    SCOPED_KEYED_LOCK struct keyed_lock lock = {0};
    char id[SANDBOX_ID_SIZE];

    if (lock_conversation(call, &lock, err) < 0 || find_id(call, id, err) < 0)
        return -1;
    sandbox->is_new = !*id;
    if (sandbox->is_new && start(call, id, err) < 0)
        return -1;
    if (call->settings->backend->open(call, id, sandbox, err) == 0) {
        if (sandbox->entry.state == SANDBOX_PAUSED)
            return fail(err, ERROR_CONFLICT, "the sandbox %s is paused: ask its owner to resume it",
                        id);
        return check_task(call, &sandbox->entry, err);
    }
    if (err->code != ERROR_NOT_FOUND || remember(call, "", err) < 0)
        return -1;
    SCOPED_FREE char *words = describe_end(call, "before this call, which did nothing");
    return fail(err, ERROR_NOT_FOUND, "%s", words);
}

void mcp_sandbox_close(struct mcp_sandbox *sandbox)
{
    link_close(&sandbox->hold);
    store_close(&sandbox->entry);
}

static bool has_ended(const struct mcp_call *call, const struct mcp_sandbox *sandbox,
                      const struct error *failure)
{
    SCOPED_ENTRY struct sandbox_entry now = SANDBOX_ENTRY_NONE;
    struct error err;

    /* A supervisor closes its connections a moment before its folder says why. */
    if (failure->code == ERROR_SESSION_ENDED)
        json_object_put(
            client_call(&CLIENT_OF(&sandbox->entry, call->request.cancel), "wait", NULL, &err));
    if (store_open(&now, sandbox->entry.id, &err) < 0)
        return err.code == ERROR_NOT_FOUND;
    return now.expires <= calendar_now();
}

/* Another call may have started a new one already. If this fails, the next call hears it again. */
static void forget(struct mcp_call *call, const char *ended)
{
    SCOPED_KEYED_LOCK struct keyed_lock lock = {0};
    char id[SANDBOX_ID_SIZE];
    struct error err;

    if (lock_conversation(call, &lock, &err) == 0 && find_id(call, id, &err) == 0 &&
        !strcmp(id, ended))
        remember(call, "", &err);
}

char *mcp_sandbox_note(struct mcp_call *call, struct mcp_sandbox *sandbox,
                       const struct error *failure)
{
    if (failure && has_ended(call, sandbox, failure)) {
        forget(call, sandbox->entry.id);
        return describe_end(call, "during this call");
    }
    if (!sandbox->is_new)
        return NULL;
    return text_format(
        "This call started the new sandbox %s, which expires at %s.%s", sandbox->entry.id,
        calendar_format(sandbox->entry.expires).text,
        call->settings->conversation ? "" : " Give that id as \"sandbox\" to go on working in it.");
}

static int end(struct mcp_call *call, struct error *err)
{
    SCOPED_KEYED_LOCK struct keyed_lock lock = {0};
    char id[SANDBOX_ID_SIZE];

    if (lock_conversation(call, &lock, err) < 0 || find_id(call, id, err) < 0)
        return -1;
    if (!*id)
        return 0;
    const bool killed = call->settings->backend->kill(call, id, err) == 0;
    if ((!killed && err->code != ERROR_NOT_FOUND) || remember(call, "", err) < 0)
        return -1;
    return killed;
}

json_object *mcp_sandbox_end(struct mcp_call *call)
{
    struct error err;
    const int ended = end(call, &err);

    if (ended < 0)
        return mcp_outcome_of_error(&err);
    json_object *outcome = mcp_new_outcome(false);
    mcp_add_text(outcome, ended ? "The sandbox has been destroyed." : "There is no sandbox to end.",
                 "", 0);
    return outcome;
}
