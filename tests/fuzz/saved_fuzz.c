/* A session that is resumed with any saved state, which an earlier supervisor wrote, and a guest
 * may have taken that one over. It is refused, or it works. Saving it again then changes nothing.
 */
#include "tests/fuzz/fuzz.h"
#include "tests/unit/simulation/fixture.h"

static struct error err;

/* Plays an agent that has every process, until it is asked to detach. */
static void serve_as_agent(void)
{
    for (struct frame frame; (frame = fixture_next(&fixture.agent)).type;) {
        if (frame.type == FRAME_ATTACH || frame.type == FRAME_START)
            fixture_say(&fixture.agent, FRAME_STARTED, frame.id, &(uint32_t){7}, sizeof(uint32_t));
        if (frame.type == FRAME_DETACH)
            fixture_say(&fixture.agent, FRAME_DETACH, 0, NULL, 0);
    }
}

static json_object *save(void)
{
    SCOPED_LINK struct link client = fixture_dial("snapshot", "{}");

    serve_as_agent();
    SCOPED_LINK struct link writer = fixture_accept_writer();
    const struct frame frame = fixture_next(&writer);
    SCOPED_JSON json_object *request = control_read_request(&frame, &err);
    require(request);
    link_close(&writer);
    fixture_reconnect();
    return json_copy(spec_part(request, "saved"));
}

static void use(void)
{
    static const char *const requests[][2] = {{"logs", "{}"},
                                              {"commands", "{}"},
                                              {"attach", "{'pid':7}"},
                                              {"exec", "{'command':['x']}"},
                                              {"cell", "{'context':'default','code':''}"},
                                              {"cell", "{}"}};

    for (size_t i = 0; i < ARRAY_LEN(requests); i++) {
        SCOPED_LINK struct link client = fixture_dial(requests[i][0], requests[i][1]);
        serve_as_agent();
        fixture_find(&client, FRAME_END);
    }
    require(!fixture.supervisor.reason && fixture.supervisor.log.cost <= OUTPUT_LOG_MAX);
}

/* Takes `saved`. Returns what the session saves in its turn, or NULL if it was refused. */
static json_object *resume(json_object *saved)
{
    json_object *again = NULL;

    fixture_reset_home();
    if (fixture_open(fixture_spec(true), saved)) {
        serve_as_agent();
        again = save();
        use();
    }
    fixture_close();
    return again;
}

bool fuzz_one(struct input *input)
{
    json_object *saved = json_parse_object((const char *)input->data, input->size, &err);
    SCOPED_JSON json_object *once = saved ? resume(saved) : NULL;

    if (!once)
        return false;
    SCOPED_JSON json_object *twice = resume(json_copy(once));
    require(json_object_equal(once, twice));
    return true;
}

void fuzz_seed(void)
{
    seed_json("{'commands':[{'number':2,'pid':7,'input_unread':9,'input':'aGk=','tag':'t',"
              "'note':'n','dropped':3,'time_left':1000000000,'terminal':true,'input_closed':true},"
              "{'number':1,'pid':8,'interpreter':true,'mid_line':true,'input_ended':false},"
              "{'number':3,'must_stop':true,'timed_out':true,'stopping':true,'finished':true}],"
              "'last_number':3,'env':['A=b'],'interpreter':{'last_context':1,'contexts':["
              "{'id':'default','process':1},{'id':'c1','workdir':'/w'}]},'log':{'start':3,"
              "'chunks':[{'process':2,'data':'YQ=='},{'stderr':true,'delivered':true,'data':'Yg=='}"
              "]}}");
    seed_end();
}
