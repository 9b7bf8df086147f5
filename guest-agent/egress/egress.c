#include "guest-agent/egress/egress.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <linux/vm_sockets.h> /* after sys/socket.h, whose types it uses */

#include "guest-agent/egress/relay.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"

#define HOSTS_FILE "/etc/hosts"
#define HOSTS_COPY RELAY_FOLDER "/hosts"

static int create_file(const char *path, const char *text, struct error *err)
{
    SCOPED_FD int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

    if (file < 0 || fd_write_all(file, text, strlen(text)) < 0)
        return fail_errno(err, "cannot write %s", path);
    return 0;
}

/* Uses a bind mount, so that the added names do not end up in a built image. */
static int add_hosts(const char *lines, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (!lines || !*lines)
        return 0;
    if (buffer_read_file(&text, HOSTS_FILE, 16 * MIB, err) < 0)
        return -1;
    buffer_printf(&text, "\n%s", lines);
    if (create_file(HOSTS_COPY, text.data, err) < 0)
        return -1;
    if (mount(HOSTS_COPY, HOSTS_FILE, NULL, MS_BIND, NULL) < 0)
        return fail_errno(err, "cannot add to " HOSTS_FILE);
    return 0;
}

/* Removes the files of the broker that the VM had before it was saved. */
static int remove_old_files(void)
{
    if (unlink(HOSTS_COPY) == 0)
        umount2(HOSTS_FILE, MNT_DETACH);
    unlink(RELAY_APT_CONFIG);
    return unlink(RELAY_BUNDLE) < 0 && errno != ENOENT ? -1 : 0;
}

static int create_files(json_object *request, struct error *err)
{
    const char *bundle = json_get_text(request, "bundle");

    umask(022);
    if (mkdir(RELAY_FOLDER, 0755) < 0 && (errno != EEXIST || remove_old_files() < 0))
        return fail_errno(err, "cannot make " RELAY_FOLDER);
    if (create_file(RELAY_BUNDLE, bundle ? bundle : "", err) < 0 ||
        create_file(RELAY_APT_CONFIG, "Acquire::https::CAInfo \"" RELAY_BUNDLE "\";\n", err) < 0)
        return -1;
    return add_hosts(json_get_text(request, "hosts"), err);
}

static int open_ports(struct relay *relay, json_object *ports, struct error *err)
{
    const struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = RELAY_VSOCK_PORT};

    relay->connections = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (relay->connections < 0 ||
        bind(relay->connections, (const struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(relay->connections, RELAY_CLIENTS_MAX) < 0)
        return fail_errno(err, "cannot listen for the broker");
    for (size_t i = 0; ports && i < json_object_array_length(ports); i++) {
        json_object *entry = json_object_array_get_idx(ports, i);
        const char *host = json_get_text(entry, "address");
        struct sockaddr_in local = {.sin_family = AF_INET};
        int64_t port;
        int64_t service;
        if (!host || inet_pton(AF_INET, host, &local.sin_addr) != 1 ||
            !json_get_int(entry, "port", 1, UINT16_MAX, &port) ||
            !json_get_int(entry, "service", 0, UINT32_MAX, &service))
            return fail(err, ERROR_BAD_REQUEST, "cannot read the ports to forward");
        local.sin_port = htons((uint16_t)port);
        if (relay_listen(relay, &local, (uint32_t)service, err) < 0)
            return -1;
    }
    return 0;
}

int egress_serve(struct link *link, json_object *request, struct error *err)
{
    struct relay relay = {.connection_requests = link->fd};

    if (create_files(request, err) < 0 ||
        open_ports(&relay, json_get(request, "ports", json_type_array), err) < 0 ||
        link_send(link, FRAME_DONE, NULL, 0, err) < 0 || link_flush(link, err) < 0)
        return -1;
    relay_run(&relay);
}
