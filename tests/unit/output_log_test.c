/* A session's log of output, as its clients see it. Each byte that the agent sends is a function of
 * its position, so a reader can tell just which ones it missed. */
#include "tests/unit/simulation/fixture.h"
#include "tests/unit/unit.h"

/* Follows the stdout of process 1. */
struct reader {
    struct link link;
    uint64_t position;
    uint64_t missed;
};

static uint64_t written;
static struct error err;

static char byte_at(uint64_t position)
{
    return (char)(position % 251);
}

static void write_output(size_t size)
{
    static char data[FRAME_DATA_MAX];

    for (size_t part; size > 0; size -= part) {
        part = MIN(size, sizeof(data));
        for (size_t i = 0; i < part; i++)
            data[i] = byte_at(written++);
        fixture_say(&fixture.agent, FRAME_STDOUT, 1, data, part);
    }
    assert_true(fixture.supervisor.log.cost <= OUTPUT_LOG_MAX);
    assert_null(fixture.supervisor.reason);
}

static struct reader open_reader(const char *op, const char *request)
{
    struct reader reader = {.link = fixture_dial(op, request)};

    assert_int_equal(fixture_next(&reader.link).type, FRAME_DONE);
    return reader;
}

/* Reads all that has come. Returns the type of the frame that ended it, or 0. */
static uint32_t read_output(struct reader *reader)
{
    for (;;) {
        const struct frame frame = fixture_next(&reader->link);
        uint64_t gap = 0;

        if (frame.type != FRAME_STDOUT && frame.type != FRAME_HOLE)
            return frame.type;
        if (frame.type == FRAME_HOLE)
            assert_true(frame_copy(&frame, &gap, sizeof(gap), &err) == 0 && gap > 0);
        reader->position += gap;
        reader->missed += gap;
        for (size_t i = 0; frame.type == FRAME_STDOUT && i < frame.size; i++)
            check(frame.data[i] == byte_at(reader->position++));
    }
}

/* Returns how many bytes a new reader is told that it has missed. */
static uint64_t read_whole(const char *op)
{
    struct reader reader = open_reader(op, "{'process':1}");

    assert_int_equal(read_output(&reader), !strcmp(op, "logs") ? FRAME_END : 0);
    assert_int_equal(reader.position, written);
    link_close(&reader.link);
    scheduler_run(0);
    return reader.missed;
}

static void start_detached(void)
{
    SCOPED_LINK struct link exec = fixture_dial("exec", "{'command':['x'],'detach':true}");

    fixture_confirm_start();
}

static int set_up(UNUSED void **state)
{
    written = 0;
    fixture_reset_home();
    assert_true(fixture_open(fixture_spec(true), NULL));
    start_detached();
    return 0;
}

static int tear_down(UNUSED void **state)
{
    fixture_close();
    return 0;
}

static void pause_and_resume(void)
{
    SCOPED_LINK struct link client = fixture_dial("pause", "{}");

    fixture_find(&fixture.agent, FRAME_DETACH);
    fixture_say(&fixture.agent, FRAME_DETACH, 0, NULL, 0);
    SCOPED_LINK struct link writer = fixture_accept_writer();
    const struct frame frame = fixture_next(&writer);
    SCOPED_JSON json_object *request = control_read_request(&frame, &err);
    fixture_say(&writer, FRAME_DONE, 0, "{}", 2);
    assert_int_equal(fixture_next(&client).type, FRAME_DONE);
    fixture_close();

    fixture_reset_home();
    assert_true(fixture_open(fixture_spec(true), json_copy(spec_part(request, "saved"))));
    assert_int_equal(fixture_next(&fixture.agent).type, FRAME_ATTACH);
    fixture_say(&fixture.agent, FRAME_STARTED, 1, &(uint32_t){FIXTURE_PID}, sizeof(uint32_t));
}

static void the_oldest_output_makes_way_and_is_counted(UNUSED void **state)
{
    write_output(OUTPUT_LOG_MAX - FRAME_DATA_MAX);
    assert_int_equal(read_whole("logs"), 0);
    write_output(5 * FRAME_DATA_MAX);
    assert_int_equal(read_whole("logs"), 5 * FRAME_DATA_MAX);
    assert_int_equal(read_whole("attach"), 5 * FRAME_DATA_MAX);
}

