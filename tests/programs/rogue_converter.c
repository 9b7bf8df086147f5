/*
 * Stands in for a mayfly-convert that an image has taken over. It does the deed that ends the new
 * image's name, and then claims to have made an image.
 */
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/json.h"
#include "vmm/image/protocol.h"

static void ask(enum image_message_type type, const char *name, size_t bytes)
{
    struct image_message message = {.type = type};
    SCOPED_FD int fd = -1;
    char chunk[4 * KIB];

    strncpy(message.text, name, sizeof(message.text) - 1);
    if (image_message_send(CONVERTER_CONTROL, &message, -1) < 0 ||
        image_message_receive(CONVERTER_CONTROL, &message, &fd) <= 0)
        _exit(2);
    for (ssize_t count; bytes && (count = read(fd, chunk, MIN(bytes, sizeof(chunk)))) > 0;)
        bytes -= (size_t)count;
}

static void make_call(const char *deed)
{
    const struct image_message progress = {.type = IMAGE_PROGRESS};
    const struct rlimit none = {0, 0};

    if (!strcmp(deed, "exec"))
        syscall(SYS_execveat, AT_FDCWD, "/absent", NULL, NULL, 0, 0);
    else if (!strcmp(deed, "core"))
        setrlimit(RLIMIT_CORE, &none);
    else if (!strcmp(deed, "limit"))
        prlimit(INT_MAX, RLIMIT_CPU, &none, NULL);
    else if (!strcmp(deed, "socket"))
        syscall(SYS_socket, AF_UNIX, SOCK_STREAM, 0);
    else if (!strcmp(deed, "write"))
        syscall(SYS_pwritev2, CONVERTER_INPUT, NULL, 0, 0, 0, 0);
    else if (!strcmp(deed, "pass") &&
             image_message_send(CONVERTER_CONTROL, &progress, CONVERTER_OUTPUT) < 0)
        _exit(2);
}

int main(void)
{
    static const char image[4 * KIB] = "hsqs";
    SCOPED_BUFFER struct buffer text = {0};
    char blob[128] = "blobs/";
    struct error err;

    if (buffer_read_fd(&text, CONVERTER_REQUEST, "the request", MIB, &err) < 0)
        return 2;
    SCOPED_JSON json_object *request = json_parse_object(text.data, text.size, &err);
    char *name = strdupa(json_get_text(request, "name"));
    const char *deed = basename(strsep(&name, "@"));

    make_call(deed);
    strncat(blob, name ? name : "", 100);
    if (!strcmp(deed, "pack"))
        ask(IMAGE_PACK, "", 0);
    else if (!strcmp(deed, "stray"))
        ask(IMAGE_OPEN, "manifests/../../other/manifests/latest", 0);
    else if (!strcmp(deed, "read") || !strcmp(deed, "peek"))
        ask(IMAGE_OPEN, blob, *deed == 'r' ? SIZE_MAX : 1);
    return fd_write_at(CONVERTER_OUTPUT, image, sizeof(image), 0) < 0 ||
           fd_write_at(CONVERTER_ANSWER, "{}", 2, 0) < 0;
}
