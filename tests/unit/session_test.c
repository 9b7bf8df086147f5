/* A session against an agent that lies. The test plays the monitor and the agent. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/engine/internal.h"
#include "vmm/supervisor/session_file.h"
#include "vmm/supervisor/session_stream.h"

#define ENTRY(members)                                                                             \
    "{\"owner\":\"o\",\"group\":\"g\",\"mode\":33188,\"size\":1,\"nanoseconds\":0," members "}"

struct claim {
    uint32_t type;
    uint32_t id;
    const void *data;
    size_t size;
};
#define TEXT(type, id, text)                                                                       \
    {                                                                                              \
        type, id, text, sizeof(text) - 1                                                           \
    }

static const uint32_t pid = 42;
static const char zeros[FRAME_DATA_MAX];

static struct world {
    char log[32];
    struct vm vm;
    int monitor;
    struct link agent;
    struct link call;
    struct sandbox_result result;
    struct sandbox sandbox;
    struct session *session;
    pthread_t thread;
    int status;
    struct error failure;
} world;
static struct error err;

static struct link accept_link(void)
{
    struct message_fds fds = {0};
    char request[64];

    assert_true(message_receive(world.monitor, request, sizeof(request), &fds, 0) > 0);
    struct link link = LINK_OVER(fds.fds[0], FRAME_REQUEST_MAX);
    link.timeout_left = 60 * SECOND;
    return link;
}

/* The host may have stopped listening. */
static void say(struct link *link, const struct claim *claim)
{
    struct error ignored;

    if (link_put(link, claim->type, claim->id, claim->data, claim->size, &ignored) == 0)
        (void)!link_flush(link, &ignored);
}

static void *serve(UNUSED void *unused)
{
    world.status = session_serve(&world.sandbox, &world.failure);
    shutdown(world.sandbox.guest.control.fd, SHUT_RDWR);
    return NULL;
}

static void open_session(void)
{
    const struct guest_usage boast = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    int ends[2];

    world = (struct world){.log = "/tmp/mayfly-session-XXXXXX",
                           .vm = {.monitor = MONITOR_NONE,
                                  .emulator = CHILD_NONE,
                                  .start_kind = "snapshot",
                                  .boot_deadline = clock_now() + 60 * SECOND},
                           .call.fd = -1,
                           .session = session_new(600 * SECOND, &err)};
    close(mkstemp(world.log));
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    world.vm.monitor.control = ends[0];
    world.monitor = ends[1];
    sandbox_result_init(&world.result);
    world.sandbox = (struct sandbox){.request = {.audit_file = world.log,
                                                 .session = world.session,
                                                 .vm_size = {64 * MIB, 8 * MIB, 1},
                                                 .timeout = NO_DEADLINE},
                                     .result = &world.result,
                                     .audit = AUDIT_CONTEXT_NONE,
                                     .guest = GUEST_NONE,
                                     .vm = &world.vm};
    assert_int_equal(
        audit_context_join(&world.sandbox.audit, &world.sandbox.request, world.result.id, &err), 0);
    assert_int_equal(
        audit_context_record_request(&world.sandbox.audit, &world.sandbox.request, &err), 0);
    assert_int_equal(
        guest_open(&world.sandbox.guest, &world.vm, session_cancel_fd(world.session), &err), 0);
    world.agent = accept_link();
    say(&world.agent, &(struct claim){FRAME_WELCOME, 0, &(uint32_t){PROTOCOL_VERSION}, 4});
    say(&world.agent, &(struct claim){FRAME_USAGE, 0, &boast, sizeof(boast)});
    assert_int_equal(pthread_create(&world.thread, NULL, serve, NULL), 0);
    while (!session_is_open(world.session))
        usleep(1000);
}

/* Returns the code with which it failed, or "". */
static const char *await_end(void)
{
    pthread_join(world.thread, NULL);
    return world.status < 0 ? error_code_name(world.failure.code) : "";
}

static void clean_up(void)
{
    guest_close(&world.sandbox.guest);
    audit_context_close(&world.sandbox.audit);
    sandbox_result_free(&world.result);
    session_free(&world.session);
    link_close(&world.agent);
    link_close(&world.call);
    close(world.monitor);
    close(world.vm.monitor.control);
    unlink(world.log);
}

static void close_session(void)
{
    session_close(world.session, "killed");
    assert_string_equal(await_end(), "");
    clean_up();
}

