#include "vmm/image/fetcher.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/json.h"
#include "vmm/base/paths.h"
#include "vmm/image/protocol.h"

/* A password must be in no argument and no variable. */
static int write_credentials(const struct fetch_options *options, struct error *err)
{
    SCOPED_JSON json_object *given = json_new_object();
    SCOPED_FD int file = memfd_create("credentials", MFD_CLOEXEC);
    size_t size;

    json_set_text(given, "user", options->user);
    json_set_text(given, "password", options->password);
    const char *text = json_format(given, false, &size);
    if (file < 0 || fd_write_all(file, text, size) < 0)
        return fail_errno(err, "cannot start the registry client");
    return fd_take(&file);
}

/* Returns the client's socket to it. It keeps our environment and files, and a credential helper
 * may use the terminal to ask for a passphrase. */
static int start_login(struct fetcher *fetcher, const char *program, const char *const *argv,
                       const struct fetch_options *options, struct error *err)
{
    SCOPED_FD int given = options->user ? write_credentials(options, err) : -1;
    int ends[2];

    if (options->user && given < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the registry client");
    SCOPED_FD int for_client = ends[0];
    SCOPED_FD int theirs = ends[1];
    const int fds[] = {theirs, -1, STDERR_FILENO, [FETCHER_FD_LOGIN] = given};
    const struct child_spec spec = {.program = program,
                                    .argv = argv,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds),
                                    .shares_terminal = true};
    return child_spawn(&spec, &fetcher->login, err) < 0 ? -1 : fd_take(&for_client);
}

int fetcher_start_with(struct fetcher *fetcher, const struct image_reference *reference,
                       const struct fetch_options *options, struct error *err)
{
    char program[PATH_MAX];
    const char *argv[7] = {LOGIN_PROCESS, reference->registry, reference->repository};
    size_t count = 3;
    int ends[2];

    if (options->plain_http)
        argv[count++] = "--plain-http";
    if (options->is_restricted)
        argv[count++] = "--restricted";
    if (options->user)
        argv[count] = "--given";
    if (paths_shipped(FETCHER_PROGRAM, program, err) < 0)
        return -1;
    SCOPED_FD int login = start_login(fetcher, program, argv, options, err);
    if (login < 0)
        return -1;
    argv[0] = program;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the registry client");
    fetcher->socket = ends[0];
    SCOPED_FD int theirs = ends[1];

    /* The client keeps our environment, for proxies and certificates. It confines itself. */
    const int fds[] = {theirs, -1, STDERR_FILENO, [FETCHER_FD_LOGIN] = login};
    const struct child_spec spec = {.program = program,
                                    .argv = argv,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds),
                                    .shares_terminal = true};
    return child_spawn(&spec, &fetcher->child, err);
}

/* The name goes into a URL, which must stay within the repository. */
static bool may_fetch(const char *name)
{
    struct image_reference reference;
    struct error unused;
    char tagged[IMAGE_NAME_MAX];

    if (strncmp(name, "blobs/", 6) == 0)
        return image_digest_hex(name + 6);
    if (strncmp(name, "exists/", 7) == 0)
        return image_digest_hex(name + 7);
    if (strncmp(name, "manifests/", 10) != 0)
        return false;
    snprintf(tagged, sizeof(tagged), "x:%s", name + 10);
    return image_digest_hex(name + 10) ||
           (image_reference_parse(&reference, tagged, &unused) == 0 &&
            strcmp(reference.version, name + 10) == 0);
}

int fetcher_open(struct fetcher *fetcher, const char *name, int *fd, struct error *err)
{
    struct image_message message = {.type = IMAGE_OPEN};
    int ends[2];

    if (!may_fetch(name))
        return fail(err, ERROR_BAD_IMAGE, "the converter asked for what it may not have");
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot talk to the registry client");
    *fd = ends[0];
    SCOPED_FD int writer = ends[1];
    /* A deeper pipe lets the download run ahead. It works without. */
    fcntl(writer, F_SETPIPE_SZ, (int)MIB);
    snprintf(message.text, sizeof(message.text), "%s", name);
    if (image_message_send(fetcher->socket, &message, writer) < 0)
        return fetcher_failure(fetcher, err);
    return 0;
}

int fetcher_failure(struct fetcher *fetcher, struct error *err)
{
    struct image_message message = {0};

    if (image_message_receive(fetcher->socket, &message, NULL) <= 0)
        return fail(err, ERROR_HOST_ERROR,
                    "the registry client, " FETCHER_PROGRAM ", ended abnormally");
    image_error_adopt(err, message.code, message.text);
    return -1;
}

int fetcher_finish(struct fetcher *fetcher, int cancel, struct error *err)
{
    struct pollfd waits[] = {{cancel, POLLIN, 0}, {fetcher->child.pidfd, POLLIN, 0}};

    if (shutdown(fetcher->socket, SHUT_WR) < 0 ||
        TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for the registry client");
    if (waits[0].revents)
        return fail_pull_interrupted(err);
    return child_wait(&fetcher->child, NO_DEADLINE) == 0 ? 0 : fetcher_failure(fetcher, err);
}

void fetcher_stop(struct fetcher *fetcher)
{
    child_destroy(&fetcher->child);
    child_destroy(&fetcher->login);
    fd_close(&fetcher->socket);
}
