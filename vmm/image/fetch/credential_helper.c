/* Asks a docker-credential-NAME program: the server on stdin, JSON on stdout. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/pasted.h"
#include "vmm/base/paths.h"
#include "vmm/base/reaper.h"
#include "vmm/image/fetch/credentials.h"
#include "vmm/image/reference.h"

#define ANSWER_MAX MIB
#define TIMEOUT (120 * SECOND) /* it may be asking for a passphrase */
#define HUB_SERVER "https://index.docker.io/v1/"
#define NOT_FOUND "credentials not found"

static int read_answer(int fd, int64_t deadline, struct buffer *answer, struct error *err)
{
    char chunk[4 * KIB];
    ssize_t count;

    do {
        if (fd_wait(fd, POLLIN, deadline) < 0 || (count = read(fd, chunk, sizeof(chunk))) < 0)
            return fail_errno(err, "it gave no answer");
        buffer_append(answer, chunk, (size_t)count);
    } while (count > 0 && answer->size <= ANSWER_MAX);
    return count == 0 ? 0 : fail(err, ERROR_BAD_USAGE, "its answer is over the limit of 1 MiB");
}

static int enter_reaper(const void *parent)
{
    return reaper_enter(*(const pid_t *)parent);
}

/* Returns its exit status. Whatever it leaves running is killed when it exits. */
static int run(const char *program, const char *server, struct buffer *answer, struct error *err)
{
    int in[2] = {-1, -1};
    int out[2] = {-1, -1};
    bool piped = pipe2(in, O_CLOEXEC) == 0 && pipe2(out, O_CLOEXEC) == 0;
    SCOPED_FD int its_input = in[0];
    SCOPED_FD int question = in[1];
    SCOPED_FD int reader = out[0];
    SCOPED_FD int its_output = out[1];

    if (!piped || fd_write_all(question, server, strlen(server)) < 0)
        return fail_errno(err, "cannot start it");
    fd_close(&question);
    const int fds[] = {its_input, its_output, STDERR_FILENO};
    const struct child_spec spec = {
        .program = program,
        .argv = (const char *const[]){program, "get", NULL},
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .shares_terminal = true,
        .prepare = enter_reaper,
        .argument = &(pid_t){getpid()},
    };
    SCOPED_REAPER struct child helper = CHILD_NONE;
    if (child_spawn(&spec, &helper, err) < 0)
        return -1;
    fd_close(&its_output);
    const int64_t deadline = clock_now() + TIMEOUT;
    if (read_answer(reader, deadline, answer, err) < 0)
        return -1;
    const int status = child_wait(&helper, deadline);
    return status < 0 ? fail_errno(err, "cannot wait for it") : status;
}

static int take_answer(struct credentials *credentials, struct buffer *answer, struct error *err)
{
    const size_t size = pasted_clean(answer->data, answer->size);
    SCOPED_JSON json_object *found = json_parse_object(answer->data, size, err);
    SCOPED(credentials_free) struct credentials given = {0};

    credentials_set(&given.user, json_get_text(found, "Username"));
    credentials_set(&given.password, json_get_text(found, "Secret"));
    if (!given.user || !given.password)
        return fail(err, ERROR_BAD_USAGE, "its answer is not JSON with a Username and a Secret");
    if (!*given.password)
        return 0;
    credentials_free(credentials);
    if (strcmp(given.user, "<token>") == 0) {
        credentials->identity_token = TAKE(given.password);
    } else {
        credentials->user = TAKE(given.user);
        credentials->password = TAKE(given.password);
    }
    return 1;
}

static int ask(struct credentials *credentials, const char *name, const char *server,
               struct error *err)
{
    SCOPED_BUFFER struct buffer answer = {0};
    char program[PATH_MAX];

    if (strchr(name, '/') || paths_find_program(name, program) < 0)
        return fail(err, ERROR_BAD_USAGE, "it is not in PATH");
    int status = run(program, server, &answer, err);
    if (status <= 0)
        return status < 0 ? -1 : take_answer(credentials, &answer, err);
    if (answer.data && strstr(answer.data, NOT_FOUND))
        return 0;
    /* A helper gives its reason on stdout. Anything like JSON there could hold a secret. */
    const char *reason = answer.data && !strchr(answer.data, '{') ? answer.data : "";
    return fail(err, ERROR_BAD_USAGE, "it failed: %.*s", (int)MIN(strcspn(reason, "\n"), 200),
                reason);
}

int credentials_from_helper(struct credentials *credentials, const char *helper,
                            const char *registry, struct error *err)
{
    char name[NAME_MAX + 1];

    snprintf(name, sizeof(name), "docker-credential-%s", helper);
    int found = ask(credentials, name, strcmp(registry, DOCKER_HUB) ? registry : HUB_SERVER, err);
    return found < 0 ? fail_within(err, "cannot use %s", name) : found;
}
