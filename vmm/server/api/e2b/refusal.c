#include "vmm/server/api/e2b/refusal.h"

static const struct {
    enum error_code code;
    unsigned status;
    const char *rpc_code;
} kinds[] = {
    {ERROR_EXISTS, 409, "already_exists"},
    {ERROR_BAD_PATH, 400, "invalid_argument"},
    {ERROR_BAD_USER, 400, "invalid_argument"},
    {ERROR_BAD_WORKDIR, 400, "invalid_argument"},
    {ERROR_BAD_BASE64, 400, "invalid_argument"},
    {ERROR_COMMAND_NOT_FOUND, 400, "invalid_argument"},
    {ERROR_NOT_EXECUTABLE, 400, "invalid_argument"},
    {ERROR_BAD_TYPE, 415, "unimplemented"},
    {ERROR_NOT_SAVED, 507, "resource_exhausted"},
    {ERROR_DISK_FULL, 507, "resource_exhausted"},
    {ERROR_MEMORY_PRESSURE, 507, "resource_exhausted"},
    {ERROR_TIMED_OUT, 504, "deadline_exceeded"},
    {ERROR_INTERRUPTED, 499, "canceled"},
    {ERROR_GUEST_LOST, 502, "unavailable"},
    {ERROR_GUEST_UNRESPONSIVE, 502, "unavailable"},

    /* Any other code goes by its status. */
    {ERROR_NONE, 400, "invalid_argument"},
    {ERROR_NONE, 401, "unauthenticated"},
    {ERROR_NONE, 403, "permission_denied"},
    {ERROR_NONE, 404, "not_found"},
    {ERROR_NONE, 409, "failed_precondition"},
    {ERROR_NONE, 413, "invalid_argument"},
    {ERROR_NONE, 429, "resource_exhausted"},
    {ERROR_NONE, 501, "unimplemented"},
    {ERROR_NONE, 503, "unavailable"},
};

struct refusal refusal_of(unsigned status, const struct error *err)
{
    /* Without the words "was not found" the SDKs probe /health, which would resume a sandbox that
     * has autoResume. The next words are what they say after such a probe, and programs match them.
     */
    if (err->code == ERROR_SESSION_ENDED)
        return (struct refusal){
            502, "unavailable",
            "the sandbox was not found: the sandbox was killed or reached its end "
            "of life, or else it is paused or has failed"};
    for (size_t i = 0; i < ARRAY_LEN(kinds); i++) {
        if (kinds[i].code ? kinds[i].code == err->code : kinds[i].status == status)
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
