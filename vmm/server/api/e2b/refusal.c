#include "vmm/server/api/e2b/refusal.h"

#include <string.h>

static const struct {
    const char *code;
    unsigned status;
    const char *rpc_code;
} kinds[] = {
    {"exists", 409, "already_exists"},
    {"bad_path", 400, "invalid_argument"},
    {"bad_user", 400, "invalid_argument"},
    {"bad_workdir", 400, "invalid_argument"},
    {"bad_base64", 400, "invalid_argument"},
    {"command_not_found", 400, "invalid_argument"},
    {"not_executable", 400, "invalid_argument"},
    {"bad_type", 415, "unimplemented"},
    {"not_saved", 507, "resource_exhausted"},
    {"disk_full", 507, "resource_exhausted"},
    {"timed_out", 504, "deadline_exceeded"},
    {"interrupted", 499, "canceled"},
    {"guest_lost", 502, "unavailable"},
    {"guest_unresponsive", 502, "unavailable"},

    /* Any other code goes by its status. */
    {NULL, 400, "invalid_argument"},
    {NULL, 401, "unauthenticated"},
    {NULL, 403, "permission_denied"},
    {NULL, 404, "not_found"},
    {NULL, 409, "failed_precondition"},
    {NULL, 413, "invalid_argument"},
    {NULL, 429, "resource_exhausted"},
    {NULL, 501, "unimplemented"},
    {NULL, 503, "unavailable"},
};

struct refusal refusal_of(unsigned status, const struct error *err)
{
    /* The SDKs look for the words "was not found". */
    if (!strcmp(err->code, "session_ended"))
        return (struct refusal){502, "unavailable",
                                "the sandbox was not found: it has expired, been killed or failed"};
    for (size_t i = 0; i < ARRAY_LEN(kinds); i++) {
        if (kinds[i].code ? !strcmp(kinds[i].code, err->code) : kinds[i].status == status)
            return (struct refusal){kinds[i].status, kinds[i].rpc_code, err->message};
    }
    return (struct refusal){status, "internal", err->message};
}

json_object *refusal_json(struct refusal refusal)
{
    json_object *error = json_new_object();

    json_set_int(error, "code", refusal.status);
    json_set_text(error, "message", refusal.message);
    return error;
}
