/*
 * The vsock device between a guest that sends any packets and host sockets that stall and close.
 * Whatever happens, each side gets a prefix of what the other sent, within its credit. A connection
 * on which nobody misbehaves loses nothing.
 */
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "tests/unit/driver.h"
#include "virtio/vsock.h"
#include "vmm/base/fd.h"

#define CONNECTIONS 4
#define GUEST_PORT 1024
#define HEADER_SIZE sizeof(struct virtio_vsock_hdr)
#define TO_GUEST 0
#define FROM_GUEST 1
#define OUTBOX DRIVER_REGION_SIZE
#define INBOX DRIVER_BUFFERS
#define ROOM 4000
#define PERIOD 65521
#define STEPS_MAX 200

enum action {
    CONNECT,
    GUEST_PACKET,
    GUEST_RAW,
    HOST_WRITE,
    HOST_READ,
    HOST_END,
    GUEST_RESET,
    SAVE,
    ACTION_COUNT
};

struct connection {
    int fd;
    uint32_t port;
    uint32_t origin; /* of the byte counts, so that they wrap */
    bool requested, answered, troubled;
    uint32_t window, consumed, forwarded; /* as each was last announced */
    uint32_t guest_sent, host_got, host_sent, guest_got;
};

static struct driver driver;
static struct virtio_vsock vsock;
static struct connection connections[CONNECTIONS];
static uint8_t noise[PERIOD + 2 * VSOCK_CREDIT];
static int epoll;

void fuzz_set_up(void)
{
    for (uint64_t i = 0; i < sizeof(noise); i++)
        noise[i] = (uint8_t)(i % PERIOD * (i % PERIOD) / 251);
    epoll = epoll_create1(EPOLL_CLOEXEC);
    driver_attach(&driver, &vsock.device);
}

/* What a connection carries from `position` on, in either direction. */
static const uint8_t *content(const struct connection *connection, uint32_t position)
{
    return noise + ((uint64_t)connection->port + position) % PERIOD;
}

static struct connection *find(uint32_t host_port, uint32_t guest_port)
{
    for (unsigned i = 0; guest_port == GUEST_PORT && host_port && i < CONNECTIONS; i++) {
        if (connections[i].port == host_port)
            return &connections[i];
    }
    return NULL;
}

static void offer_room(void)
{
    driver_offer(&driver, TO_GUEST, &(struct driver_buffer){INBOX, HEADER_SIZE + ROOM, true}, 1);
}

static void check_packet(uint32_t size)
{
    const struct virtio_vsock_hdr *header = driver_at(&driver, INBOX);
    struct connection *connection = find(header->src_port, header->dst_port);

    require(size == HEADER_SIZE + header->len && header->len <= ROOM);
    require(header->src_cid == VSOCK_HOST_CID && header->dst_cid == VSOCK_GUEST_CID);
    if (header->op == VIRTIO_VSOCK_OP_RST) {
        require(!connection || connection->troubled || !connection->answered);
        return;
    }
    require(connection && (header->op == VIRTIO_VSOCK_OP_REQUEST ? !connection->requested
                                                                 : connection->answered));
    connection->requested = true;
    connection->forwarded = header->fwd_cnt - connection->origin;
    require(connection->forwarded <= connection->guest_sent);
    if (header->len == 0)
        return;
    require(memcmp(header + 1, content(connection, connection->guest_got), header->len) == 0);
    connection->guest_got += header->len;
    require(connection->guest_got <= connection->host_sent);
    require(connection->origin + connection->guest_got - connection->consumed <=
            connection->window);
}

/* Runs the device until it has nothing more for the guest. */
static int settle(void)
{
    struct epoll_event events[CONNECTIONS];
    struct vring_used_elem used;

    for (;; offer_room()) {
        for (int i = epoll_wait(epoll, events, CONNECTIONS, 0); i-- > 0;)
            virtio_vsock_notice(&vsock, events[i].data.u32, events[i].events);
        if (virtio_mmio_run(&driver.mmio, &driver.err) < 0)
            return -1;
        if (!driver_take_used(&driver, TO_GUEST, &used))
            return 0;
        check_packet(used.len);
    }
}

