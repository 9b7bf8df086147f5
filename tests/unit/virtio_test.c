/* The translator, the queue and the MMIO transport, under a device that echoes each chain. */
#include "tests/unit/unit.h"

#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>

#include "tests/unit/driver.h"

static struct driver driver;
static struct virtio_device echo;
static bool refill; /* offers another chain while each is served, as a second vCPU could */

static const struct driver_buffer one_byte = {DRIVER_BUFFERS, 1, false};

static int process(struct virtio_device *device, struct error *err)
{
    struct virtio_queue *queue = &device->queues[0];
    struct virtio_chain chain;
    char bytes[64];

    while (!virtio_queue_is_empty(queue)) {
        if (virtio_queue_peek(queue, &chain, err) < 0)
            return -1;
        size_t size = MIN(chain.readable.size, sizeof(bytes));
        bool echoed = virtio_span_read(chain.readable, 0, bytes, size) &&
                      virtio_span_write(chain.writable, 0, bytes, size);
        virtio_queue_complete(queue, &chain, echoed ? size : 0);
        if (refill)
            driver_offer(&driver, 0, &one_byte, 1);
    }
    return 0;
}

static const struct virtio_device_ops ops = {.id = 42, .queue_count = 1, .process = process};

static int set_up(UNUSED void **state)
{
    echo = (struct virtio_device){.ops = &ops, .config = {1, 2, 3, 4}};
    refill = false;
    driver_attach(&driver, &echo);
    driver_start(&driver);
    return 0;
}

static int tear_down(UNUSED void **state)
{
    driver_detach(&driver);
    return 0;
}

static void *translate(uint64_t address, uint64_t size)
{
    return guest_memory_at(&driver.memory, (struct guest_address){address}, size);
}

static struct vring_desc *offer_one(void)
{
    return &driver.queues[0].ring.desc[driver_offer(&driver, 0, &one_byte, 1)];
}

static void a_range_must_lie_in_one_region(UNUSED void **state)
{
    assert_ptr_equal(translate(DRIVER_REGION_SIZE - 1, 1),
                     driver_at(&driver, DRIVER_REGION_SIZE - 1));
    assert_ptr_equal(translate(DRIVER_REGION_SIZE, DRIVER_REGION_SIZE),
                     driver.memory.regions[1].host);
    assert_null(translate(DRIVER_REGION_SIZE - 1, 2));
    assert_null(translate(2 * DRIVER_REGION_SIZE, 0));
    assert_null(translate(1, UINT64_MAX));
    assert_null(translate(UINT64_MAX, 2));
}

static void bytes_cross_descriptors_and_regions(UNUSED void **state)
{
    const struct driver_buffer buffers[] = {
        {DRIVER_BUFFERS, 2, false},      {DRIVER_BUFFERS + 8, 0, false},
        {DRIVER_REGION_SIZE, 3, false},  {DRIVER_BUFFERS + 100, 1, true},
        {DRIVER_BUFFERS + 101, 9, true},
    };
    struct vring_used_elem used;

    memcpy(driver_at(&driver, DRIVER_BUFFERS), "he", 3);
    memcpy(driver_at(&driver, DRIVER_REGION_SIZE), "llo", 4);
    uint16_t head = driver_offer(&driver, 0, buffers, ARRAY_LEN(buffers));
    assert_int_equal(driver_notify(&driver, 0), 1);
    assert_true(driver_take_used(&driver, 0, &used));
    assert_int_equal(used.id, head);
    assert_int_equal(used.len, 5);
    assert_string_equal(driver_at(&driver, DRIVER_BUFFERS + 100), "hello");
}

static void indices_wrap(UNUSED void **state)
{
    struct vring_used_elem used = {0};

    for (unsigned i = 0; i < 70000; i++) {
        uint16_t head = driver_offer(&driver, 0, &one_byte, 1);
        assert_true(driver_notify(&driver, 0) >= 0 && driver_take_used(&driver, 0, &used));
        assert_int_equal(used.id, head);
    }
}

static void a_head_offered_twice_completes_twice_in_turn(UNUSED void **state)
{
    struct vring_avail *available = driver.queues[0].ring.avail;
    uint16_t head = driver_offer(&driver, 0, &one_byte, 1);
    struct vring_used_elem used;

    available->ring[available->idx++] = head;
    assert_int_equal(driver_notify(&driver, 0), 1);
    for (int i = 0; i < 2; i++) {
        assert_true(driver_take_used(&driver, 0, &used));
        assert_int_equal(used.id, head);
    }
    assert_false(driver_take_used(&driver, 0, &used));
}

