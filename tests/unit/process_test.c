/* The host's side of a process, against a scripted guest that lies, floods or goes silent. */
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/process.h"

#define EXIT_0 "{\"exit_code\":0,\"oom_kills\":0}"

static struct error err;
static struct link script; /* only its queue is used */
static struct process_spec spec;
static struct process_outcome outcome;

static int set_up(UNUSED void **state)
{
    spec = (struct process_spec){
        .io = PROCESS_IO_NONE, .timeout = NO_DEADLINE, .silence_max = 50 * MILLISECOND};
    spec.io.max_output = 4;
    return 0;
}

static int tear_down(UNUSED void **state)
{
    process_outcome_free(&outcome);
    return 0;
}

static void claim(uint32_t type, const char *text)
{
    assert_int_equal(link_put(&script, type, 1, text, strlen(text), &err), 0);
}

static void claim_start(void)
{
    assert_int_equal(link_put(&script, FRAME_STARTED, 1, &(uint32_t){7}, sizeof(uint32_t), &err),
                     0);
}

/* The guest says all of its script at once, and then nothing. Returns the error's code, or "". */
static const char *follow(void)
{
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    SCOPED_LINK struct link link = LINK_OVER(ends[0], FRAME_DATA_MAX);
    link.in = script.out;
    script.out = (struct fifo){0};
    process_outcome_free(&outcome);
    outcome = (struct process_outcome){0};
    int status = process_follow(&link, &spec, &outcome, &err);
    close(ends[1]);
    return status < 0 ? error_code_name(err.code) : "";
}

static void input_from_memory_is_sent_whole(UNUSED void **state)
{
    struct frame frame;
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    SCOPED_LINK struct link host = LINK_OVER(ends[0], FRAME_DATA_MAX);
    SCOPED_LINK struct link guest = LINK_OVER(ends[1], FRAME_DATA_MAX);
    spec.io.input_data = "abc";
    spec.io.input_size = 3;
    spec.timeout = MILLISECOND;
    outcome = (struct process_outcome){0};
    assert_int_equal(process_follow(&host, &spec, &outcome, &err), 0);
    assert_true(link_receive(&guest, &frame, &err) == 0 && frame.type == FRAME_STDIN);
    assert_true(frame.size == 3 && !memcmp(frame.data, "abc", 3));
    assert_true(link_receive(&guest, &frame, &err) == 0 && frame.size == 0);
}

/* Input that is queued but unanswered must not stand in for the question. */
static void a_quiet_guest_is_pinged_while_input_trickles(UNUSED void **state)
{
    struct itimerspec steady = {{0, MILLISECOND / 10}, {0, 1}};
    SCOPED_FD int trickle = timerfd_create(CLOCK_MONOTONIC, 0);
    struct frame frame;
    int ends[2];

    assert_int_equal(timerfd_settime(trickle, 0, &steady, NULL), 0);
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t guest_pid = fork();
    SCOPED_LINK struct link link = LINK_OVER(ends[guest_pid == 0], FRAME_DATA_MAX);
    close(ends[guest_pid != 0]);
    while (guest_pid == 0) {
        if (link_receive(&link, &frame, &err) < 0)
            _exit(1);
        if (frame.type == FRAME_PING)
            _exit(0);
    }
    spec.io.input = trickle;
    spec.silence_max = 20 * SECOND;
    outcome = (struct process_outcome){0};
    assert_int_equal(process_follow(&link, &spec, &outcome, &err), -1);
    link_close(&link);
    int status = -1;
    waitpid(guest_pid, &status, 0);
    assert_int_equal(status, 0);
}

static void output_may_follow_the_exit(UNUSED void **state)
{
    claim_start();
    claim(FRAME_EXITED, EXIT_0);
    claim(FRAME_STDOUT, "longer");
    claim(FRAME_STDOUT, "");
    claim(FRAME_STDERR, "");
    assert_string_equal(follow(), "");
    assert_string_equal(outcome.outputs[0].bytes.data, "long");
    assert_true(outcome.outputs[0].truncated && !outcome.outputs[1].truncated);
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
    assert_int_equal(link_put(&script, FRAME_STDOUT, 1, data, sizeof(data), &err), 0);
    assert_string_equal(follow(), "guest_protocol");
    assert_contains(err.message, "too large");

    claim_start();
    for (size_t sent = 0; sent <= STREAM_WINDOW; sent += FRAME_DATA_MAX)
        assert_int_equal(link_put(&script, FRAME_STDOUT, 1, data, FRAME_DATA_MAX, &err), 0);
    assert_string_equal(follow(), "guest_protocol");
    assert_contains(err.message, "without credit");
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

    spec.timeout = MILLISECOND;
    assert_string_equal(follow(), "");
    assert_int_equal(outcome.limit, LIMIT_TIMEOUT);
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