static void *confirm_start(UNUSED void *unused)
{
    struct frame frame = {0};
    struct error ignored;

    while (link_receive(&world.agent, &frame, &ignored) == 0 && frame.type != FRAME_START)
        continue;
    say(&world.agent, &(struct claim){FRAME_STARTED, frame.id, &pid, sizeof(pid)});
    return NULL;
}

static struct session_listener *spawn(const char *note)
{
    const struct session_command command = {.argv = (const char *[]){"true", NULL}, .note = note};
    pthread_t agent;

    assert_int_equal(pthread_create(&agent, NULL, confirm_start, NULL), 0);
    struct session_listener *listener = session_spawn(world.session, &command, &err);
    pthread_join(agent, NULL);
    assert_non_null(listener);
    return listener;
}

static void a_lie_on_the_control_connection_ends_the_session(UNUSED void **state)
{
    const struct credit credit = {FRAME_STDIN, 1};
    const struct claim lies[] = {
        TEXT(FRAME_STDOUT, 2, "for a process that was never started"),
        TEXT(FRAME_EXITED, 1, "{\"exit_code\":256,\"oom_kills\":0}"),
        TEXT(FRAME_EXITED, 1, "["),
        TEXT(FRAME_ITEM, 1, "{}"),
        {FRAME_STARTED, 1, &pid, sizeof(pid)},
        {FRAME_CREDIT, 1, &credit, sizeof(credit)},
        {FRAME_USAGE, 0, zeros, 1},
        /* Five of these are more than the credit of a stream that nobody reads. */
        {FRAME_STDOUT, 1, zeros, sizeof(zeros)},
    };

    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        SCOPED_BUFFER struct buffer output = {0};
        int news;

        open_session();
        struct session_listener *listener = spawn(NULL);
        for (size_t n = 0; n < (lies[i].size == sizeof(zeros) ? 5 : 1); n++)
            say(&world.agent, &lies[i]);
        assert_string_equal(await_end(), "guest_protocol");
        while ((news = session_listener_next(listener, &output, -1, NO_DEADLINE, &err)) > 0)
            assert_int_equal(news, NEWS_STDOUT);
        assert_int_equal(err.code, ERROR_SESSION_ENDED);
        assert_true(output.size <= STREAM_WINDOW);
        session_listener_close(&listener);
        clean_up();
    }
}

static void the_end_waits_for_output_from_before_the_exit(UNUSED void **state)
{
    SCOPED_BUFFER struct buffer output = {0};

    open_session();
    struct session_listener *listener = spawn(NULL);
    say(&world.agent, &(struct claim)TEXT(FRAME_EXITED, 1,
                                          "{\"exit_code\":3,\"oom_kills\":0,\"stdout_left\":4}"));
    assert_int_equal(session_listener_next(listener, &output, -1, clock_now() + SECOND / 2, &err),
                     NEWS_NONE);
    say(&world.agent, &(struct claim)TEXT(FRAME_STDOUT, 1, "late"));
    assert_int_equal(session_listener_next(listener, &output, -1, NO_DEADLINE, &err), NEWS_STDOUT);
    assert_int_equal(session_listener_next(listener, &output, -1, NO_DEADLINE, &err), NEWS_ENDED);
    assert_string_equal(output.data, "late");
    assert_int_equal(session_listener_report(listener).exit_code, 3);
    session_listener_close(&listener);
    close_session();
}

static void the_commands_of_a_session_share_its_limits(UNUSED void **state)
{
    static char note[SESSION_NOTES_MAX / 2 + 1];
    const struct session_command one_more = {.argv = (const char *[]){"true", NULL}, .note = "1"};
    size_t kept = 0;

    open_session();
    memset(note, '1', sizeof(note) - 1);
    for (size_t i = 0; i < 2; i++)
        session_listener_close(&(struct session_listener *){spawn(note)});
    assert_null(session_spawn(world.session, &one_more, &err));
    assert_int_equal(err.code, ERROR_OVERLOADED);

    pthread_mutex_lock(&world.session->lock);
    for (struct session_process *each = world.session->processes; each; each = each->next) {
        for (size_t i = 0; i < ARRAY_LEN(each->digests); i++) {
            struct stream_digest *digest = &each->digests[i];
            digest->keeps_text = true;
            while (digest->size < SESSION_TEXT_MAX / 5)
                session_hash_stream(world.session, digest, zeros, sizeof(zeros));
            kept += digest->text.size;
        }
    }
    for (struct session_process *each = world.session->processes; each; each = each->next)
        each->finished = true; /* so that all that text is not written to the log */
    pthread_mutex_unlock(&world.session->lock);
    assert_int_equal(kept, SESSION_TEXT_MAX);
    close_session();
}

