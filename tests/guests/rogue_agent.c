/*
 * Takes the agent's place, and sends whatever the test has put in the command. Its four words are
 * bytes in hex: an answer to START and what is then repeated for ever, and the same two for GET.
 * With nothing to repeat, the connection is shut down.
 */
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <linux/vm_sockets.h> /* after sys/socket.h, whose types it uses */

#include "vmm/base/fd.h"
#include "vmm/protocol/link.h"

static size_t decode(json_object *command, size_t word, uint8_t bytes[FRAME_DATA_MAX])
{
    const char *hex = json_text(json_object_array_get_idx(command, word));
    size_t size = 0;

    for (; hex && hex[0] && hex[1] && size < FRAME_DATA_MAX; hex += 2)
        bytes[size++] = (uint8_t)strtoul((char[]){hex[0], hex[1], '\0'}, NULL, 16);
    return size;
}

static void perform(int fd, json_object *command, size_t word)
{
    static uint8_t bytes[FRAME_DATA_MAX];
    int status = fd_write_all(fd, bytes, decode(command, word, bytes));
    size_t size = decode(command, word + 1, bytes);

    while (status == 0 && size > 0)
        status = fd_write_all(fd, bytes, size);
    shutdown(fd, SHUT_WR);
}

/* The connection is left open, so that the host can always write to it. */
static void serve(int fd)
{
    static json_object *request;
    struct link link = LINK_OVER(fd, FRAME_REQUEST_MAX);
    struct frame frame;
    struct error err;

    while (link_receive(&link, &frame, &err) == 0) {
        if (frame.type == FRAME_PING)
            link_put(&link, FRAME_PONG, 0, NULL, 0);
        if (frame.type == FRAME_START)
            request = frame_json(&frame, &err);
        if (frame.type == FRAME_START || frame.type == FRAME_GET) {
            perform(fd, json_get(request, "command", json_type_array),
                    frame.type == FRAME_START ? 0 : 2);
            return;
        }
    }
}

int main(void)
{
    const struct sockaddr_vm own = {AF_VSOCK, .svm_port = PROTOCOL_PORT, .svm_cid = VMADDR_CID_ANY};
    const struct sockaddr_vm host = {AF_VSOCK, .svm_cid = VMADDR_CID_HOST};
    struct utsname kernel;

    /* Anywhere else, vsock would lead to a host that is not ours. */
    if (getpid() != 1 || uname(&kernel) < 0 || !strstr(kernel.release, "-mayfly"))
        return 1;
    signal(SIGPIPE, SIG_IGN);
    json_global_set_string_hash(JSON_C_STR_HASH_PERLLIKE); /* which needs no entropy */
    int listener = socket(AF_VSOCK, SOCK_STREAM, 0);
    int dial = socket(AF_VSOCK, SOCK_STREAM, 0);
    if (bind(listener, (const struct sockaddr *)&own, sizeof(own)) < 0 || listen(listener, 8) < 0)
        return 1;
    (void)connect(dial, (const struct sockaddr *)&host, sizeof(host));
    for (;;)
        serve(accept(listener, NULL, NULL));
}
