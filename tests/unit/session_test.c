/* A session against an agent that lies, and clients that misbehave. */
#include "tests/unit/simulation/fixture.h"
#include "tests/unit/unit.h"

#define ENTRY(members)                                                                             \
    "{\"owner\":\"o\",\"group\":\"g\",\"mode\":33188,\"size\":1,\"nanoseconds\":0," members "}"
#define TRUE_COMMAND "{'command':['true']}"

struct claim {
    uint32_t type;
    uint32_t id;
    const void *data;
    size_t size;
};
#define TEXT(type, id, text) ((struct claim){type, id, text, sizeof(text) - 1})

static const uint32_t pid = FIXTURE_PID;
static const char zeros[FRAME_DATA_MAX];
static struct error err;

static void say(struct link *link, struct claim claim)
{
    fixture_say(link, claim.type, claim.id, claim.data, claim.size);
}

static int open_session(UNUSED void **state)
{
    fixture_reset_home();
    return fixture_open(fixture_spec(true), NULL) ? 0 : -1;
}

static int close_session(UNUSED void **state)
{
    const bool survived = !fixture.supervisor.reason;

    fixture_close();
    return survived ? 0 : -1;
}

static struct link spawn(const char *request)
{
    struct link link = fixture_dial("exec", request);

    fixture_confirm_start();
    assert_int_equal(fixture_next(&link).type, FRAME_DONE);
    return link;
}

/* Reads to the end of a connection, and returns the code of its failure. */
static enum error_code failure_of(struct link *link)
{
    struct frame frame;

    while (control_receive(link, &frame, &err) == 0)
        continue;
    return err.code;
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
        {FRAME_USAGE, 0, zeros, sizeof(struct guest_usage)},
        {.type = FRAME_DETACH},
        /* Five of these are more than the credit of a stream that nobody reads. */
        {FRAME_STDOUT, 1, zeros, sizeof(zeros)},
    };

    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        struct frame frame;
        size_t output = 0;

        assert_int_equal(open_session(NULL), 0);
        SCOPED_LINK struct link exec = spawn(TRUE_COMMAND);
        for (size_t n = 0; n < (lies[i].size == sizeof(zeros) ? 5 : 1); n++)
            say(&fixture.agent, lies[i]);
        assert_int_equal(fixture.supervisor.failure.code, ERROR_GUEST_PROTOCOL);
        for (; control_receive(&exec, &frame, &err) == 0; output += frame.size)
            assert_int_equal(frame.type, FRAME_STDOUT);
        assert_int_equal(err.code, ERROR_SESSION_ENDED);
        assert_contains(err.message, "broke the protocol");
        assert_true(output <= STREAM_WINDOW);
        fixture_close();
    }
}

static void a_silent_guest_ends_the_session_on_record(UNUSED void **state)
{
    static const char *const events[] = {"command", "exit", "close", "result", "teardown"};

    assert_int_equal(open_session(NULL), 0);
    SCOPED_LINK struct link exec = spawn(TRUE_COMMAND);
    scheduler_run(GUEST_ANSWER_TIMEOUT);
    assert_null(fixture.supervisor.reason);
    assert_int_equal(failure_of(&exec), ERROR_SESSION_ENDED);
    assert_int_equal(fixture.supervisor.failure.code, ERROR_GUEST_UNRESPONSIVE);
    assert_int_equal(store_refresh(&fixture.entry, &err), -1);
    assert_false(fixture.entry.crashed);
    fixture_close();

    SCOPED_JSON json_object *log = fixture_read_log();
    assert_int_equal(json_length(log), ARRAY_LEN(events));
    for (size_t i = 0; i < ARRAY_LEN(events); i++)
        assert_string_equal(json_get_text(json_object_array_get_idx(log, i), "event"), events[i]);
}

static void the_end_waits_for_output_from_before_the_exit(UNUSED void **state)
{
    SCOPED_LINK struct link exec = spawn(TRUE_COMMAND);
    struct frame frame;

    say(&fixture.agent,
        TEXT(FRAME_EXITED, 1, "{\"exit_code\":3,\"oom_kills\":0,\"stdout_left\":4}"));
    scheduler_run(10 * SECOND);
    assert_int_equal(fixture_next(&exec).type, 0);
    say(&fixture.agent, TEXT(FRAME_STDOUT, 1, "late"));
    frame = fixture_next(&exec);
    assert_true(frame.type == FRAME_STDOUT && frame.size == 4 && !memcmp(frame.data, "late", 4));
    assert_true(control_receive(&exec, &frame, &err) == 0 && frame.type == FRAME_EXITED);
    SCOPED_JSON json_object *exit = frame_json(&frame, &err);
    assert_int_equal(spec_number(exit, "exit_code"), 3);
}

