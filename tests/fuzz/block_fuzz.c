/* Block requests, cut into descriptors in any way, against a disk that is an array. */
#include <linux/virtio_blk.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "tests/unit/driver.h"
#include "virtio/block.h"
#include "vmm/base/fd.h"

#define DISK_SIZE (9 * 4 * KIB) /* its bitmap needs a second byte */
#define REQUEST DRIVER_BUFFERS
#define ANSWER DRIVER_REGION_SIZE
#define HEADER_SIZE sizeof(struct virtio_blk_outhdr)
#define UNTOUCHED 0xee

enum disk_kind {
    READ_ONLY,
    PLAIN,
    OVERLAID,
    KIND_COUNT
};

struct __attribute__((packed)) request {
    struct virtio_blk_outhdr header;
    uint16_t sizes[2]; /* of the readable bytes and the writable ones */
    uint16_t cuts[2];  /* where each is split between two descriptors */
    uint8_t content;
};

static struct driver driver;
static uint8_t noise[UINT16_MAX + UINT8_MAX];
static uint8_t model[DISK_SIZE];
static int base;
static int overlay;

void fuzz_set_up(void)
{
    for (uint32_t i = 0; i < sizeof(noise); i++)
        noise[i] = (uint8_t)((uint64_t)i * i / 251);
    base = memory_file();
    overlay = memory_file();
    driver_attach(&driver, NULL);
}

static int submit(const struct request *request)
{
    struct driver_buffer buffers[4];

    for (unsigned side = 0; side < 2; side++) {
        uint64_t address = side ? ANSWER : REQUEST;
        uint32_t cut = MIN(request->cuts[side], request->sizes[side]);

        buffers[2 * side] = (struct driver_buffer){address, cut, side};
        buffers[2 * side + 1] =
            (struct driver_buffer){address + cut, request->sizes[side] - cut, side};
    }
    memcpy(driver_at(&driver, REQUEST), request, HEADER_SIZE);
    memcpy(driver_at(&driver, REQUEST + HEADER_SIZE), noise + request->content, request->sizes[0]);
    memset(driver_at(&driver, ANSWER), UNTOUCHED, request->sizes[1] + 1U);
    driver_offer(&driver, 0, buffers, ARRAY_LEN(buffers));
    return driver_notify(&driver, 0);
}

static void check_answer(const struct request *request, enum disk_kind kind)
{
    const uint8_t *answer = driver_at(&driver, ANSWER);
    uint8_t status = answer[request->sizes[1] - 1];
    bool reading = request->header.type == VIRTIO_BLK_T_IN;
    size_t size = reading ? request->sizes[1] - 1U : request->sizes[0] - HEADER_SIZE;
    unsigned __int128 offset = (unsigned __int128)request->header.sector * 512;
    struct vring_used_elem used;

    require(driver_take_used(&driver, 0, &used) && answer[request->sizes[1]] == UNTOUCHED);
    if (!reading && request->header.type != VIRTIO_BLK_T_OUT) {
        require(status == VIRTIO_BLK_S_UNSUPP && used.len == 1);
    } else if (offset + size > DISK_SIZE || (offset | size) % VIRTIO_BLOCK_SIZE ||
               (!reading && kind == READ_ONLY)) {
        require(status == VIRTIO_BLK_S_IOERR && used.len == 1);
    } else if (reading) {
        require(status == VIRTIO_BLK_S_OK && used.len == size + 1);
        require(memcmp(answer, model + offset, size) == 0);
    } else {
        require(status == VIRTIO_BLK_S_OK && used.len == 1);
        memcpy(model + offset, noise + request->content, size);
    }
}

static void check_files(enum disk_kind kind)
{
    static uint8_t stored[DISK_SIZE];

    require(lseek(base, 0, SEEK_END) == DISK_SIZE &&
            lseek(overlay, 0, SEEK_END) <= (off_t)DISK_SIZE);
    require(fd_read_at(base, stored, DISK_SIZE, 0) == 0);
    require(memcmp(stored, kind == PLAIN ? model : noise, DISK_SIZE) == 0);
}

bool fuzz_one(struct input *input)
{
    enum disk_kind kind = take8(input) % KIND_COUNT;
    const int targets[] = {[READ_ONLY] = -1, [PLAIN] = base, [OVERLAID] = overlay};
    SCOPED(virtio_block_destroy) struct virtio_block block;
    bool accepted = true;

    memcpy(model, noise, DISK_SIZE);
    fill_file(base, model, DISK_SIZE);
    fill_file(overlay, "", 0);
    require(virtio_block_init(&block, DISK_SIZE + 100, base, targets[kind], &driver.err) == 0);
    driver.mmio.device = &block.device;
    driver_start(&driver);
    while (accepted && input->size > 0) {
        struct request request;

        take_copy(input, &request, sizeof(request));
        accepted = submit(&request) >= 0 || refused(&driver.err, ERROR_GUEST_FAULT);
        require(accepted == (request.sizes[0] >= HEADER_SIZE && request.sizes[1] > 0));
        if (accepted)
            check_answer(&request, kind);
    }
    check_files(kind);
    return accepted;
}

void fuzz_seed(void)
{
    const struct request requests[] = {
        {{VIRTIO_BLK_T_OUT, 0, 8}, {HEADER_SIZE + 8192, 1}, {HEADER_SIZE, 0}, 1},
        {{VIRTIO_BLK_T_OUT, 0, 64}, {HEADER_SIZE + 4096, 1}, {7, 0}, 2},
        {{VIRTIO_BLK_T_IN, 0, 0}, {HEADER_SIZE, DISK_SIZE + 1}, {0, 5000}, 0},
    };

    for (enum disk_kind kind = 0; kind < KIND_COUNT; kind++) {
        seed_number(kind, 1);
        seed_bytes(requests, sizeof(requests));
        seed_end();
    }
}