static void only_the_first_to_attach_gets_a_replay_and_only_of_its_command(UNUSED void **state)
{
    start_detached();
    write_output(10);
    fixture_say(&fixture.agent, FRAME_STDERR, 2, "other", 5);
    write_output(10);
    assert_int_equal(read_whole("attach"), 0);

    write_output(10);
    struct reader second = open_reader("attach", "{'process':1}");
    second.position = 20;
    assert_int_equal(read_output(&second), 0);
    assert_true(second.position == 30 && second.missed == 0);
    link_close(&second.link);
}

static void small_writes_are_charged_for_their_bookkeeping(UNUSED void **state)
{
    const struct output_log *log = &fixture.supervisor.log;

    for (uint32_t i = 0; i < 40000; i++)
        output_log_add(&fixture.supervisor, 1, FRAME_STDOUT + i % 2, "x", 1);
    assert_true(log->start > 0);
    assert_true((log->end - log->start) * sizeof(struct output_chunk) <= OUTPUT_LOG_MAX);
}

static void a_slow_follower_holds_up_nothing_and_is_told_what_it_missed(UNUSED void **state)
{
    struct reader follower = open_reader("logs", "{'follow':true}");

    write_output(2 * OUTPUT_LOG_MAX);
    assert_true(fifo_size(&fixture.supervisor.connections->link.out) <= 3 * FRAME_DATA_MAX);
    assert_int_equal(read_output(&follower), 0);
    assert_true(follower.position == written && follower.missed > 0);

    write_output(2 * MIB);
    SCOPED_LINK struct link kill = fixture_dial("kill", "{'reason':'killed'}");
    assert_int_equal(read_output(&follower), FRAME_END);
    assert_int_equal(follower.position, written);
    link_close(&follower.link);
}

static void a_pause_keeps_the_log_and_what_was_delivered(UNUSED void **state)
{
    write_output(OUTPUT_LOG_MAX + MIB);
    const uint64_t missed = read_whole("logs");
    pause_and_resume();
    assert_int_equal(read_whole("logs"), missed);
    assert_int_equal(read_whole("attach"), missed);
    pause_and_resume();
    assert_int_equal(read_whole("logs"), missed);

    struct reader late = open_reader("attach", "{'process':1}");
    assert_true(read_output(&late) == 0 && late.position == 0);
    link_close(&late.link);
}

static void every_reader_can_account_for_every_byte(UNUSED void **state)
{
    struct reader follower = open_reader("logs", "{'follow':true}");
    uint64_t attached_up_to = 0;
    uint64_t seed = 1;

    for (size_t i = 0; i < 400; i++) {
        const uint64_t choice = next_random(&seed) % 128;

        write_output(1 + next_random(&seed) % (UINT64_C(1) << next_random(&seed) % 21));
        if (choice < 2) {
            assert_true(read_output(&follower) == 0 && follower.position == written);
        } else if (choice < 4) {
            assert_true(written - read_whole("logs") >= MIN(written, OUTPUT_LOG_MAX * 7 / 8));
        } else if (choice < 7) {
            struct reader reader = open_reader("attach", "{'process':1}");
            reader.position = attached_up_to;
            assert_true(read_output(&reader) == 0 && reader.position == written);
            attached_up_to = written;
            link_close(&reader.link);
            scheduler_run(0);
        }
    }
    assert_true(follower.missed > 0 && attached_up_to > 0);
    link_close(&follower.link);
}

/* It would earn the guest credit, for output that then piles up in the supervisor. */
static void credit_for_output_that_was_never_read_does_not_count(UNUSED void **state)
{
    const struct credit credit = {FRAME_STDOUT, FRAME_DATA_MAX};
    const struct agent_output *output = &fixture.supervisor.commands->agent.outputs[0];
    struct reader reader = open_reader("attach", "{'process':1}");

    while (output->owed < STREAM_WINDOW) {
        write_output(FRAME_DATA_MAX);
        fixture_say(&reader.link, FRAME_CREDIT, 0, &credit, sizeof(credit));
        assert_true(written < 20 * MIB);
    }
    assert_true(read_output(&reader) == 0 && reader.position == written);
    assert_int_equal(output->owed, 0);
    link_close(&reader.link);
}

#define IN_SESSION(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_SESSION(the_oldest_output_makes_way_and_is_counted),
        IN_SESSION(only_the_first_to_attach_gets_a_replay_and_only_of_its_command),
        IN_SESSION(small_writes_are_charged_for_their_bookkeeping),
        IN_SESSION(a_slow_follower_holds_up_nothing_and_is_told_what_it_missed),
        IN_SESSION(a_pause_keeps_the_log_and_what_was_delivered),
        IN_SESSION(every_reader_can_account_for_every_byte),
        IN_SESSION(credit_for_output_that_was_never_read_does_not_count),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
