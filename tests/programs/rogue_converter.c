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
#include "vmm/base/memory.h"
#include "vmm/image/protocol.h"

static const char layer[4 * KIB] = "hsqs";

static int exchange(struct image_message *message)
{
    int fd = -1;

    if (image_message_send(CONVERTER_CONTROL, message, -1) < 0 ||
        image_message_receive(CONVERTER_CONTROL, message, &fd) <= 0)
        _exit(2);
    return fd;
}

static int open_file(enum image_message_type type, const char *name)
{
    struct image_message message = {.type = type};

    strncpy(message.text, name, sizeof(message.text) - 1);
    return exchange(&message);
}

static void read_blob(const char *digest, size_t bytes)
{
    SCOPED_FREE char *name = text_format("blobs/%s", digest);
    SCOPED_FD int fd = open_file(IMAGE_OPEN, name);
    char chunk[4 * KIB];

    for (ssize_t count; bytes && (count = read(fd, chunk, MIN(bytes, sizeof(chunk)))) > 0;)
        bytes -= (size_t)count;
}

static void read_listed_blob(json_object *request, size_t index)
{
    json_object *blobs = json_get(request, "blobs", json_type_array);

    read_blob(json_get_text(json_object_array_get_idx(blobs, index), "digest"), SIZE_MAX);
}

static json_object *read_json(int fd)
{
    SCOPED_BUFFER struct buffer text = {0};
    struct error err;

    if (buffer_read_fd(&text, fd, "it", MIB, &err) < 0)
        _exit(2);
    return json_parse_object(text.data, text.size, &err);
}

static void add_layer(void)
{
    if (fd_write_at(CONVERTER_OUTPUT, layer, sizeof(layer), 0) < 0)
        _exit(2);
    exchange(&(struct image_message){.type = IMAGE_ADD_LAYER, .total = sizeof(layer)});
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

/* Returns the blobs that it lists. */
static json_object *read_manifest(const char *deed, const char *digest)
{
    if (!strcmp(deed, "stray"))
        open_file(IMAGE_OPEN, "manifests/../../other/manifests/latest");
    else if (!strcmp(deed, "early"))
        add_layer();
    else if (digest)
        read_blob(digest, !strcmp(deed, "read") ? SIZE_MAX : 1);
    else
        return json_get(read_json(open_file(IMAGE_OPEN, "manifests/latest")), "layers",
                        json_type_array);
    return json_new_array();
}

static void make_image(const char *deed, json_object *request)
{
    if (!strcmp(deed, "pack"))
        open_file(IMAGE_PACK, "");
    if (!strcmp(deed, "stored"))
        exchange(&(struct image_message){.type = IMAGE_OPEN_LAYER});
    if (!strcmp(deed, "plant") || !strcmp(deed, "rewrite"))
        read_listed_blob(request, 0);
    if (!strcmp(deed, "plant") || !strcmp(deed, "skip"))
        read_listed_blob(request, 1);
    add_layer();
    if (!strcmp(deed, "rewrite")) {
        read_listed_blob(request, 1);
        if (fd_write_at(CONVERTER_OUTPUT, "spoilt", 6, KIB) < 0)
            _exit(2);
    }
}

int main(void)
{
    SCOPED_JSON json_object *request = read_json(CONVERTER_REQUEST);
    SCOPED_JSON json_object *answer = json_new_object();
    char *name = strdupa(json_get_text(request, "name"));
    const char *deed = basename(strsep(&name, "@"));
    int64_t job;
    size_t size;

    make_call(deed);
    if (json_get_int(request, "job", CONVERT_MANIFEST, CONVERT_MANIFEST, &job))
        json_set(answer, "blobs", read_manifest(deed, name));
    else
        make_image(deed, request);
    json_set_int(answer, "layers", 1);
    json_set_int(answer, "mask_ranges", 0);
    const char *text = json_format(answer, false, &size);
    return fd_write_at(CONVERTER_ANSWER, text, size, 0) < 0;
}