static void one_notification_does_bounded_work(UNUSED void **state)
{
    refill = true;
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 1);
    assert_int_equal(driver.queues[0].ring.used->idx, 1);
}

static void interrupts_are_raised_only_when_wanted(UNUSED void **state)
{
    assert_int_equal(driver_notify(&driver, 0), 0);
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 1);
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 0);
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_INTERRUPT_STATUS), 1);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_INTERRUPT_ACK, 1), 0);
    driver.queues[0].ring.avail->flags = VRING_AVAIL_F_NO_INTERRUPT;
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 0);
    driver.queues[0].ring.avail->flags = 0;
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 1);
}

static void a_looping_chain_is_refused(UNUSED void **state)
{
    *offer_one() = (struct vring_desc){DRIVER_BUFFERS, 0, VRING_DESC_F_NEXT, 0};
    assert_fault(&driver, driver_notify(&driver, 0), "too long");
}

static void a_bad_head_is_refused(UNUSED void **state)
{
    offer_one();
    driver.queues[0].ring.avail->ring[0] = DRIVER_QUEUE_SIZE;
    assert_fault(&driver, driver_notify(&driver, 0), "out of range");
}

static void a_bad_link_is_refused(UNUSED void **state)
{
    *offer_one() = (struct vring_desc){DRIVER_BUFFERS, 1, VRING_DESC_F_NEXT, DRIVER_QUEUE_SIZE};
    assert_fault(&driver, driver_notify(&driver, 0), "out of range");
}

static void a_buffer_across_regions_is_refused(UNUSED void **state)
{
    *offer_one() = (struct vring_desc){DRIVER_REGION_SIZE - 1, 2, 0, 0};
    assert_fault(&driver, driver_notify(&driver, 0), "outside memory");
}

static void an_indirect_descriptor_is_refused(UNUSED void **state)
{
    offer_one()->flags = VRING_DESC_F_INDIRECT;
    assert_fault(&driver, driver_notify(&driver, 0), "indirect");
}

static void readable_after_writable_is_refused(UNUSED void **state)
{
    const struct driver_buffer buffers[] = {{DRIVER_BUFFERS, 1, true}, one_byte};

    driver_offer(&driver, 0, buffers, 2);
    assert_fault(&driver, driver_notify(&driver, 0), "follows a writable");
}

static void a_chain_of_too_many_bytes_is_refused(UNUSED void **state)
{
    const struct driver_buffer huge = {DRIVER_REGION_SIZE, UINT32_MAX, false};
    const struct driver_buffer buffers[] = {one_byte, huge};

    driver.memory.regions[1].size = 8 * GIB; /* never touched */
    driver_offer(&driver, 0, buffers, 2);
    assert_fault(&driver, driver_notify(&driver, 0), "too many bytes");
}

static void an_index_that_runs_ahead_is_refused(UNUSED void **state)
{
    driver.queues[0].ring.avail->idx = DRIVER_QUEUE_SIZE + 1;
    assert_fault(&driver, driver_notify(&driver, 0), "more chains");
}

static void a_bad_layout_is_refused(UNUSED void **state)
{
    static const uint32_t writes[][2] = {
        {VIRTIO_MMIO_QUEUE_NUM, 0},
        {VIRTIO_MMIO_QUEUE_NUM, 12},
        {VIRTIO_MMIO_QUEUE_NUM, 2 * VIRTIO_QUEUE_SIZE_MAX},
        {VIRTIO_MMIO_QUEUE_NUM, 0x10010},
        {VIRTIO_MMIO_QUEUE_DESC_LOW, 0x1008},
        {VIRTIO_MMIO_QUEUE_DESC_HIGH, 1},
        {VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x1401},
        {VIRTIO_MMIO_QUEUE_USED_LOW, DRIVER_REGION_SIZE - 8},
    };

    for (size_t i = 0; i < ARRAY_LEN(writes); i++) {
        driver_negotiate(&driver);
        assert_int_equal(driver_set_up_queue(&driver, 0), 0);
        assert_int_equal(driver_write(&driver, writes[i][0], writes[i][1]), 0);
        assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_QUEUE_READY, 1), "a virtqueue");
    }
}

static void a_live_queue_cannot_be_changed(UNUSED void **state)
{
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_QUEUE_NUM, 256), "in use");
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_QUEUE_USED_LOW, 0), "in use");
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_DRIVER_FEATURES, 1), "out of turn");
}

