#include "vmm/image/fetch/credential_process.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/fetch/hosts.h"
#include "vmm/image/reference.h"

#define ANSWER_MAX (64 * MIB)

/* Each question is answered by a size_t, and then that many bytes of JSON. */
struct question {
    char host[HOST_NAME_SIZE];
    char repository[sizeof(((struct image_reference *)NULL)->repository)];
};

struct keeper {
    const char *registry;
    const char *repository;
    bool answers_another;
    int given;
    struct hosts hosts;
};

static int read_given(int fd, struct credentials *credentials, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (lseek(fd, 0, SEEK_SET) < 0)
        return fail_errno(err, "cannot read the credentials");
    if (buffer_read_fd(&text, fd, "the credentials", ANSWER_MAX, err) < 0)
        return -1;
    SCOPED_JSON json_object *given = json_parse_object(text.data, text.size, err);
    credentials_set(&credentials->user, json_get_text(given, "user"));
    credentials_set(&credentials->password, json_get_text(given, "password"));
    return given ? 0 : -1;
}

static int look_up(struct keeper *keeper, const struct question *question,
                   struct credentials *found, struct error *err)
{
    const bool is_own_repository = !strcmp(question->repository, keeper->repository);
    const bool is_own = is_own_repository && !strcmp(question->host, keeper->registry);
    bool is_expected = is_own;

    if (keeper->given >= 0)
        return is_own ? read_given(keeper->given, found, err) : 0;
    for (size_t i = 0; is_own_repository && i < keeper->hosts.count; i++)
        is_expected |= !strcmp(question->host, keeper->hosts.items[i].name);
    if (!is_expected && !keeper->answers_another)
        return 0;
    keeper->answers_another &= is_expected;
    return credentials_find(found, question->host, question->repository, err);
}

static int answer(int socket, struct keeper *keeper, const struct question *question)
{
    SCOPED(credentials_free) struct credentials found = {0};
    SCOPED_JSON json_object *reply = json_new_object();
    struct error err;
    size_t size;

    if (look_up(keeper, question, &found, &err) < 0)
        json_set_text(reply, "error", err.message);
    json_set_text(reply, "user", found.user);
    json_set_text(reply, "password", found.password);
    json_set_text(reply, "identity_token", found.identity_token);
    json_set_text(reply, "registry_token", found.registry_token);
    const char *text = json_format(reply, false, &size);
    return fd_write_all(socket, &size, sizeof(size)) < 0 ? -1 : fd_write_all(socket, text, size);
}

int credential_process_serve(int socket, const char *registry, const char *repository,
                             bool is_restricted, int given)
{
    struct keeper keeper = {registry, repository, !is_restricted, .given = given};
    struct question question;
    struct error unused;
    /* The client reads the same settings, and reports any fault in them. */
    int status = hosts_find(&keeper.hosts, registry, &unused);

    while (status == 0 && fd_read_full(socket, &question, sizeof(question)) == sizeof(question)) {
        question.host[sizeof(question.host) - 1] = '\0';
        question.repository[sizeof(question.repository) - 1] = '\0';
        status = answer(socket, &keeper, &question);
    }
    hosts_free(&keeper.hosts);
    return status < 0;
}

static json_object *receive_answer(int socket, struct error *err)
{
    size_t size;

    if (fd_read_full(socket, &size, sizeof(size)) == sizeof(size) && size <= ANSWER_MAX) {
        SCOPED_FREE char *text = memory_new(size + 1, 1);

        if (fd_read_full(socket, text, size) == (ssize_t)size)
            return json_parse_object(text, size, err);
    }
    error_set(err, ERROR_HOST_ERROR, "the process that finds credentials gave no answer");
    return NULL;
}

int credential_process_ask(int socket, const char *host, const char *repository,
                           struct credentials *credentials, struct error *err)
{
    struct question question = {0};

    snprintf(question.host, sizeof(question.host), "%s", host);
    snprintf(question.repository, sizeof(question.repository), "%s", repository);
    if (fd_write_all(socket, &question, sizeof(question)) < 0)
        return fail_errno(err, "cannot ask for credentials");
    SCOPED_JSON json_object *reply = receive_answer(socket, err);
    if (!reply)
        return -1;
    credentials_set(&credentials->user, json_get_text(reply, "user"));
    credentials_set(&credentials->password, json_get_text(reply, "password"));
    credentials_set(&credentials->identity_token, json_get_text(reply, "identity_token"));
    credentials_set(&credentials->registry_token, json_get_text(reply, "registry_token"));
    const char *failure = json_get_text(reply, "error");
    return failure ? fail(err, ERROR_BAD_USAGE, "%s", failure) : 0;
}
