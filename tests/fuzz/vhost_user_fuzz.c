/* The vhost-user back end, under any messages from QEMU, with or without descriptors. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fuzz/echo.h"
#include "tests/fuzz/fuzz.h"
#include "virtio/vhost_user.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"

#define WINDOW (64 * KIB)
#define FRONT_END 0x7f0000000000
#define MESSAGES_MAX 64

static int ram;
static int event;
static int epoll;

void fuzz_set_up(void)
{
    ram = memory_file();
    event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    epoll = epoll_create1(EPOLL_CLOEXEC);
}

/* A step is a count of descriptors, their kind, a size, and that many bytes. */
static void send_step(struct input *input, int socket)
{
    struct message_fds fds = {.count = take8(input) % (MESSAGE_FDS_MAX + 1)};
    int fd = take8(input) % 2 ? event : ram;
    struct input bytes = take_bytes(input, take16(input));

    for (size_t i = 0; i < fds.count; i++)
        fds.fds[i] = fd;
    require(message_send(socket, bytes.data, bytes.size, &fds, 0) == 0);
}

/* Each reply is one whole message, flagged as a reply. */
static void check_reply(int socket)
{
    uint32_t words[128];
    ssize_t size = read(socket, words, sizeof(words));

    require(size < 0 || (size >= 12 && words[1] == 5 && words[2] == size - 12));
}

static void check_memory(const struct vhost_user *vhost, const struct echo *echo)
{
    require(vhost->memory.count <= GUEST_REGIONS_MAX &&
            echo_is_within(echo, vhost->window, WINDOW));
    for (unsigned i = 0; i < vhost->memory.count; i++) {
        const struct guest_region *region = &vhost->memory.regions[i];

        require(region->start.value <= WINDOW && region->size <= WINDOW - region->start.value &&
                region->host == vhost->window + region->start.value);
    }
}

/* QEMU can always end the monitor with SIGBUS, by shortening the file. So that is not looked for:
 * the file is as long as a file can be. */
static void fill_ram(struct input bytes)
{
    fill_file(ram, bytes.data, bytes.size);
    require(ftruncate(ram, INT64_MAX) == 0);
}

bool fuzz_one(struct input *input)
{
    SCOPED(vhost_user_destroy) struct vhost_user vhost;
    struct error err = {0};
    struct echo echo;
    int pair[2];
    int status = 0;

    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0);
    SCOPED_FD int ours = pair[0];
    SCOPED_FD int qemu = pair[1];
    echo_init(&echo);
    fill_ram(take_bytes(input, ECHO_OFFER_SIZE));
    require(vhost_user_init(&vhost, &echo.device, ours, WINDOW, epoll, 0, &err) == 0);
    for (int count = 0; status >= 0 && input->size > 0 && count < MESSAGES_MAX; count++) {
        send_step(input, qemu);
        status = vhost_user_serve(&vhost, &err);
        check_reply(qemu);
        check_memory(&vhost, &echo);
        if (status > 0)
            status = vhost_user_run(&vhost, &err);
    }
    return status < 0 ? refused(&err, ERROR_NONE) : echo.served > 0;
}

static void seed_message(uint32_t request, const uint64_t *words, uint32_t size, int fd)
{
    seed_bytes((uint8_t[]){fd >= 0, fd == event}, 2);
    seed_number(12 + size, 2);
    seed_bytes((uint32_t[]){request, 1, size}, 12);
    seed_bytes(words, size);
}
#define SEED(request, fd, ...)                                                                     \
    seed_message(request, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}), fd)

void fuzz_seed(void)
{
    echo_seed_offer();
    SEED(1, -1, 0);                               /* GET_FEATURES */
    SEED(15, -1, 0);                              /* GET_PROTOCOL_FEATURES */
    SEED(3, -1, 0);                               /* SET_OWNER */
    SEED(24, -1, 8ULL << 32, 0, 0);               /* GET_CONFIG */
    SEED(5, ram, 1, 0, WINDOW, FRONT_END, 0);     /* SET_MEM_TABLE */
    SEED(8, -1, (uint64_t)ECHO_QUEUE_SIZE << 32); /* SET_VRING_NUM */
    SEED(10, -1, 0);                              /* SET_VRING_BASE */
    SEED(9, -1, 0, FRONT_END, FRONT_END + ECHO_USED, FRONT_END + ECHO_AVAILABLE); /* its ADDR */
    SEED(13, event, 0);       /* SET_VRING_CALL */
    SEED(12, event, 0);       /* SET_VRING_KICK */
    SEED(12, event, 0);       /* again, while it runs */
    SEED(18, -1, 1ULL << 32); /* SET_VRING_ENABLE */
    SEED(11, -1, 0);          /* GET_VRING_BASE */
    seed_end();
}
