/* Which key loses a sandbox under pressure, and when the disk and memory count as short. */
#include "tests/unit/unit.h"

#include "vmm/server/host_disk.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/pressure.h"

#define KEY(name, total, largest)                                                                  \
    {                                                                                              \
        name, name, total, largest, "sandbox"                                                      \
    }

static const char *loser(const struct holding *keys, size_t count, uint64_t limit)
{
    uint64_t share;
    const struct holding *chosen = pressure_choose(keys, count, limit, &share);

    return chosen ? chosen->key_name : "nobody";
}

static void many_small_sandboxes_lose_to_one_large_one(UNUSED void **state)
{
    const struct holding keys[] = {KEY("one", 400, 400), KEY("many", 700, 7), KEY("idle", 0, 0)};
    uint64_t share;

    assert_string_equal(loser(keys, ARRAY_LEN(keys), 1100), "nobody");
    assert_ptr_equal(pressure_choose(keys, ARRAY_LEN(keys), 1000, &share), &keys[1]);
    assert_int_equal(share, 600);
}

static void snapshots_of_one_key_cost_no_other_its_share(UNUSED void **state)
{
    const struct holding within[] = {KEY("saver", 900, 0), KEY("other", 490, 490)};
    const struct holding over[] = {KEY("saver", 900, 0), KEY("other", 510, 9)};

    assert_string_equal(loser(within, ARRAY_LEN(within), 1000), "nobody");
    assert_string_equal(loser(over, ARRAY_LEN(over), 1000), "other");
}

static void keys_that_hold_little_take_little_of_the_shares(UNUSED void **state)
{
    struct holding keys[102] = {KEY("saver", 900, 0), KEY("other", 400, 400)};

    for (size_t i = 2; i < ARRAY_LEN(keys); i++)
        keys[i] = (struct holding)KEY("tiny", 1, 0);
    assert_string_equal(loser(keys, ARRAY_LEN(keys), 1000), "nobody");
}

/* room.h refuses a writer that would leave less than a quarter of what it holds, or 1 GiB. */
static void the_disk_is_short_before_a_writer_within_its_share_is_refused(UNUSED void **state)
{
    for (uint64_t all = 16 * MIB; all <= 16384 * GIB; all *= 2) {
        const uint64_t spare = MIN(all / 2 / 4, GIB);
        const uint64_t with_slack = spare + 2 * host_disk_slack(spare, all - spare);

        assert_true(host_disk_is_short(with_slack, all - with_slack));
        assert_false(host_disk_is_short(2 * spare, all - 2 * spare));
    }
}

static void a_vm_counts_between_the_floor_and_its_size(UNUSED void **state)
{
    host_memory_configure(UINT64_MAX / 2, 4, 128 * MIB);
    assert_int_equal(host_memory_promise_max(), UINT64_MAX);
    assert_int_equal(host_memory_count(GIB, MIB), 128 * MIB);
    assert_int_equal(host_memory_count(GIB, 300 * MIB), 300 * MIB);
    assert_int_equal(host_memory_count(GIB, 2 * GIB), GIB);
    assert_int_equal(host_memory_count(64 * MIB, MIB), 64 * MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_small_sandboxes_lose_to_one_large_one),
        cmocka_unit_test(snapshots_of_one_key_cost_no_other_its_share),
        cmocka_unit_test(keys_that_hold_little_take_little_of_the_shares),
        cmocka_unit_test(the_disk_is_short_before_a_writer_within_its_share_is_refused),
        cmocka_unit_test(a_vm_counts_between_the_floor_and_its_size),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
