/* How keys share the server: the rule, and the queue for memory. Sizes here are plain numbers. */
#include <poll.h>
#include <sys/eventfd.h>

#include "tests/unit/unit.h"
#include "vmm/base/fd.h"
#include "vmm/server/capacity.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/pacing.h"

#define LONG_WAIT (3600 * SECOND)

static const struct tenant a = {.id = "a"};
static const struct tenant b = {.id = "b"};
static const struct tenant c = {.id = "c"};
static struct error err;
static int cancelled; /* a descriptor that is readable */

static void configure(bool several_keys, uint64_t memory, size_t queue, int64_t timeout)
{
    assert_int_equal(capacity_usage().running + capacity_usage().queued, 0);
    host_memory_configure(memory, 4, 0);
    capacity_configure(queue, timeout, 0);
    share_configure(RESOURCE_AUDIT, 1);
    share_tick(several_keys);
}

static struct reservation *enter(const struct tenant *tenant, uint64_t memory)
{
    struct reservation *reservation = capacity_enter(tenant, memory, &err);

    assert_non_null(reservation);
    return reservation;
}

static bool is_granted(struct reservation *reservation)
{
    return capacity_await(reservation, cancelled, &err) == 0;
}

/* Takes all that the key may, one at a time. Returns how much that was. */
static uint64_t take_all(const struct tenant *tenant, enum resource resource)
{
    while (share_take(account_of(tenant), resource, 1, &err) == 0)
        continue;
    return share_held(account_of(tenant), resource);
}

static void a_key_takes_three_quarters_of_what_the_others_leave(void **state UNUSED)
{
    share_configure(RESOURCE_CONNECTIONS, 64);
    share_tick(true);
    assert_int_equal(take_all(&a, RESOURCE_CONNECTIONS), 48);
    assert_int_equal(err.code, ERROR_QUOTA_EXCEEDED);
    assert_contains(err.message, "--max-connections 64");
    assert_int_equal(take_all(&b, RESOURCE_CONNECTIONS), 12);
    assert_int_equal(take_all(&c, RESOURCE_CONNECTIONS), 3);

    /* What the first key gives back is now shared, so it cannot have all of it again. */
    share_charge(account_of(&a), RESOURCE_CONNECTIONS, -48);
    assert_int_equal(take_all(&a, RESOURCE_CONNECTIONS), 36);
}

static void an_only_key_takes_everything_but_the_keyless_do_not(void **state UNUSED)
{
    share_configure(RESOURCE_REQUEST_MEMORY, 64);
    share_tick(false);
    assert_int_equal(take_all(NULL, RESOURCE_REQUEST_MEMORY), 48);
    assert_int_equal(take_all(&a, RESOURCE_REQUEST_MEMORY), 16);
    assert_int_equal(err.code, ERROR_OVERLOADED);
}

static void a_charge_after_the_fact_stops_only_its_own_key(void **state UNUSED)
{
    share_configure(RESOURCE_LOG, 64);
    share_tick(true);
    for (int i = 0; i < 1000; i++)
        share_charge(account_of(&a), RESOURCE_LOG, 1);
    share_charge(account_of(&b), RESOURCE_LOG, 1000);
    assert_int_equal(take_all(&a, RESOURCE_LOG), 1000);
    assert_int_equal(take_all(&b, RESOURCE_LOG), 1000);
    assert_int_equal(take_all(&c, RESOURCE_LOG), 12);

    share_charge(account_of(&a), RESOURCE_LOG, -1000);
    assert_int_equal(take_all(&c, RESOURCE_LOG), 48);
}

static void a_key_that_fills_memory_and_queue_leaves_room_in_both(void **state UNUSED)
{
    struct reservation *flood[13] = {0};

    configure(true, 8, 8, LONG_WAIT);
    for (size_t i = 0; i < ARRAY_LEN(flood); i++)
        flood[i] = capacity_enter(&a, 1, &err);
    assert_null(flood[12]);
    assert_contains(err.message, "--queue 8");
    assert_int_equal(capacity_usage().running, 6);
    assert_int_equal(capacity_usage().queued, 6);

    SCOPED_RESERVATION struct reservation *first = enter(&b, 1);
    SCOPED_RESERVATION struct reservation *second = enter(&b, 1);
    assert_true(is_granted(first));
    assert_false(is_granted(second));
    /* It came last, but its key has the least. */
    capacity_leave(&flood[0]);
    assert_true(is_granted(second));
    assert_false(is_granted(flood[6]));
    for (size_t i = 0; i < ARRAY_LEN(flood); i++)
        capacity_leave(&flood[i]);
}

static void check_passing(const struct tenant *of_large, const struct tenant *of_small)
{
    SCOPED_RESERVATION struct reservation *old = enter(&a, 4);
    SCOPED_RESERVATION struct reservation *large = enter(of_large, 8);
    SCOPED_RESERVATION struct reservation *passing = enter(of_small, 1);
    assert_false(is_granted(large));
    assert_true(is_granted(passing));

    /* Now only one that passed it is in its way, so no more pass. */
    capacity_leave(&old);
    SCOPED_RESERVATION struct reservation *held = enter(of_small, 1);
    assert_false(is_granted(held));
    capacity_leave(&passing);
    assert_true(is_granted(large));
    capacity_leave(&large);
    assert_true(is_granted(held));
}

