/* A run, from its client to a scripted guest that lies, floods or goes silent. */
#include "tests/unit/simulation/fixture.h"
#include "tests/unit/unit.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/result.h"

#define EXIT_0 "{\"exit_code\":0,\"oom_kills\":0}"

static struct error err;
static struct link script; /* only its queue is used */
static struct process_io io;
static int64_t timeout;
static struct sandbox_result result;
static struct buffer input; /* what the guest got, with a '$' for the end */

static int set_up(UNUSED void **state)
{
    fixture_reset_home();
    io = PROCESS_IO_NONE;
    io.max_output = 4;
    timeout = NO_DEADLINE;
    return 0;
}

static int tear_down(UNUSED void **state)
{
    sandbox_result_free(&result);
    result = (struct sandbox_result){0};
    buffer_free(&input);
    return 0;
}

static void claim(uint32_t type, const char *text)
{
    link_put(&script, type, 1, text, strlen(text));
}

static void claim_start(void)
{
    link_put(&script, FRAME_STARTED, 1, &(uint32_t){7}, sizeof(uint32_t));
}

/* Says all of the script as soon as the command comes, and then only listens. */
static void be_agent(void)
{
    struct link *agent = &fixture.agent;
    struct error ignored;
    struct frame frame;

    while (link_receive(agent, &frame, &ignored) == 0) {
        if (frame.type == FRAME_START) {
            fifo_free(&agent->out);
            agent->out = script.out;
            script.out = (struct fifo){0};
        }
        if (frame.type == FRAME_STDIN)
            buffer_append(&input, frame.size ? frame.data : "$", MAX(frame.size, 1));
    }
}

/* Returns the error's code, or "". */
static const char *follow(void)
{
    json_object *spec = fixture_spec(false);

    tear_down(NULL);
    json_set_int(spec, "timeout", timeout);
    assert_true(fixture_open(spec, NULL));
    scheduler_start(be_agent);
    int status =
        process_start(&fixture.client, fixture_json("{'command':['x']}"), &io, NULL, &result, &err);
    if (status == 0)
        status = process_follow(&result, &err);
    fixture_close();
    return status < 0 ? error_code_name(err.code) : "";
}

static void input_from_memory_is_sent_whole(UNUSED void **state)
{
    io.input_data = "abc";
    io.input_size = 3;
    timeout = MILLISECOND;
    claim_start();
    assert_string_equal(follow(), "");
    assert_string_equal(input.data, "abc$");
}

/* Input that is queued but unanswered must not stand in for the question. */
static void a_quiet_guest_is_pinged_while_input_trickles(UNUSED void **state)
{
    assert_true(fixture_open(fixture_spec(false), NULL));
    SCOPED_LINK struct link exec = fixture_dial("exec", "{'command':['x'],'input':true}");
    fixture_confirm_start();
    SCOPED_LINK struct link trickle = fixture_dial("input", "{'process':1}");
    for (size_t i = 0; i < 20; i++) {
        fixture_say(&trickle, FRAME_STDIN, 0, "x", 1);
        scheduler_run(100 * MILLISECOND);
    }
    assert_int_equal(fixture_next(&fixture.agent).type, FRAME_STDIN);
    assert_int_equal(fixture_find(&fixture.agent, FRAME_PING).type, FRAME_PING);
    fixture_close();
}

static void output_may_follow_the_exit(UNUSED void **state)
{
    claim_start();
    claim(FRAME_EXITED, EXIT_0);
    claim(FRAME_STDOUT, "longer");
    claim(FRAME_STDOUT, "");
    claim(FRAME_STDERR, "");
    assert_string_equal(follow(), "");
    assert_string_equal(result.process.outputs[0].bytes.data, "long");
    assert_true(result.process.outputs[0].truncated && !result.process.outputs[1].truncated);
}

