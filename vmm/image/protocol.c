#include "vmm/image/protocol.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"

int image_message_send(int socket, const struct image_message *message, int fd)
{
    /* The converter's filter allows only this call. */
    if (fd < 0)
        return TEMP_FAILURE_RETRY(send(socket, message, sizeof(*message), MSG_NOSIGNAL)) < 0 ? -1
                                                                                             : 0;
    return message_send(socket, message, sizeof(*message), &(struct message_fds){{fd}, 1}, 0);
}

int image_message_receive(int socket, struct image_message *message, int *fd)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    const ssize_t size = message_receive(socket, message, sizeof(*message), &fds, 0);

    if (fd)
        *fd = fds.count > 0 ? fd_take(&fds.fds[0]) : -1;
    if (size <= 0)
        return size == 0 || errno == ECONNRESET ? 0 : -1;
    if (size != sizeof(*message)) {
        errno = EPROTO;
        return -1;
    }
    message->code[sizeof(message->code) - 1] = '\0';
    message->text[sizeof(message->text) - 1] = '\0';
    return 1;
}

void image_error_adopt(struct error *err, const char *code, const char *message)
{
    static const enum error_code codes[] = {
        ERROR_BAD_USAGE, ERROR_HOST_ERROR,     ERROR_IMAGE_NOT_FOUND,    ERROR_REGISTRY_DENIED,
        ERROR_TOO_LARGE, ERROR_REGISTRY_ERROR, ERROR_WRONG_ARCHITECTURE, ERROR_DISK_FULL,
    };

    error_set(err, error_code_among(code, codes, ARRAY_LEN(codes), ERROR_BAD_IMAGE), "%s",
              message ? message : "no reason was given");
}