static void a_client_that_speaks_as_its_command_fails_is_still_told_why(UNUSED void **state)
{
    static const char refusal[] = "{\"code\":\"command_not_found\",\"message\":\"m\"}";
    const struct terminal_size size = {24, 80};
    SCOPED_LINK struct link exec = fixture_dial("exec", TRUE_COMMAND);

    link_put(&exec, FRAME_RESIZE, 0, &size, sizeof(size));
    control_send_queued(&exec);
    say(&fixture.agent, TEXT(FRAME_FAILED, 1, refusal));
    assert_int_equal(failure_of(&exec), ERROR_COMMAND_NOT_FOUND);
}

static void input_that_waited_for_a_full_queue_goes_as_soon_as_it_has_drained(UNUSED void **state)
{
    SCOPED_LINK struct link exec = spawn("{'command':['cat'],'input':true}");
    SCOPED_LINK struct link input = fixture_dial("input", "{'process':1}");
    const size_t sizes[] = {100 * KIB, 100 * KIB, 100 * KIB, 100 * KIB, 0};

    for (size_t i = 0; i < ARRAY_LEN(sizes); i++)
        fixture_say(&input, FRAME_STDIN, 0, zeros, sizes[i]);
    for (size_t i = 0; i < ARRAY_LEN(sizes); i++) {
        const struct frame frame = fixture_next(&fixture.agent);
        assert_true(frame.type == FRAME_STDIN && frame.size == sizes[i]);
    }
}

static void a_writer_hears_at_once_that_a_detached_command_has_ended(UNUSED void **state)
{
    SCOPED_LINK struct link exec = spawn("{'command':['cat'],'input':true,'detach':true}");
    SCOPED_LINK struct link input = fixture_dial("input", "{'process':1}");

    say(&fixture.agent, TEXT(FRAME_STDOUT, 1, ""));
    say(&fixture.agent, TEXT(FRAME_STDERR, 1, ""));
    say(&fixture.agent, TEXT(FRAME_EXITED, 1, "{\"exit_code\":0,\"oom_kills\":0}"));
    assert_int_equal(fixture_find(&input, FRAME_FAILED).type, FRAME_FAILED);
}

/* The saved state would lack it. */
static void input_is_not_acknowledged_during_a_save(UNUSED void **state)
{
    SCOPED_LINK struct link exec = spawn("{'command':['cat'],'input':true}");
    SCOPED_LINK struct link input = fixture_dial("input", "{'process':1}");
    SCOPED_LINK struct link snapshot = fixture_dial("snapshot", "{}");

    say(&fixture.agent, (struct claim){.type = FRAME_DETACH});
    SCOPED_LINK struct link writer = fixture_accept_writer();
    say(&input, TEXT(FRAME_STDIN, 0, ""));
    say(&input, TEXT(FRAME_PING, 0, ""));
    assert_int_equal(fixture_find(&input, FRAME_PONG).type, 0);
    say(&writer, TEXT(FRAME_DONE, 0, "{}"));
    assert_int_equal(fixture_next(&input).type, FRAME_PONG);
}

static void a_command_is_stopped_at_its_timeout_or_when_its_owner_leaves(UNUSED void **state)
{
    SCOPED_LINK struct link timed = spawn("{'command':['x'],'timeout':2000000000}");
    SCOPED_LINK struct link owner = spawn("{'command':['x'],'owned':true}");
    struct frame frame;

    link_close(&owner);
    assert_int_equal(fixture_find(&fixture.agent, FRAME_STOP).id, 2);
    scheduler_run(2 * SECOND - MILLISECOND);
    assert_int_equal(fixture_find(&fixture.agent, FRAME_STOP).id, 0);
    scheduler_run(MILLISECOND);
    assert_int_equal(fixture_find(&fixture.agent, FRAME_STOP).id, 1);

    /* The guest never confirms it. */
    assert_true(control_receive(&timed, &frame, &err) == 0 && frame.type == FRAME_EXITED);
    SCOPED_JSON json_object *exit = frame_json(&frame, &err);
    assert_string_equal(json_get_text(exit, "limit"), "timeout");
}

static void no_extension_outlasts_the_lifetime(UNUSED void **state)
{
    json_object *spec = fixture_spec(true);
    const int64_t start = clock_now();

    fixture_reset_home();
    json_set_int(spec, "expires_in", SECOND);
    json_set_int(spec, "timeout", 3 * SECOND);
    assert_true(fixture_open(spec, NULL));
    SCOPED_LINK struct link longer = fixture_dial("extend", "{'timeout':9223372036854775807}");
    SCOPED_LINK struct link shorter = fixture_dial("extend", "{'timeout':1,'only_later':true}");
    SCOPED_JSON json_object *report = client_call(&fixture.client, "wait", NULL, &err);
    assert_string_equal(json_get_text(report, "reason"), "expired");
    assert_int_equal(clock_now() - start, 3 * SECOND);
    fixture_close();
}