static void small_requests_pass_a_large_one_and_do_not_starve_it(void **state UNUSED)
{
    configure(false, 8, 8, LONG_WAIT);
    check_passing(&a, &a);
    configure(true, 8, 8, LONG_WAIT);
    check_passing(&b, &b);
    check_passing(&b, &c);
}

static void a_session_that_passed_does_not_stop_the_queue_for_good(void **state UNUSED)
{
    configure(true, 8, 8, 0);
    SCOPED_RESERVATION struct reservation *old = enter(&a, 4);
    SCOPED_RESERVATION struct reservation *large = enter(&b, 8);
    SCOPED_RESERVATION struct reservation *session = enter(&c, 1);
    capacity_leave(&old);
    poll(NULL, 0, 1);
    SCOPED_RESERVATION struct reservation *small = enter(&a, 1);
    assert_true(is_granted(small));
    assert_false(is_granted(large));
}

static void a_request_beyond_its_keys_share_holds_nobody_back(void **state UNUSED)
{
    configure(true, 16, 8, LONG_WAIT);
    SCOPED_RESERVATION struct reservation *own = enter(&a, 1);
    SCOPED_RESERVATION struct reservation *greedy = enter(&a, 13);
    SCOPED_RESERVATION struct reservation *first = enter(&b, 4);
    SCOPED_RESERVATION struct reservation *second = enter(&b, 4);
    assert_false(is_granted(greedy));
    assert_true(is_granted(first) && is_granted(second));
}

static void idle_vms_count_as_what_they_use_up_to_the_overcommit(void **state UNUSED)
{
    struct reservation *idle[13];

    configure(true, 8, 8, LONG_WAIT);
    for (size_t i = 0; i < ARRAY_LEN(idle); i++) {
        idle[i] = enter(&a, 2);
        capacity_set_unused("a", capacity_usage().memory);
    }
    assert_int_equal(capacity_usage().running, 12);
    capacity_set_unused("a", 0);
    SCOPED_RESERVATION struct reservation *late = enter(&b, 1);
    assert_false(is_granted(late));
    capacity_set_unused("a", 20);
    assert_true(is_granted(late));
    capacity_set_unused("a", 0);
    for (size_t i = 0; i < ARRAY_LEN(idle); i++)
        capacity_leave(&idle[i]);
}

static void a_call_that_awaits_approval_holds_no_memory(void **state UNUSED)
{
    configure(false, 8, 1, LONG_WAIT);
    SCOPED_RESERVATION struct reservation *asking = enter(&a, 6);
    SCOPED_RESERVATION struct reservation *next = enter(&a, 6);
    capacity_await_approval(asking);
    assert_true(is_granted(next));
    assert_false(is_granted(asking));
    capacity_leave(&next);
    assert_true(is_granted(asking));
    assert_int_equal(capacity_usage().queued + capacity_usage().awaiting_approval, 0);
}

static void a_promised_run_outlasts_the_timeout_and_the_queues_limit(void **state UNUSED)
{
    configure(false, 8, 1, 0);
    SCOPED_RESERVATION struct reservation *running = enter(&a, 8);
    SCOPED_RESERVATION struct reservation *waiting = enter(&a, 8);
    assert_false(is_granted(waiting));
    assert_int_equal(err.code, ERROR_OVERLOADED);
    capacity_promise(waiting);
    assert_false(is_granted(waiting));
    assert_int_equal(err.code, ERROR_INTERRUPTED);

    SCOPED_RESERVATION struct reservation *stored = capacity_readmit(&a, 8);
    assert_false(is_granted(stored));
    assert_int_equal(err.code, ERROR_INTERRUPTED);
    SCOPED_RESERVATION struct reservation *too_large = capacity_readmit(&a, 9);
    assert_false(is_granted(too_large));
    assert_int_equal(err.code, ERROR_BAD_REQUEST);
}

static void a_refusal_spends_none_of_the_rate(void **state UNUSED)
{
    const struct tenant slow = {.id = "slow", .quotas.per_minute = 1};

    configure(false, 8, 0, 0);
    SCOPED_RESERVATION struct reservation *other = enter(&a, 8);
    assert_null(capacity_enter(&slow, 1, &err));
    capacity_leave(&other);
    SCOPED_RESERVATION struct reservation *refunded = enter(&slow, 1);
    assert_null(capacity_enter(&slow, 1, &err));
    capacity_refund(refunded);
    capacity_refund(refunded);
    SCOPED_RESERVATION struct reservation *spent = enter(&slow, 1);
    assert_null(capacity_enter(&slow, 1, &err));
    assert_contains(err.message, "1 a minute");
}

