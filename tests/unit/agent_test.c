/* The agent's loop, in a child process and over socket pairs: what sessions rely on. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "guest-agent/agent.h"
#include "tests/unit/unit.h"
#include "vmm/base/json_list.h"

static struct error err;
static struct link links[2];
static pid_t agent_pid;

static int refuse_no_entropy(const struct hello *hello, struct error *failure)
{
    return hello->entropy[0] ? 0 : fail(failure, ERROR_GUEST_ERROR, "no entropy");
}

static int set_up(UNUSED void **state)
{
    int ends[2][2];
    struct agent agent;

    for (size_t i = 0; i < ARRAY_LEN(links); i++) {
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends[i]) < 0)
            return -1;
        links[i] = LINK_OVER(ends[i][0], FRAME_DATA_MAX);
        links[i].timeout_left = 60 * SECOND;
    }
    agent_pid = fork();
    if (agent_pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || agent_init(&agent, &err) < 0))
        _exit(1);
    for (size_t i = 0; i < ARRAY_LEN(links); i++) {
        close(ends[i][agent_pid != 0]);
        if (agent_pid == 0)
            agent_adopt(&agent, ends[i][1]);
    }
    if (agent_pid != 0)
        return agent_pid < 0 ? -1 : 0;
    agent.greet = refuse_no_entropy;
    while (agent_step(&agent, &err) == 0)
        continue;
    _exit(1);
}

/* The agent must still have been running. */
static int tear_down(UNUSED void **state)
{
    int status = 0;

    link_close(&links[0]);
    link_close(&links[1]);
    kill(agent_pid, SIGKILL);
    waitpid(agent_pid, &status, 0);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ? 0 : -1;
}

static void say(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size)
{
    link_put(link, type, id, data, size);
    assert_int_equal(link_flush(link, &err), 0);
}

static void start(uint32_t id, const char *script)
{
    SCOPED_JSON json_object *request = json_new_object();

    json_set(request, "command", json_new_text_array((const char *[]){"sh", "-c", script, NULL}));
    link_put_json(&links[0], FRAME_START, id, request);
}

/* Passes over other frames. */
static struct frame await(struct link *link, uint32_t type, uint32_t id)
{
    struct frame frame;

    do
        assert_int_equal(link_receive(link, &frame, &err), 0);
    while (frame.type != type || frame.id != id);
    return frame;
}

static int64_t await_exit(struct link *link, uint32_t id, const char *key)
{
    struct frame frame = await(link, FRAME_EXITED, id);
    SCOPED_JSON json_object *outcome = frame_json(&frame, &err);
    int64_t number = -1;

    assert_true(json_get_int(outcome, key, 0, 255, &number));
    return number;
}

static void greet(void)
{
    say(&links[0], FRAME_HELLO, 0, &(struct hello){PROTOCOL_VERSION, 0, {1}}, sizeof(struct hello));
    await(&links[0], FRAME_WELCOME, 0);
}

static void nothing_starts_without_a_greeting_that_worked(UNUSED void **state)
{
    const struct hello hellos[] = {{PROTOCOL_VERSION + 1, 0, {1}}, {PROTOCOL_VERSION, 0, {0}}};
    struct frame frame;

    for (uint32_t i = 0; i < ARRAY_LEN(hellos); i++) {
        say(&links[0], FRAME_HELLO, 0, &hellos[i], sizeof(hellos[i]));
        start(1, "true");
        for (uint32_t id = 0; id <= 1; id++) {
            assert_int_equal(link_receive(&links[0], &frame, &err), 0);
            assert_true(frame.type == FRAME_FAILED && frame.id == id);
        }
    }
}

static void stalled_streams_delay_nothing_else(UNUSED void **state)
{
    static const char unread[FRAME_DATA_MAX];
    const uint32_t terminate = SIGTERM;
    size_t received = 0;

    greet();
    start(1, "exec yes");
    for (size_t sent = 0; sent < STREAM_WINDOW; sent += sizeof(unread))
        say(&links[0], FRAME_STDIN, 1, unread, sizeof(unread));
    while (received < STREAM_WINDOW)
        received += await(&links[0], FRAME_STDOUT, 1).size;
    assert_int_equal(received, STREAM_WINDOW);

    start(2, "exit 5");
    assert_int_equal(await_exit(&links[0], 2, "exit_code"), 5);
    say(&links[0], FRAME_SIGNAL, 1, &terminate, sizeof(terminate));
    assert_int_equal(await_exit(&links[0], 1, "signal"), SIGTERM);

    /* What is left in the pipe comes only with credit. */
    say(&links[0], FRAME_CREDIT, 1, &(struct credit){FRAME_STDOUT, 3}, sizeof(struct credit));
    assert_int_equal(await(&links[0], FRAME_STDOUT, 1).size, 3);
}

static void a_process_outlives_its_connection(UNUSED void **state)
{
    greet();
    start(7, "read -r word; printf $word; exit 3");
    await(&links[0], FRAME_STARTED, 7);
    link_close(&links[0]);

    say(&links[1], FRAME_ATTACH, 7, NULL, 0);
    await(&links[1], FRAME_STARTED, 7);
    say(&links[1], FRAME_STDIN, 7, "again\n", 6);
    assert_memory_equal(await(&links[1], FRAME_STDOUT, 7).data, "again", 5);
    assert_int_equal(await_exit(&links[1], 7, "exit_code"), 3);
}

static void bad_requests_are_answered(UNUSED void **state)
{
    greet();
    say(&links[0], FRAME_START, 1, "[", 1);
    await(&links[0], FRAME_FAILED, 1);
    say(&links[0], FRAME_START, 2, "{\"command\":[1]}", 15);
    await(&links[0], FRAME_FAILED, 2);
    say(&links[0], FRAME_ATTACH, 3, NULL, 0);
    await(&links[0], FRAME_FAILED, 3);
    say(&links[0], 999, 0, NULL, 0);
    await(&links[0], FRAME_FAILED, 0);
    say(&links[0], FRAME_PING, 0, NULL, 0);
    await(&links[0], FRAME_PONG, 0);
}

#define WITH_AGENT(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_AGENT(nothing_starts_without_a_greeting_that_worked),
        WITH_AGENT(stalled_streams_delay_nothing_else),
        WITH_AGENT(a_process_outlives_its_connection),
        WITH_AGENT(bad_requests_are_answered),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
