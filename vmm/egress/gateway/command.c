/* Runs the command that mints a secret. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/egress/gateway/gateway.h"

#define COMMAND_TIME_LIMIT (60 * SECOND)

static int run(const char *const *argv, const char *folder, int input, int output, int token,
               struct error *err)
{
    /* The command's stderr is /dev/null, since its diagnostics may quote the secret. */
    const int fds[] = {input, output, -1, token};
    const struct child_spec spec = {.program = argv[0],
                                    .argv = argv,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds) - (token < 0),
                                    .folder = folder,
                                    .search_path = true};
    SCOPED_CHILD struct child child = CHILD_NONE;

    if (child_spawn(&spec, &child, err) < 0)
        return -1;
    const int status = child_wait(&child, clock_now() + COMMAND_TIME_LIMIT);
    if (status < 0) {
        error_set_errno(err, "cannot wait for %s", argv[0]);
        kill(-child.pid, SIGKILL); /* it is not reaped, so the group's id is still its own */
        return -1;
    }
    return status == 0 ? 0 : fail(err, ERROR_HOST_ERROR, "%s exited with %d", argv[0], status);
}

int command_mint(json_object *source, const char *name, json_object *settings,
                 const struct buffer *token, struct buffer *out, struct error *err)
{
    SCOPED_FREE const char **words =
        json_text_list(json_get(source, "from_command", json_type_array), 0);
    /* A copy, since formatting writes to an object that other threads read. */
    SCOPED_JSON json_object *request = json_copy(json_get(settings, "context", json_type_object));
    SCOPED_FD int input = memfd_create("question", MFD_CLOEXEC);
    /* Clouds' programs read a token from a file. The command finds this one at /dev/fd/3. */
    SCOPED_FD int token_file = token->size ? memfd_create("token", MFD_CLOEXEC) : -1;
    int ends[2];
    size_t size;

    if (!words)
        return fail(err, ERROR_INTERNAL, "the plan has a command that is not a list of strings");
    json_set_text(request, "secret", name);
    if (token->size) {
        json_set_text(request, "token", token->data);
        if (token_file < 0 || fd_write_at(token_file, token->data, token->size, 0) < 0)
            return fail_errno(err, "cannot start %s", words[0]);
    }
    const char *request_text = json_format(request, false, &size);
    if (input < 0 || fd_write_at(input, request_text, size, 0) < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot start %s", words[0]);
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    /* Any valid secret fits in the pipe, so the pipe is read after the command exits. A child that
     * the command leaves running then cannot block the read. If the command writes more than fits,
     * its write fails. */
    if (fcntl(reader, F_SETFL, O_NONBLOCK) < 0 || fcntl(writer, F_SETFL, O_NONBLOCK) < 0)
        return fail_errno(err, "cannot start %s", words[0]);
    if (run(words, json_get_text(source, "folder"), input, writer, token_file, err) < 0)
        return -1;
    char text[SECRET_SOURCE_MAX];
    const ssize_t count = read(reader, text, sizeof(text));
    buffer_append(out, text, (size_t)MAX(count, 0));
    return 0;
}
