/* The probe's web server, which records what reaches a guest's ports. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/verify/probe/requests.h"

#define PORTS_MAX 4
#define HEARD_MAX (64 * KIB)

/* Shared with the server's process. */
static char *heard;

/* A request is recorded before it is answered. */
static void answer(int listener)
{
    static const char response[] =
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    SCOPED_FD int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    char head[8 * KIB] = "";
    ssize_t count = 1;

    for (size_t size = 0; count > 0 && !strstr(head, "\r\n\r\n"); size += (size_t)count)
        count = read(client, head + size, sizeof(head) - 1 - size);
    strncat(heard, head, HEARD_MAX - 1 - strlen(heard));
    (void)!write(client, response, strlen(response));
}

json_object *probe_request_serve(json_object *ports)
{
    struct pollfd listeners[PORTS_MAX];
    const size_t count = MIN(json_length(ports), (size_t)PORTS_MAX);
    void *shared = mmap(NULL, HEARD_MAX, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (shared == MAP_FAILED)
        return probe_outcome(false);
    heard = shared;
    for (size_t i = 0; i < count; i++) {
        int port = json_object_get_int(json_object_array_get_idx(ports, i));

        listeners[i] = (struct pollfd){probe_listen(&port), .events = POLLIN};
        if (listeners[i].fd < 0)
            return probe_outcome(false);
    }
    const pid_t pid = fork();
    if (pid != 0)
        return probe_outcome(pid > 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (poll(listeners, count, -1) > 0) {
        for (size_t i = 0; i < count; i++) {
            if (listeners[i].revents)
                answer(listeners[i].fd);
        }
    }
    _exit(1);
}

json_object *probe_request_heard(json_object *argument)
{
    json_object *text = json_object_new_string(heard ? heard : "");

    (void)argument;
    if (heard)
        *heard = '\0';
    return text;
}