static void a_pause_at_expiry_that_fails_is_tried_again(UNUSED void **state)
{
    json_object *spec = fixture_spec(true);

    fixture_reset_home();
    json_set_int(spec, "expires_in", SECOND);
    json_set_flag(spec_part(spec, "snapshots"), "at_expiry", true);
    assert_true(fixture_open(spec, NULL));
    for (size_t attempt = 0; attempt < 2; attempt++) {
        scheduler_run(attempt == 0 ? SECOND : 30 * SECOND);
        assert_int_equal(fixture_find(&fixture.agent, FRAME_DETACH).type, FRAME_DETACH);
        say(&fixture.agent, (struct claim){.type = FRAME_DETACH});
        SCOPED_LINK struct link writer = fixture_accept_writer();
        say(&writer, attempt == 0 ? TEXT(FRAME_FAILED, 0, "{}") : TEXT(FRAME_DONE, 0, "{}"));
        fixture_reconnect();
    }
    assert_string_equal(fixture.supervisor.reason, "paused");
    fixture_close();
}

static void the_agents_level_is_saved_and_a_later_one_is_refused(UNUSED void **state)
{
    static const int64_t levels[] = {AGENT_LEVEL, 1}; /* of a new guest, and a resumed one */
    json_object *later = json_new_object();

    fixture_reset_home();
    json_set_int(later, "agent_level", AGENT_LEVEL + 1);
    assert_false(fixture_open(fixture_spec(true), later));
    assert_int_equal(fixture.refusal.code, ERROR_INCOMPATIBLE_SNAPSHOT);
    assert_contains(fixture.refusal.message, "--disk-only");
    fixture_close();

    /* A guest keeps its level through a resume, whatever this release's is. */
    for (int is_resumed = 0; is_resumed < 2; is_resumed++) {
        fixture_reset_home();
        assert_true(fixture_open(fixture_spec(true),
                                 is_resumed ? fixture_json("{'agent_level':1}") : NULL));
        SCOPED_LINK struct link snapshot = fixture_dial("snapshot", "{}");
        say(&fixture.agent, (struct claim){.type = FRAME_DETACH});
        SCOPED_LINK struct link writer = fixture_accept_writer();
        const struct frame frame = fixture_next(&writer);
        SCOPED_JSON json_object *request = control_read_request(&frame, &err);
        assert_int_equal(spec_number(spec_part(request, "saved"), "agent_level"),
                         levels[is_resumed]);
        link_close(&writer);
        fixture_reconnect();
        fixture_close();
    }
}

static void a_close_is_recorded_whatever_its_caller_says_of_itself(UNUSED void **state)
{
    assert_int_equal(open_session(NULL), 0);
    SCOPED_LINK struct link kill =
        fixture_dial("kill", "{'reason':'killed','by':{'\xfe':1,'\xff':2}}");
    fixture_close();

    SCOPED_JSON json_object *log = fixture_read_log();
    assert_string_equal(json_get_text(json_object_array_get_idx(log, 0), "reason"), "killed");
}

static struct link spawn_with_note(const char *note)
{
    json_object *request = fixture_json("{'command':['true'],'detach':true}");
    struct link link;

    json_set_text(request, "note", note);
    assert_int_equal(client_dial(&fixture.client, &link, "exec", request, &err), 0);
    fixture_flush(&link);
    return link;
}

static void the_commands_of_a_session_share_its_limits(UNUSED void **state)
{
    static char note[4 * MIB + 1];
    json_object *spec = fixture_spec(true);
    size_t kept = 0;

    fixture_reset_home();
    json_set_flag(spec_part(spec, "audit"), "full_output", true);
    assert_true(fixture_open(spec, NULL));
    memset(note, '1', sizeof(note) - 1);
    for (size_t i = 0; i < 2; i++) {
        SCOPED_LINK struct link link = spawn_with_note(note);
        fixture_confirm_start();
    }
    SCOPED_LINK struct link one_more = spawn_with_note("1");
    assert_int_equal(failure_of(&one_more), ERROR_OVERLOADED);

    for (uint32_t i = 0; i < 36 * MIB / sizeof(zeros); i++)
        fixture_say(&fixture.agent, FRAME_STDOUT + i % 2, 1 + i / 2 % 2, zeros, sizeof(zeros));
    for (struct command *each = fixture.supervisor.commands; each; each = each->next) {
        kept += each->digests[1].text.size + each->digests[2].text.size;
        each->finished = true; /* so that all that text is not written to the log */
    }
    assert_int_equal(kept, 32 * MIB);
    assert_int_equal(close_session(NULL), 0);
}

