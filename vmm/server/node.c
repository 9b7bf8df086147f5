#include "vmm/server/node.h"

#include <string.h>

#include "vmm/policy/sequence.h"
#include "vmm/server/front.h"

_Static_assert(NODE_TAG_MAX + 2 * SANDBOX_ID_BYTES < SANDBOX_ID_SIZE, "an id has room for a tag");

int node_check_name(const char *name, struct error *err)
{
    if (strlen(name) > NODE_NAME_MAX || name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789")])
        return fail(err, ERROR_BAD_USAGE, "a node's name is 1 to %d lower-case letters and digits",
                    NODE_NAME_MAX);
    return 0;
}

void node_tag(char *text)
{
    if (!service.node)
        return;
    const size_t length = strlen(service.node);

    memmove(text + length + 1, text, strlen(text) + 1);
    *(char *)mempcpy(text, service.node, length) = '-';
}

static bool is_tagged(const char *text)
{
    const size_t length = strlen(service.node);

    return !strncmp(text, service.node, length) && text[length] == '-';
}

int node_check_task(const struct sandbox_request *request, struct error *err)
{
    if (!service.node || !request->task || is_tagged(request->task))
        return 0;
    const struct tool *tool = request->tool ? policy_tool(request->policy, request->tool) : NULL;
    const char *key = sequence_key_needing_task(request->policy, tool);
    if (!key)
        return 0;
    return fail(err, ERROR_BAD_REQUEST,
                "the policy's \"%s\" goes by a task's history, which only one node has: choose a "
                "node, begin the task's id with its name (here '%s-'), and send every call there, "
                "with the header Mayfly-Node",
                key, service.node);
}