static void open_connection(struct connection *connection, uint32_t origin)
{
    int pair[2];

    if (connection->port)
        return;
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0);
    require(setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int)) == 0);
    uint32_t port = virtio_vsock_connect(&vsock, pair[0], GUEST_PORT);
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.u32 = port}};
    require(port && !find(port, GUEST_PORT) && !virtio_vsock_is_idle(&vsock));
    require(epoll_ctl(epoll, EPOLL_CTL_ADD, pair[0], &event) == 0);
    *connection = (struct connection){.fd = pair[1], .port = port, .origin = origin};
    struct vsock_stream *stream = &vsock.streams[port % VSOCK_STREAMS_MAX];
    stream->sent = stream->received = stream->forwarded = stream->reported = origin;
}

static void note_sent(struct connection *connection, const struct virtio_vsock_hdr *header)
{
    bool sound = header->op == VIRTIO_VSOCK_OP_RESPONSE;

    if (connection->answered)
        sound = header->op == VIRTIO_VSOCK_OP_RW || header->op == VIRTIO_VSOCK_OP_CREDIT_UPDATE ||
                header->op == VIRTIO_VSOCK_OP_CREDIT_REQUEST;
    if (connection->answered && header->op == VIRTIO_VSOCK_OP_RW)
        connection->guest_sent += header->len;
    connection->troubled |= !sound || connection->guest_sent - connection->forwarded > VSOCK_CREDIT;
    connection->answered = true;
    connection->window = header->buf_alloc;
    connection->consumed = header->fwd_cnt;
}

static void guest_send(const struct virtio_vsock_hdr *header)
{
    struct connection *connection = find(header->dst_port, header->src_port);
    uint32_t size = MIN(header->len, 2 * VSOCK_CREDIT);
    const struct driver_buffer parts[] = {{OUTBOX, HEADER_SIZE, false},
                                          {OUTBOX + HEADER_SIZE, size, false}};

    memcpy(driver_at(&driver, OUTBOX), header, HEADER_SIZE);
    driver_offer(&driver, FROM_GUEST, parts, ARRAY_LEN(parts));
    if (!connection || header->src_cid != VSOCK_GUEST_CID || header->dst_cid != VSOCK_HOST_CID)
        return;
    memcpy(driver_at(&driver, parts[1].address), content(connection, connection->guest_sent), size);
    if (header->type != VIRTIO_VSOCK_TYPE_STREAM)
        connection->troubled = true;
    else if (connection->requested && size == header->len)
        note_sent(connection, header);
}

static struct virtio_vsock_hdr take_packet(struct input *input, const struct connection *connection)
{
    struct virtio_vsock_hdr header = {VSOCK_GUEST_CID, VSOCK_HOST_CID, GUEST_PORT, connection->port,
                                      .type = VIRTIO_VSOCK_TYPE_STREAM};

    header.op = take8(input) % 9;
    header.flags = take8(input);
    header.len = take32(input) % (2 * VSOCK_CREDIT);
    header.buf_alloc = take32(input);
    header.fwd_cnt = connection->origin + connection->guest_got - take32(input);
    return header;
}

static bool host_read(struct connection *connection, size_t size)
{
    static uint8_t bytes[UINT16_MAX];
    ssize_t count = read(connection->fd, bytes, size);

    if (count <= 0)
        return false;
    require(memcmp(bytes, content(connection, connection->host_got), (size_t)count) == 0);
    connection->host_got += (uint32_t)count;
    require(connection->host_got <= connection->guest_sent);
    return true;
}

static void host_act(struct connection *connection, enum action action, uint16_t number)
{
    if (action == HOST_READ) {
        host_read(connection, number);
    } else if (action == HOST_WRITE) {
        ssize_t count = write(connection->fd, content(connection, connection->host_sent), number);
        connection->host_sent += (uint32_t)MAX(count, 0);
    } else {
        connection->troubled = true;
        if (shutdown(connection->fd, number % 4) < 0)
            fd_close(&connection->fd);
    }
}