static void usage_is_cut_to_the_size_of_the_vm(UNUSED void **state)
{
    SCOPED_JSON json_object *info = client_call(&fixture.client, "info", NULL, &err);
    json_object *samples = json_get(info, "samples", json_type_array);

    assert_int_equal(json_length(samples), 1);
    assert_int_equal(spec_number(json_object_array_get_idx(samples, 0), "memory"), FIXTURE_MEMORY);
    assert_int_equal(spec_number(json_object_array_get_idx(samples, 0), "disk"), FIXTURE_DISK);
}

static struct link answered_stat(struct claim answer)
{
    struct link client = fixture_dial("file", "{'call':'stat','path':'x'}");
    SCOPED_LINK struct link call = fixture_accept();

    say(&call, answer);
    say(&call, (struct claim){.type = FRAME_DONE});
    return client;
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

    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        SCOPED_LINK struct link client = answered_stat(lies[i]);
        assert_int_equal(failure_of(&client), ERROR_GUEST_PROTOCOL);
    }
    SCOPED_LINK struct link client =
        answered_stat(TEXT(FRAME_FAILED, 0, "{\"code\":\"denied\",\"message\":\"m\"}"));
    assert_int_equal(failure_of(&client), ERROR_GUEST_ERROR);
}

static void an_entry_is_made_safe_to_pass_on(UNUSED void **state)
{
    SCOPED_LINK struct link client =
        answered_stat(TEXT(FRAME_ITEM, 0,
                           ENTRY("\"seconds\":9000000000000000000,\"path\":\"/\xff\","
                                 "\"metadata\":{\"\xff\":\"\xfe\",\"n\":[1]}")));
    const struct frame item = fixture_next(&client);
    SCOPED_JSON json_object *entry = frame_json(&item, &err);

    assert_string_equal(json_get_text(entry, "path"), "/\ufffd");
    assert_int_equal(spec_number(entry, "seconds"), 253402300799);
    assert_string_equal(json_format(spec_part(entry, "metadata"), false, NULL),
                        "{\"\ufffd\":\"\ufffd\"}");
    assert_int_equal(fixture_next(&client).type, FRAME_DONE);
}

static void a_guest_that_swallows_an_upload_is_given_no_more_than_fits(UNUSED void **state)
{
    SCOPED_LINK struct link client = fixture_dial("file", "{'call':'write','path':'x'}");
    SCOPED_LINK struct link call = fixture_accept();
    size_t sent = 0;

    for (size_t size = 1; size > 0; sent += size) {
        fixture_say(&client, FRAME_DATA, 0, zeros, 64 * KIB);
        size = fixture_find(&call, FRAME_DATA).size;
    }
    assert_int_equal(failure_of(&client), ERROR_DISK_FULL);
    assert_int_equal(sent, FIXTURE_MEMORY);
}

#define IN_SESSION(test) cmocka_unit_test_setup_teardown(test, open_session, close_session)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lie_on_the_control_connection_ends_the_session),
        cmocka_unit_test(a_silent_guest_ends_the_session_on_record),
        IN_SESSION(the_end_waits_for_output_from_before_the_exit),
        IN_SESSION(a_client_that_speaks_as_its_command_fails_is_still_told_why),
        IN_SESSION(input_that_waited_for_a_full_queue_goes_as_soon_as_it_has_drained),
        IN_SESSION(a_writer_hears_at_once_that_a_detached_command_has_ended),
        IN_SESSION(input_is_not_acknowledged_during_a_save),
        IN_SESSION(a_command_is_stopped_at_its_timeout_or_when_its_owner_leaves),
        cmocka_unit_test(no_extension_outlasts_the_lifetime),
        cmocka_unit_test(a_pause_at_expiry_that_fails_is_tried_again),
        cmocka_unit_test(the_agents_level_is_saved_and_a_later_one_is_refused),
        cmocka_unit_test(a_close_is_recorded_whatever_its_caller_says_of_itself),
        cmocka_unit_test(the_commands_of_a_session_share_its_limits),
        IN_SESSION(usage_is_cut_to_the_size_of_the_vm),
        IN_SESSION(a_lie_about_a_file_fails_only_that_call),
        IN_SESSION(an_entry_is_made_safe_to_pass_on),
        IN_SESSION(a_guest_that_swallows_an_upload_is_given_no_more_than_fits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
