#include "vmm/sandbox/input_aliases.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

/* An alias there would become part of another input, and so of its patch. */
static bool is_within_an_input(const struct sandbox *sandbox, const char *path)
{
    for (size_t i = 0; i < sandbox->result->input_count; i++) {
        if (pathname_is_within(path, sandbox->result->inputs[i].manifest.root))
            return true;
    }
    return false;
}

static int place(struct sandbox *sandbox, struct manifest *input, const char *path,
                 struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const bool is_at_top = pathname_last(path) == path + 1;
    SCOPED_JSON json_object *call = json_new_object();
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame answer;

    json_set_text(call, "call", "alias");
    json_set_text(call, "path", path);
    json_set_text(call, "source", input->root);
    json_set_text(call, "user", sandbox->command.user);
    /* Nothing may hide /lib or /etc, nor a file that a new image must keep. A mount would not
     * outlast a session's disk-only pause. */
    json_set_flag(call, "replace", !is_at_top && request->layer < 0);
    json_set_flag(call, "mount", !request->session.wanted);
    if (client_connect_copy(&sandbox->client, "put", path, &link, err) < 0 ||
        link_put_request(&link, FRAME_FILE, 0, call, err) < 0)
        return -1;
    link.deadline = clock_now() + GUEST_ANSWER_TIMEOUT;
    if (link_flush(&link, err) < 0 || link_receive(&link, &answer, err) < 0)
        return -1;
    if (answer.type != FRAME_ITEM)
        return answer.type == FRAME_DONE ? 0 : fail_frame(&answer, err);
    if (answer.size == 0 || answer.size >= PATH_MAX)
        return fail_protocol(err, "an input's second name is malformed");
    input->alias = text_copy_n(answer.data, answer.size);
    return 0;
}

int input_aliases_place(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const char *folder = sandbox->image.workdir ? sandbox->image.workdir : "/";
    char path[PATH_MAX];

    /* A relative --workdir starts at the image's, and may name an input. */
    if (request->tool || request->within || (request->workdir && *request->workdir == '/'))
        return 0;
    for (size_t i = 0; i < request->input_count; i++) {
        const struct copy_path *input = &request->inputs[i];

        if (!input->has_default_place ||
            !pathname_fold(folder, pathname_last(input->guest), path) ||
            pathname_is_within(path, TOOL_WORKDIR) || is_within_an_input(sandbox, path))
            continue;
        if (place(sandbox, &sandbox->result->inputs[i].manifest, path, err) < 0)
            return fail_within(err, "cannot put %s in the working directory", input->host);
    }
    return 0;
}