static void start_driver(void)
{
    for (unsigned i = 0; i < CONNECTIONS; i++)
        connections[i].troubled |= connections[i].requested;
    driver_start(&driver);
    offer_room();
}

static void act(struct input *input)
{
    enum action action = take8(input) % ACTION_COUNT;
    struct connection *connection = &connections[take8(input) % CONNECTIONS];
    struct virtio_vsock_hdr header;

    if (action == CONNECT) {
        open_connection(connection, take32(input));
    } else if (action == GUEST_PACKET) {
        header = take_packet(input, connection);
        guest_send(&header);
    } else if (action == GUEST_RAW) {
        take_copy(input, &header, sizeof(header));
        guest_send(&header);
    } else if (action == GUEST_RESET) {
        start_driver();
    } else if (action == SAVE) {
        struct virtio_vsock_state state;

        virtio_vsock_save(&vsock, &state);
        require(state.reset_count >= vsock.reset_count && state.reset_count <= VSOCK_RESETS_MAX);
    } else {
        host_act(connection, action, take16(input));
    }
}

/* Returns whether bytes went both ways. */
static bool finish(struct connection *connection)
{
    while (host_read(connection, UINT16_MAX))
        require(settle() == 0);
    if (connection->answered && !connection->troubled) {
        uint32_t in_flight = connection->origin + connection->guest_got - connection->consumed;
        require(connection->host_got == connection->guest_sent);
        require(connection->guest_got == connection->host_sent || in_flight >= connection->window);
    }
    return connection->host_got > 0 && connection->guest_got > 0;
}

bool fuzz_one(struct input *input)
{
    bool carried = false;
    int status = 0;

    memset(&vsock, 0, sizeof(vsock));
    for (unsigned i = 0; i < CONNECTIONS; i++)
        connections[i] = (struct connection){.fd = -1};
    require(virtio_vsock_init(&vsock, &driver.err) == 0 && virtio_vsock_is_idle(&vsock));
    start_driver();
    for (int step = 0; status == 0 && input->size > 0 && step < STEPS_MAX; step++) {
        act(input);
        status = settle();
    }
    for (unsigned i = 0; status == 0 && i < CONNECTIONS; i++)
        carried |= finish(&connections[i]);
    for (unsigned i = 0; i < CONNECTIONS; i++)
        fd_close(&connections[i].fd);
    virtio_vsock_destroy(&vsock);
    return status == 0 ? carried : refused(&driver.err, ERROR_GUEST_FAULT);
}

static void seed_packet(uint8_t op, uint8_t flags, uint32_t size)
{
    seed_bytes((uint8_t[]){GUEST_PACKET, 0, op, flags}, 4);
    seed_bytes((uint32_t[]){size, 5000, 0}, 12);
}

void fuzz_seed(void)
{
    const struct virtio_vsock_hdr dial = {VSOCK_GUEST_CID, VSOCK_HOST_CID,
                                          .type = VIRTIO_VSOCK_TYPE_STREAM,
                                          .op = VIRTIO_VSOCK_OP_REQUEST};

    for (uint8_t ending = 0; ending < 4; ending++) {
        seed_bytes((uint8_t[]){CONNECT, 0, 0, 0xf0, 0xff, 0xff, GUEST_RAW, 0}, 8);
        seed_bytes(&dial, sizeof(dial));
        seed_packet(VIRTIO_VSOCK_OP_RESPONSE, 0, 0);
        seed_bytes((uint8_t[]){HOST_WRITE, 0, 0, 30}, 4);
        seed_packet(VIRTIO_VSOCK_OP_RW, 0, ending ? 40000 : VSOCK_CREDIT);
        seed_bytes((uint8_t[]){HOST_READ, 0, 0, 30}, 4);
        seed_packet(VIRTIO_VSOCK_OP_CREDIT_REQUEST, 0, 0);
        if (ending) {
            seed_packet(VIRTIO_VSOCK_OP_SHUTDOWN, ending, 0);
            seed_bytes((uint8_t[]){HOST_END, 0, ending, 0}, 4);
        }
        seed_end();
    }
}
