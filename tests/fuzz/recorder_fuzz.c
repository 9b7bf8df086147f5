/* The recorder, while a supervisor that a guest has taken over sends it any requests. The audit log
 * verifies, and has only those events that this sandbox may write, with its own context. Its spec
 * stays as it was, and its neighbour is untouched. */
#include <sys/socket.h>

#include "tests/fuzz/fuzz.h"
#include "tests/unit/simulation/fixture.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"

static struct sandbox_entry own;
static int ends[2];
static struct error err;

static void be_recorder(void)
{
    recorder_serve(own.spec, own.folder, ends[1], -1, (struct late_egress){0});
}

static void create(struct sandbox_entry *entry, const char *id, bool is_session)
{
    SCOPED_JSON json_object *spec = fixture_spec(is_session);

    json_set_text(spec, "id", id);
    json_set_text(spec, "task", "t");
    json_set_text(spec_part(spec, "context"), "task", "t");
    require(store_create(entry, spec, NULL, &err) == 0);
}

static void check_record(json_object *record)
{
    static const char *const of_run[] = {"egress", "egress_end", "egress_ended", NULL};
    static const char *const of_session[] = {"command",  "exit",  "code",   "file_call", "files",
                                             "snapshot", "close", "result", "teardown",  NULL};
    static const char *const absent[] = {"caller", "labels", "tool", "key", "retention"};
    const char *event = json_get_text(record, "event");
    const char *task = json_get_text(record, "task");

    require(text_list_has(of_run, event) || (own.is_session && text_list_has(of_session, event)));
    require(!strcmp(json_get_text(record, "id"), FIXTURE_ID) && (!task || !strcmp(task, "t")));
    for (size_t i = 0; i < ARRAY_LEN(absent); i++)
        require(!json_object_object_get_ex(record, absent[i], NULL));
}

/* A session's folder may go only once its result is in the log. */
static void check_records(struct sandbox_entry *neighbour)
{
    SCOPED_JSON json_object *log = fixture_read_log();
    SCOPED_JSON json_object *spec = json_copy(own.spec);
    bool has_result = false;

    for (size_t i = 0; i < json_length(log); i++) {
        check_record(json_object_array_get_idx(log, i));
        has_result |= !strcmp(json_get_text(json_object_array_get_idx(log, i), "event"), "result");
    }
    if (store_refresh(&own, &err) < 0)
        require(has_result && err.code == ERROR_NOT_FOUND);
    else
        require(json_object_equal(own.spec, spec) && own.state <= SANDBOX_RUNNING);
    require(store_refresh(neighbour, &err) == 0 && !neighbour->status);
}

bool fuzz_one(struct input *input)
{
    SCOPED_ENTRY struct sandbox_entry neighbour = SANDBOX_ENTRY_NONE;
    bool accepted = true;

    fixture_reset_home();
    create(&neighbour, "neighbour", true);
    create(&own, FIXTURE_ID, take8(input) & 1);
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    struct link link = LINK_OVER(ends[0], FRAME_DATA_MAX);
    scheduler_start(be_recorder);
    while (input->size > 0) {
        const struct input request = take_text(input);

        fixture_say(&link, FRAME_REQUEST, 0, request.data, request.size);
        const uint32_t answer = fixture_next(&link).type;
        require(answer == FRAME_DONE || answer == FRAME_FAILED);
        accepted &= answer == FRAME_DONE;
    }
    link_close(&link);
    scheduler_run(0);
    require(!scheduler_has_tasks());
    check_records(&neighbour);
    store_close(&own);
    return accepted;
}

static void seed_request(const char *members)
{
    seed_json("{'version':1,");
    seed_json(members);
    seed_bytes("}", 2);
}

void fuzz_seed(void)
{
    seed_number(0, 1);
    seed_request("'op':'record','event':'egress','details':{'target':'a:1','i':'neighbour'}");
    seed_end();

    seed_number(1, 1);
    seed_request("'op':'state','started':1,'expires':2,'vm':{'start':'cold'}");
    seed_request("'op':'admit'");
    seed_request(
        "'op':'record','event':'command','details':{'command':['a\\n\xff'],'\xc3\xa9':1.5}");
    seed_request("'op':'finish','paused':true");
    seed_request("'op':'record','event':'result','details':{'stdout':{'text':'a'}}");
    seed_request("'op':'finish','paused':false");
    seed_end();
}