static void a_key_waits_only_for_its_own_starts(void **state UNUSED)
{
    struct reservation *flood[4];

    configure(true, 64, 0, 0);
    share_configure(RESOURCE_STARTS, 4);
    for (size_t i = 0; i < ARRAY_LEN(flood); i++) {
        flood[i] = enter(&a, 1);
        assert_int_equal(capacity_await_turn(flood[i], cancelled, &err), i < 3 ? 0 : -1);
    }
    SCOPED_RESERVATION struct reservation *second = enter(&b, 1);
    SCOPED_RESERVATION struct reservation *third = enter(&c, 1);
    assert_int_equal(capacity_await_turn(second, cancelled, &err), 0);
    assert_int_equal(capacity_await_turn(third, cancelled, &err), 0);
    capacity_end_turn(second);
    capacity_leave(&third);
    capacity_end_turn(flood[0]);
    assert_int_equal(capacity_await_turn(flood[3], cancelled, &err), 0);
    for (size_t i = 0; i < ARRAY_LEN(flood); i++)
        capacity_leave(&flood[i]);
    assert_int_equal(share_held(account_of(&a), RESOURCE_STARTS), 0);
}

static void cpu_time_is_paced_only_while_another_key_is_active(void **state UNUSED)
{
    struct account *busy = account_of(&a);

    share_tick(true);
    assert_int_equal(pacing_begin(busy, cancelled, &err), 0);
    assert_int_equal(busy->cpu_paid_until, 0);
    assert_int_equal(pacing_begin(account_of(&b), cancelled, &err), 0);
    const int64_t before = clock_now();
    assert_int_equal(pacing_begin(busy, cancelled, &err), 0);
    assert_true(busy->cpu_paid_until > before);

    /* However much it owes, a key waits, and is refused only if many of its requests do. */
    busy->cpu_paid_until += LONG_WAIT;
    assert_int_equal(pacing_begin(busy, cancelled, &err), -1);
    assert_int_equal(err.code, ERROR_CLIENT_GONE);
    share_charge(busy, RESOURCE_CPU, 100);
    assert_int_equal(pacing_begin(busy, cancelled, &err), -1);
    assert_contains(err.message, "CPU time");
    assert_int_equal(pacing_begin(account_of(&b), -1, &err), 0);
}

/* Three keys keep the queue full of requests of any size, and VMs end in the order they began. */
static void under_any_load_memory_is_never_exceeded_and_nothing_starves(void **state UNUSED)
{
    const struct tenant *const keys[] = {&a, &b, &c};
    struct reservation *clients[24] = {0};
    size_t asked_at[ARRAY_LEN(clients)] = {0};
    size_t ends_at[ARRAY_LEN(clients)] = {0};
    uint64_t random = 1;

    configure(true, 16, 1000, LONG_WAIT);
    for (size_t now = 1; now < 5000; now++) {
        for (size_t i = 0; i < ARRAY_LEN(clients); i++) {
            if (!clients[i] || ends_at[i] == now) {
                const uint64_t size = 1 + next_random(&random) % (i < ARRAY_LEN(keys) ? 16 : 3);
                capacity_leave(&clients[i]);
                clients[i] = enter(keys[i % ARRAY_LEN(keys)], size);
                asked_at[i] = now;
                ends_at[i] = 0;
            }
            if (!ends_at[i] && is_granted(clients[i]))
                ends_at[i] = now + 1 + next_random(&random) % 5;
            assert_in_range(now - asked_at[i], 0, 200);
            assert_in_range(capacity_usage().memory, 1, 16);
        }
    }
    for (size_t i = 0; i < ARRAY_LEN(clients); i++)
        capacity_leave(&clients[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_takes_three_quarters_of_what_the_others_leave),
        cmocka_unit_test(an_only_key_takes_everything_but_the_keyless_do_not),
        cmocka_unit_test(a_charge_after_the_fact_stops_only_its_own_key),
        cmocka_unit_test(a_key_that_fills_memory_and_queue_leaves_room_in_both),
        cmocka_unit_test(small_requests_pass_a_large_one_and_do_not_starve_it),
        cmocka_unit_test(a_session_that_passed_does_not_stop_the_queue_for_good),
        cmocka_unit_test(a_request_beyond_its_keys_share_holds_nobody_back),
        cmocka_unit_test(idle_vms_count_as_what_they_use_up_to_the_overcommit),
        cmocka_unit_test(a_call_that_awaits_approval_holds_no_memory),
        cmocka_unit_test(a_promised_run_outlasts_the_timeout_and_the_queues_limit),
        cmocka_unit_test(a_refusal_spends_none_of_the_rate),
        cmocka_unit_test(a_key_waits_only_for_its_own_starts),
        cmocka_unit_test(cpu_time_is_paced_only_while_another_key_is_active),
        cmocka_unit_test(under_any_load_memory_is_never_exceeded_and_nothing_starves),
    };
    SCOPED_FD int readable = eventfd(1, EFD_CLOEXEC);

    cancelled = readable;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