static void illegal_frames_end_the_task(UNUSED void **state)
{
    static const struct {
        uint32_t type;
        const char *text;
    } frames[] = {
        {FRAME_STARTED, ""},
        {FRAME_ENTRY, "x"},
        {FRAME_STDERR, "after its end"},
        {FRAME_CREDIT, "short"},
        {FRAME_CREDIT, "8 bytes!"},
        {FRAME_EXITED, "not JSON"},
        {FRAME_EXITED, "{\"exit_code\":256,\"oom_kills\":0}"},
        {FRAME_EXITED, "{\"signal\":0,\"oom_kills\":0}"},
        {FRAME_FAILED, "{\"code\":\"command_not_found\",\"message\":\"too late\"}"},
    };

    for (size_t i = 0; i < ARRAY_LEN(frames); i++) {
        claim_start();
        claim(FRAME_STDERR, "");
        claim(frames[i].type, frames[i].text);
        assert_string_equal(follow(), "guest_protocol");
    }
}

static void floods_end_the_task(UNUSED void **state)
{
    static const char data[FRAME_DATA_MAX + 1];

    claim_start();
    link_put(&script, FRAME_STDOUT, 1, data, sizeof(data));
    assert_string_equal(follow(), "guest_protocol");
    assert_contains(err.message, "too large");

    /* This client reads nothing, so the guest earns no credit. */
    assert_true(fixture_open(fixture_spec(false), NULL));
    SCOPED_LINK struct link exec = fixture_dial("exec", "{'command':['x']}");
    fixture_confirm_start();
    for (size_t sent = 0; sent <= STREAM_WINDOW; sent += FRAME_DATA_MAX)
        fixture_say(&fixture.agent, FRAME_STDOUT, 1, data, FRAME_DATA_MAX);
    assert_int_equal(fixture.supervisor.failure.code, ERROR_GUEST_PROTOCOL);
    assert_contains(fixture.supervisor.failure.message, "without credit");
    fixture_close();
}

static void a_guest_cannot_choose_a_code_or_steer_a_terminal(UNUSED void **state)
{
    claim(FRAME_FAILED, "{\"code\":\"interrupted\",\"message\":\"a\\u001b[2J\\nb\"}");
    assert_string_equal(follow(), "guest_error");
    assert_string_equal(err.message, "a?[2J?b");
}

static void silence_ends_the_task(UNUSED void **state)
{
    claim_start();
    claim(FRAME_EXITED, EXIT_0);
    assert_string_equal(follow(), "guest_unresponsive");

    assert_string_equal(follow(), "guest_unresponsive");

    timeout = MILLISECOND;
    claim_start();
    assert_string_equal(follow(), "");
    assert_int_equal(result.process.limit, LIMIT_TIMEOUT);
}

static void bytes_become_valid_text_and_base64(UNUSED void **state)
{
    const char *const encoded[] = {"/w==", "//8=", "////", "/////w=="};

    for (size_t size = 1; size <= ARRAY_LEN(encoded); size++) {
        SCOPED_JSON json_object *object = json_new_object();
        json_set_bytes(object, "out", "\xff\xff\xff\xff", size);
        assert_string_equal(json_get_text(object, "out_base64"), encoded[size - 1]);
        assert_int_equal(strlen(json_get_text(object, "out")), 3 * size);
    }
    for (size_t size = 0; size <= 5; size++)
        assert_int_equal(text_whole_size("a\xf0\x9f\x98\x80", size), size == 5 ? 5 : MIN(size, 1));
}

#define SCRIPTED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(input_from_memory_is_sent_whole),
        SCRIPTED(a_quiet_guest_is_pinged_while_input_trickles),
        SCRIPTED(output_may_follow_the_exit),
        SCRIPTED(illegal_frames_end_the_task),
        SCRIPTED(floods_end_the_task),
        SCRIPTED(a_guest_cannot_choose_a_code_or_steer_a_terminal),
        SCRIPTED(silence_ends_the_task),
        cmocka_unit_test(bytes_become_valid_text_and_base64),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