static void a_missing_queue_cannot_be_named(UNUSED void **state)
{
    assert_fault(&driver, driver_notify(&driver, 1), "does not exist");
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_QUEUE_SEL, 0x10000), 0);
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_QUEUE_NUM_MAX), 0);
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_QUEUE_READY), 0);
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_QUEUE_READY, 0), "does not exist");
}

static void initialisation_has_one_order(UNUSED void **state)
{
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_STATUS, 3), "out of order");
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_STATUS, 0), 0);
    assert_fault(&driver, driver_write(&driver, VIRTIO_MMIO_STATUS, 15), "out of order");

    /* A feature that was not offered leaves FEATURES_OK clear. */
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_STATUS, 1), 0);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_STATUS, 3), 0);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1), 0);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_DRIVER_FEATURES, 3), 0);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_STATUS, 11), 0);
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_STATUS), 3);
}

static void accesses_have_exact_widths(UNUSED void **state)
{
    struct virtio_mmio *mmio = &driver.mmio;
    struct error *err = &driver.err;
    uint64_t data = 0;

    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_DEVICE_ID), 42);
    assert_int_equal(virtio_mmio_read(mmio, VIRTIO_MMIO_CONFIG + 2, &data, 2, err), 0);
    assert_int_equal(data, 0x0403);
    assert_fault(&driver, virtio_mmio_read(mmio, 0, &data, 8, err), "width");
    assert_fault(&driver, virtio_mmio_write(mmio, VIRTIO_MMIO_STATUS, &data, 1, err), "width");
    assert_fault(&driver, virtio_mmio_read(mmio, VIRTIO_MMIO_CONFIG + 22, &data, 4, err),
                 "outside");
    assert_fault(&driver, virtio_mmio_read(mmio, VIRTIO_MMIO_CONFIG + 24, &data, 1, err),
                 "outside");
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_CONFIG, 0), -1);
}

static void a_restored_transport_carries_on(UNUSED void **state)
{
    struct virtio_mmio_state saved;

    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 1);
    virtio_mmio_save(&driver.mmio, &saved);
    assert_int_equal(driver_write(&driver, VIRTIO_MMIO_STATUS, 0), 0);
    assert_int_equal(virtio_mmio_restore(&driver.mmio, &saved, &driver.err), 0);
    offer_one();
    assert_int_equal(driver_notify(&driver, 0), 0);
    assert_int_equal(driver.queues[0].ring.used->idx, 2);

    saved.queues[0].layout.used.value = 2 * DRIVER_REGION_SIZE;
    assert_fault(&driver, virtio_mmio_restore(&driver.mmio, &saved, &driver.err), "outside memory");
}

/* The sanitizers judge memory safety; this judges that every refusal is the guest's fault. */
static void scribbled_rings_are_served_or_refused(UNUSED void **state)
{
    uint64_t seed = 1;
    unsigned served = 0;

    for (unsigned round = 0; round < 5000; round++) {
        driver_start(&driver);
        for (unsigned i = 0; i < 4; i++)
            offer_one()->flags = (uint16_t)(next_random(&seed) % 4);
        uint8_t *rings = driver_at(&driver, 0x1000);
        rings[next_random(&seed) % 64] = (uint8_t)next_random(&seed);
        rings[0x400 + next_random(&seed) % 32] = (uint8_t)next_random(&seed);
        if (driver_notify(&driver, 0) < 0)
            assert_int_equal(driver.err.code, ERROR_GUEST_FAULT);
        else
            served++;
    }
    assert_in_range(served, 100, 4900);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_range_must_lie_in_one_region),
        TEST(bytes_cross_descriptors_and_regions),
        TEST(indices_wrap),
        TEST(a_head_offered_twice_completes_twice_in_turn),
        TEST(one_notification_does_bounded_work),
        TEST(interrupts_are_raised_only_when_wanted),
        TEST(a_looping_chain_is_refused),
        TEST(a_bad_head_is_refused),
        TEST(a_bad_link_is_refused),
        TEST(a_buffer_across_regions_is_refused),
        TEST(an_indirect_descriptor_is_refused),
        TEST(readable_after_writable_is_refused),
        TEST(a_chain_of_too_many_bytes_is_refused),
        TEST(an_index_that_runs_ahead_is_refused),
        TEST(a_bad_layout_is_refused),
        TEST(a_live_queue_cannot_be_changed),
        TEST(a_missing_queue_cannot_be_named),
        TEST(initialisation_has_one_order),
        TEST(accesses_have_exact_widths),
        TEST(a_restored_transport_carries_on),
        TEST(scribbled_rings_are_served_or_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
