#include "vmm/sandbox/build_mounts.h"

#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"

static int send_mounts(const struct sandbox *sandbox, json_object *mounts, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame answer;

    json_set(request, "mounts", json_object_get(mounts));
    if (client_connect_copy(&sandbox->client, "mount", NULL, &link, err) < 0 ||
        link_put_request(&link, FRAME_BUILD_MOUNTS, 0, request, err) < 0 ||
        link_receive(&link, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_DONE ? 0 : fail_frame(&answer, err);
}

int build_mounts_make(const struct sandbox *sandbox, json_object *exec, struct error *err)
{
    json_object *asked = sandbox->request.build.mounts;

    if (json_length(asked) == 0)
        return 0;
    SCOPED_JSON json_object *mounts = json_new_array();
    json_object *variables = json_new_array();
    json_set(exec, "env", variables);
    for (size_t i = 0; i < json_length(asked); i++) {
        SCOPED_JSON json_object *mount = json_copy(json_object_array_get_idx(asked, i));
        const char *secret = json_get_text(mount, "secret");
        const char *placeholder =
            secret ? json_get_text(spec_part(sandbox->secret_uses, secret), "placeholder") : NULL;

        if (secret && !placeholder)
            return fail(err, ERROR_DENIED, "denied: no egress rule has the secret '%s'", secret);
        if (secret)
            json_set_text(mount, "content", placeholder);
        if (secret && json_get_text(mount, "variable")) {
            SCOPED_FREE char *variable =
                text_format("%s=%s", json_get_text(mount, "variable"), placeholder);
            json_append_text(variables, variable);
        }
        if (json_get_text(mount, "target"))
            json_append(mounts, TAKE(mount));
    }
    return send_mounts(sandbox, mounts, err);
}