static void usage_is_cut_to_the_size_of_the_vm(UNUSED void **state)
{
    static struct session_sample samples[SESSION_SAMPLES_MAX];

    open_session();
    assert_int_equal(session_samples(world.session, samples), 1);
    assert_int_equal(samples[0].usage.memory, 64 * MIB);
    assert_int_equal(samples[0].usage.disk, 8 * MIB);
    close_session();
}

static struct session_file *answered(const char *call, const struct claim *answer)
{
    struct session_file *file = session_file_open(world.session, call, "x", NULL, NULL, &err);

    assert_non_null(file);
    link_close(&world.call);
    world.call = accept_link();
    say(&world.call, answer);
    say(&world.call, &(struct claim){.type = FRAME_DONE});
    return file;
}

static void a_lie_about_a_file_fails_only_that_call(UNUSED void **state)
{
    const struct claim lies[] = {
        TEXT(FRAME_ITEM, 0, "{}"),
        TEXT(FRAME_ITEM, 0, ENTRY("\"seconds\":0,\"path\":7")),
        TEXT(FRAME_ITEM, 0, ENTRY("\"seconds\":0,\"path\":\"a\\u0000b\"")),
        TEXT(FRAME_ITEM, 0, ENTRY("\"seconds\":0,\"path\":\"/a\",\"size\":-1")),
        TEXT(FRAME_ITEM, 0, ENTRY("\"seconds\":0,\"path\":\"/a\",\"nanoseconds\":1000000000")),
        TEXT(FRAME_DATA, 0, "data"),
        {.type = FRAME_DONE},
    };
    struct session_entry entry;

    open_session();
    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        SCOPED_SESSION_FILE struct session_file *file = answered("stat", &lies[i]);
        assert_int_equal(session_file_finish(file, &entry, &err), -1);
        assert_int_equal(err.code, ERROR_GUEST_PROTOCOL);
    }
    struct session_file *file = answered(
        "stat", &(struct claim)TEXT(FRAME_FAILED, 0, "{\"code\":\"denied\",\"message\":\"m\"}"));
    assert_int_equal(session_file_finish(file, &entry, &err), -1);
    assert_int_equal(err.code, ERROR_GUEST_ERROR);
    session_file_close(&file);
    close_session();
}

static void an_entry_is_made_safe_to_pass_on(UNUSED void **state)
{
    struct session_entry entry;

    open_session();
    struct session_file *file = answered(
        "stat", &(struct claim)TEXT(FRAME_ITEM, 0,
                                    ENTRY("\"seconds\":9000000000000000000,\"path\":\"/\xff\","
                                          "\"metadata\":{\"\xff\":\"\xfe\",\"n\":[1]}")));
    assert_int_equal(session_file_finish(file, &entry, &err), 0);
    assert_string_equal(entry.path, "/\ufffd");
    assert_int_equal(entry.seconds, 253402300799);
    assert_string_equal(json_format(entry.metadata, false, NULL), "{\"\ufffd\":\"\ufffd\"}");
    session_file_close(&file);
    close_session();
}

static void a_guest_that_swallows_an_upload_is_given_no_more_than_fits(UNUSED void **state)
{
    struct frame frame;
    size_t sent = 0;

    open_session();
    struct session_file *file = session_file_open(world.session, "write", "x", NULL, NULL, &err);
    SCOPED_LINK struct link link = accept_link();
    for (struct error own; session_file_write(file, zeros, 64 * KIB, &err) == 0; sent += 64 * KIB) {
        while (link_receive(&link, &frame, &own) == 0 && frame.type != FRAME_DATA)
            continue;
    }
    assert_int_equal(err.code, ERROR_DISK_FULL);
    assert_int_equal(sent, 64 * MIB);
    session_file_close(&file);
    close_session();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lie_on_the_control_connection_ends_the_session),
        cmocka_unit_test(the_end_waits_for_output_from_before_the_exit),
        cmocka_unit_test(the_commands_of_a_session_share_its_limits),
        cmocka_unit_test(usage_is_cut_to_the_size_of_the_vm),
        cmocka_unit_test(a_lie_about_a_file_fails_only_that_call),
        cmocka_unit_test(an_entry_is_made_safe_to_pass_on),
        cmocka_unit_test(a_guest_that_swallows_an_upload_is_given_no_more_than_fits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
