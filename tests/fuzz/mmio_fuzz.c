/* The MMIO transport, under any order of register accesses, changes to memory, and snapshots. */
#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>

#include "tests/fuzz/echo.h"
#include "tests/fuzz/fuzz.h"
#include "virtio/mmio.h"

#define RAM_SIZE 512

enum action {
    WRITE_REGISTER,
    WRITE,
    READ,
    SCRIBBLE,
    RUN,
    SNAPSHOT,
    ACTION_COUNT
};

static _Alignas(16) uint8_t ram[RAM_SIZE];
static const struct guest_memory memory = {.regions = {{{0}, RAM_SIZE, ram}}, .count = 1};
static struct echo echo;
static struct virtio_mmio mmio;

/* The buffer is exactly as long as the access, so that ASan sees a longer one. */
static int access_window(struct input *input, bool writing, struct error *err)
{
    uint64_t offset = take16(input) % VIRTIO_MMIO_WINDOW;
    size_t size = take8(input) % 8 + 1U;
    SCOPED_FREE uint8_t *data = malloc(size);

    if (writing)
        take_copy(input, data, size);
    int status = writing ? virtio_mmio_write(&mmio, offset, data, size, err)
                         : virtio_mmio_read(&mmio, offset, data, size, err);
    if (status >= 0 && offset >= VIRTIO_MMIO_CONFIG)
        require(!writing && offset - VIRTIO_MMIO_CONFIG + size <= VIRTIO_CONFIG_MAX &&
                memcmp(data, echo.device.config + (offset - VIRTIO_MMIO_CONFIG), size) == 0);
    else if (status >= 0)
        require(size == 4 && offset % 4 == 0);
    return status;
}

static void snapshot(void)
{
    const struct echo before = echo;
    struct virtio_mmio_state state;
    struct error err;

    virtio_mmio_save(&mmio, &state);
    memset(echo.device.queues, 0, sizeof(echo.device.queues));
    mmio.state = (struct virtio_mmio_state){0};
    require(virtio_mmio_restore(&mmio, &state, &err) == 0);
    for (unsigned i = 0; i < VIRTIO_QUEUES_MAX; i++)
        require(echo.device.queues[i].next == before.device.queues[i].next &&
                echo.device.queues[i].size == before.device.queues[i].size);
}

static int act(struct input *input, struct error *err)
{
    enum action action = take8(input) % ACTION_COUNT;

    if (action == WRITE_REGISTER) {
        uint64_t offset = take8(input);
        uint32_t value = take32(input);
        return virtio_mmio_write(&mmio, offset, &value, sizeof(value), err);
    }
    if (action == WRITE || action == READ)
        return access_window(input, action == WRITE, err);
    if (action == RUN)
        return virtio_mmio_run(&mmio, err);
    if (action == SNAPSHOT) {
        snapshot();
    } else {
        size_t address = take8(input);
        take_copy(input, ram + address, take8(input));
    }
    return 0;
}

/* A queue that runs on has not moved, and none starts once the device is live. */
static void check_step(const struct echo *before, bool was_live)
{
    require(echo_is_within(&echo, ram, RAM_SIZE));
    require(echo.runs == before->runs || (mmio.state.status & VIRTIO_CONFIG_S_DRIVER_OK));
    require(!(mmio.state.status & VIRTIO_CONFIG_S_FEATURES_OK) ||
            (mmio.state.driver_features & ~echo.device.features) == 1ULL << VIRTIO_F_VERSION_1);
    for (unsigned i = 0; i < ECHO_QUEUES; i++) {
        const struct virtio_queue *old = &before->device.queues[i];
        const struct virtio_queue *now = &echo.device.queues[i];

        if (now->size > 0 && (old->size > 0 || was_live))
            require(now->size == old->size && now->descriptors == old->descriptors &&
                    now->available == old->available && now->used == old->used);
    }
}

bool fuzz_one(struct input *input)
{
    struct error err = {0};

    memset(ram, 0, sizeof(ram));
    echo_init(&echo);
    mmio = (struct virtio_mmio){.device = &echo.device, .memory = &memory};
    while (input->size > 0) {
        const struct echo before = echo;
        bool was_live = mmio.state.status & VIRTIO_CONFIG_S_DRIVER_OK;
        int status = act(input, &err);

        check_step(&before, was_live);
        if (status < 0)
            return refused(&err, ERROR_GUEST_FAULT);
        require(status == 0 || echo.served > before.served);
    }
    return echo.served > 0;
}

void fuzz_seed(void)
{
    static const uint8_t writes[][2] = {
        {VIRTIO_MMIO_STATUS, 1},
        {VIRTIO_MMIO_STATUS, 3},
        {VIRTIO_MMIO_DEVICE_FEATURES_SEL, 1},
        {VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1},
        {VIRTIO_MMIO_DRIVER_FEATURES, 1},
        {VIRTIO_MMIO_STATUS, 11},
        {VIRTIO_MMIO_QUEUE_SEL, 0},
        {VIRTIO_MMIO_QUEUE_NUM, ECHO_QUEUE_SIZE},
        {VIRTIO_MMIO_QUEUE_DESC_HIGH, 0},
        {VIRTIO_MMIO_QUEUE_AVAIL_LOW, ECHO_AVAILABLE},
        {VIRTIO_MMIO_QUEUE_USED_LOW, ECHO_USED},
        {VIRTIO_MMIO_QUEUE_READY, 1},
        {VIRTIO_MMIO_STATUS, 15},
        {VIRTIO_MMIO_QUEUE_NOTIFY, 0},
        {VIRTIO_MMIO_INTERRUPT_ACK, 1},
    };

    for (int reading = 0; reading <= 1; reading++) {
        seed_bytes((uint8_t[]){SCRIBBLE, 0, ECHO_OFFER_SIZE}, 3);
        echo_seed_offer();
        for (size_t i = 0; i < ARRAY_LEN(writes); i++)
            seed_bytes((uint8_t[]){WRITE_REGISTER, writes[i][0], writes[i][1], 0, 0, 0}, 6);
        seed_bytes((uint8_t[]){SNAPSHOT, RUN}, 2);
        for (unsigned at = 0; reading && at <= VIRTIO_MMIO_CONFIG; at += 4)
            seed_bytes((uint8_t[]){READ, (uint8_t)at, (uint8_t)(at >> 8), 3}, 4);
        seed_end();
    }
}
