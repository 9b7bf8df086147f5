#include "vmm/image/fetch/credential_process.h"

#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"

#define ANSWER_MAX (64 * MIB)

int credential_process_serve(int socket, const char *registry, const char *repository)
{
    SCOPED(credentials_free) struct credentials found = {0};
    SCOPED_JSON json_object *answer = json_new_object();
    struct error err;
    size_t size;
    char byte;

    if (read(socket, &byte, 1) != 1)
        return 0;
    if (credentials_find(&found, registry, repository, &err) < 0)
        json_set_text(answer, "error", err.message);
    json_set_text(answer, "user", found.user);
    json_set_text(answer, "password", found.password);
    json_set_text(answer, "identity_token", found.identity_token);
    json_set_text(answer, "registry_token", found.registry_token);
    const char *text = json_format(answer, false, &size);
    return fd_write_all(socket, text, size) < 0;
}

int credential_process_ask(int socket, struct credentials *credentials, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (fd_write_all(socket, "", 1) < 0)
        return fail_errno(err, "cannot ask for credentials");
    if (buffer_read_fd(&text, socket, "the credentials", ANSWER_MAX, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = json_parse_object(text.data, text.size, err);
    if (!answer)
        return fail_within(err, "the process that finds credentials gave no answer");
    credentials_set(&credentials->user, json_get_text(answer, "user"));
    credentials_set(&credentials->password, json_get_text(answer, "password"));
    credentials_set(&credentials->identity_token, json_get_text(answer, "identity_token"));
    credentials_set(&credentials->registry_token, json_get_text(answer, "registry_token"));
    const char *failure = json_get_text(answer, "error");
    return failure ? fail(err, ERROR_BAD_USAGE, "%s", failure) : 0;
}
