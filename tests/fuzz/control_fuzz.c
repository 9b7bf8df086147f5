/*
 * An open session, while clients send any bytes and the agent any frames. An input is a list of
 * steps. Every frame that a client gets is well formed, the queues stay bounded, and the audit log
 * verifies. While the agent is honest, only a valid request ends the sandbox.
 */
#include <sys/socket.h>

#include "tests/fuzz/fuzz.h"
#include "tests/unit/simulation/fixture.h"
#include "vmm/base/fd.h"

#define CLIENTS 4
#define CALLS 2
#define STEPS_MAX 200

/* A step is one byte: its kind in the low bits, then which client or file call, then TOGETHER. */
enum step {
    STEP_REQUEST,  /* an operation's index, and the rest of its JSON */
    STEP_BYTES,    /* from a client, which connects if need be */
    STEP_FRAME,    /* from a client */
    STEP_READ,     /* a client reads what has come */
    STEP_CLOSE,    /* a client */
    STEP_OUTPUT,   /* an honest agent's: a process, and the size as a power of 2 */
    STEP_EXIT,     /* the same: a process, and whether its streams end */
    STEP_REFUSE,   /* the agent will refuse the next command */
    STEP_LIE,      /* a process, and any frame from the agent */
    STEP_CALL,     /* any frame from the agent, for a file call */
    STEP_END_SAVE, /* the snapshot writer succeeds, fails or dies */
    STEP_WAIT,     /* for some tenths of a second */
    STEP_COUNT,
};
/* The supervisor sees this step and the next in one round. */
#define TOGETHER 0x80

static const char *const operations[] = {
    "info",  "wait",   "kill",     "extend", "pause", "snapshot", "connect",  "exec",  "attach",
    "input", "signal", "commands", "resize", "logs",  "file",     "contexts", "reset", "cell"};

static struct world {
    struct link clients[CLIENTS];
    bool told_last[CLIENTS];
    struct link calls[CALLS];
    size_t call_count;
    enum {
        PROCESS_NONE,
        PROCESS_RUNNING,
        PROCESS_EXITED
    } processes[UINT8_MAX + 1];
    bool refuses;
    bool has_lied;
} world;
static struct error err;

static void put(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size)
{
    if (link->fd >= 0)
        link_put(link, type, id, data, size);
}

static void put_any_frame(struct link *link, uint32_t id, struct input *input)
{
    const uint8_t type = take8(input);
    const struct input payload = take_bytes(input, take8(input));

    put(link, type, id, payload.data, payload.size);
}

/* Returns whether nothing may follow the frame. */
static bool check_frame(const struct frame *frame)
{
    const uint32_t type = frame->type;
    struct error failure;

    require(frame->id == 0);
    if (type == FRAME_STDOUT || type == FRAME_STDERR || type == FRAME_DATA) {
        require(frame->size > 0 && frame->size <= FRAME_DATA_MAX);
    } else if (type == FRAME_HOLE || type == FRAME_PONG) {
        require(frame->size == (type == FRAME_HOLE ? sizeof(uint64_t) : 0));
    } else {
        SCOPED_JSON json_object *value = frame_json(frame, &err);
        require(value && (type == FRAME_DONE || type == FRAME_ITEM || type == FRAME_EXITED ||
                          type == FRAME_END || type == FRAME_FAILED));
        if (type == FRAME_FAILED) {
            require(control_error_read(value, &failure) && failure.code != ERROR_INTERNAL);
            require(!strcmp(error_code_name(failure.code), json_get_text(value, "code")));
            require(!strcmp(failure.message, json_get_text(value, "message")));
        }
    }
    return type == FRAME_FAILED || type == FRAME_EXITED || type == FRAME_END;
}

static void read_client(size_t index)
{
    struct link *link = &world.clients[index];

    for (struct frame frame; link->fd >= 0 && (frame = fixture_next(link)).type;) {
        require(!world.told_last[index]);
        world.told_last[index] = check_frame(&frame);
    }
}

static void connect_client(size_t index)
{
    struct link *link = &world.clients[index];

    link_close(link);
    world.told_last[index] = false;
    if (client_dial(&fixture.client, link, "", NULL, &err) == 0)
        fifo_free(&link->out);
}

static void put_request(struct link *link, struct input *input)
{
    const char *op = operations[take8(input) % ARRAY_LEN(operations)];
    const struct input members = take_text(input);
    SCOPED_BUFFER struct buffer text = {0};

    buffer_printf(&text, "{\"version\":1,\"op\":\"%s\"%s%.*s}", op, members.size ? "," : "",
                  (int)members.size, members.data);
    put(link, FRAME_REQUEST, 0, text.data, text.size);
}

static void put_exit(uint8_t process, bool ends_streams)
{
    static const char status[] = "{\"exit_code\":0,\"oom_kills\":0}";

    if (fixture.agent.fd < 0 || world.processes[process] == PROCESS_NONE)
        return;
    if (world.processes[process] == PROCESS_RUNNING)
        put(&fixture.agent, FRAME_EXITED, process, status, strlen(status));
    world.processes[process] = ends_streams ? PROCESS_NONE : PROCESS_EXITED;
    for (uint32_t type = FRAME_STDOUT; ends_streams && type <= FRAME_STDERR; type++)
        put(&fixture.agent, type, process, NULL, 0);
}

static void put_output(uint8_t process, uint8_t choice)
{
    static const char data[FRAME_DATA_MAX];
    const size_t size = MIN((size_t)1 << (choice & 31), sizeof(data));
    const uint32_t output = choice >> 7;

    fixture_flush(&fixture.agent);
    const struct command *command = command_find(&fixture.supervisor, process);
    if (world.processes[process] && command &&
        command->agent.outputs[output].owed + size <= STREAM_WINDOW) {
        put(&fixture.agent, FRAME_STDOUT + output, process, data, size);
        fixture_flush(&fixture.agent);
    }
}

static void answer_as_agent(const struct frame *frame)
{
    struct link *agent = &fixture.agent;
    const uint8_t process = (uint8_t)frame->id;

    if (frame->type == FRAME_START && world.refuses) {
        world.refuses = false;
        link_put_failure(agent, process, &(struct error){ERROR_BAD_USER, "no"});
    } else if (frame->type == FRAME_START || frame->type == FRAME_ATTACH) {
        const bool has_exited = world.processes[process] == PROCESS_EXITED;
        world.processes[process] = PROCESS_RUNNING;
        put(agent, FRAME_STARTED, process, &frame->id, sizeof(frame->id));
        if (has_exited)
            put_exit(process, false);
    } else if (frame->type == FRAME_STOP) {
        put_exit(process, true);
    } else if (frame->type == FRAME_USAGE) {
        put(agent, FRAME_USAGE, 0, &(struct guest_usage){0}, sizeof(struct guest_usage));
    } else if (frame->type == FRAME_DETACH) {
        put(agent, FRAME_DETACH, 0, NULL, 0);
        fixture_flush(agent);
        link_close(agent);
    }
}

/* The socket of a "connect" is a client's own, and has the control socket's name. */
static void accept_calls(void)
{
    for (struct link link; (link = fixture_accept()).fd >= 0; link_close(&link)) {
        struct sockaddr_un name;
        socklen_t size = sizeof(name);

        require(getsockname(link.fd, &name, &size) == 0);
        if (size > sizeof(name.sun_family))
            continue;
        struct link *call = &world.calls[world.call_count++ % CALLS];
        link_close(call);
        *call = LINK_OVER(fd_take(&link.fd), FRAME_REQUEST_MAX);
    }
}

static void check_bounds(const struct supervisor *s)
{
    require(s->log.cost <= OUTPUT_LOG_MAX && s->command_count <= CONTROL_COMMANDS_MAX);
    require(s->reason || s->connection_count <= CLIENTS);
    for (const struct command *each = s->commands; each; each = each->next)
        require(fifo_size(&each->input) <= FRAME_DATA_MAX);
    for (const struct connection *each = s->connections; each; each = each->next)
        require(fifo_size(&each->link.out) <= 24 * MIB);
}

/* Sends all that is queued, and lets the supervisor act. `leaves_answers` keeps what the agent then
 * says for the next round. */
static void settle(bool leaves_answers)
{
    for (size_t i = 0; i < CLIENTS; i++)
        control_send_queued(&world.clients[i]);
    for (size_t i = 0; i < CALLS; i++)
        control_send_queued(&world.calls[i]);
    fixture_flush(&fixture.agent);
    for (struct frame frame;
         fixture.agent.fd >= 0 && (frame = fixture_next(&fixture.agent)).type;) {
        answer_as_agent(&frame);
        if (!leaves_answers)
            fixture_flush(&fixture.agent);
    }
    accept_calls();
    check_bounds(&fixture.supervisor);
}

static void end_save(size_t outcome)
{
    settle(false);
    SCOPED_LINK struct link writer = fixture_accept_writer();
    if (writer.fd < 0)
        return;
    require(fixture_next(&writer).type == FRAME_REQUEST);
    if (outcome == 0)
        require(control_put(&writer, FRAME_DONE, NULL, &err) == 0);
    if (outcome == 1)
        link_put_failure(&writer, 0, &(struct error){ERROR_NOT_SAVED, "no"});
    control_send_queued(&writer);
    link_close(&writer);
    link_close(&fixture.agent);
    fixture_reconnect();
}

static void wait_for(uint8_t tenths)
{
    settle(false);
    scheduler_run(tenths * SECOND / 10);
}

static void take_step(struct input *input)
{
    const uint8_t code = take8(input);
    const size_t index = (code >> 4) % CLIENTS;
    const enum step step = (code & 15) % STEP_COUNT;
    const bool has_process = step == STEP_OUTPUT || step == STEP_EXIT || step == STEP_LIE;
    const uint8_t process = has_process ? take8(input) : 0;
    struct link *client = &world.clients[index];

    if (step == STEP_REQUEST || (step == STEP_BYTES && client->fd < 0))
        connect_client(index);
    if (step == STEP_REQUEST) {
        put_request(client, input);
    } else if (step == STEP_BYTES) {
        const struct input bytes = take_bytes(input, take8(input));
        fifo_append(&client->out, bytes.data, bytes.size);
    } else if (step == STEP_FRAME || step == STEP_CALL) {
        put_any_frame(step == STEP_CALL ? &world.calls[index % CALLS] : client, 0, input);
    } else if (step == STEP_READ) {
        read_client(index);
    } else if (step == STEP_CLOSE) {
        link_close(client);
    } else if (step == STEP_OUTPUT) {
        put_output(process, take8(input));
    } else if (step == STEP_EXIT) {
        put_exit(process, take8(input) & 1);
    } else if (step == STEP_REFUSE) {
        world.refuses = true;
    } else if (step == STEP_LIE) {
        world.has_lied = true;
        put_any_frame(&fixture.agent, process, input);
    } else if (step == STEP_END_SAVE) {
        end_save(index);
    } else {
        wait_for(take8(input));
    }
    if (!(code & TOGETHER))
        settle(code & 0x40);
}

/* "extend" can bring the expiry forward. */
static void check_ending(const struct supervisor *s)
{
    if (!s->reason || s->kill || !strcmp(s->reason, "paused") || clock_now() >= s->expires_at)
        return;
    refused(&s->failure, ERROR_NONE);
    require(world.has_lied);
    require(s->failure.code != ERROR_HOST_ERROR && s->failure.code != ERROR_INTERNAL);
}

bool fuzz_one(struct input *input)
{
    world = (struct world){0};
    for (size_t i = 0; i < CLIENTS; i++)
        world.clients[i] = world.calls[i % CALLS] = LINK_OVER(-1, 0);
    fixture_reset_home();
    require(fixture_open(fixture_spec(true), NULL));
    for (size_t i = 0; i < STEPS_MAX && input->size > 0 && !fixture.supervisor.reason; i++)
        take_step(input);
    settle(false);
    check_ending(&fixture.supervisor);

    const bool has_failed = fixture.supervisor.failure.code;
    fixture_close();
    for (size_t i = 0; i < CLIENTS; i++) {
        read_client(i);
        link_close(&world.clients[i]);
        link_close(&world.calls[i % CALLS]);
    }
    SCOPED_JSON json_object *log = fixture_read_log();
    json_object *last = json_object_array_get_idx(log, json_length(log) - 1);
    require(last && !strcmp(json_get_text(last, "event"), "teardown"));
    return !has_failed;
}

static void seed_step(enum step step, unsigned index, const char *bytes, size_t size)
{
    seed_number(step | index << 4, 1);
    seed_bytes(bytes, size);
}

static void seed_request(unsigned client, const char *op, const char *members)
{
    char index = 0;

    while (strcmp(operations[(size_t)index], op) != 0)
        index++;
    seed_step(STEP_REQUEST, client, &index, 1);
    seed_json(members);
    seed_number(0, 1);
}

static void seed_any_frame(enum step step, unsigned index, uint8_t type, const char *json)
{
    seed_step(step, index, (char[]){(char)type, (char)strlen(json)}, 2);
    seed_json(json);
}

static void seed_commands(void)
{
    seed_request(0, "exec",
                 "'command':['cat'],'env':['A=b'],'input':true,'tag':'t','note':'n','owned':true,"
                 "'workdir':'w','user':'u','timeout':9000000000,'terminal':{'rows':1,'columns':2}");
    seed_request(1, "input", "'tag':'t','only_close':false");
    seed_any_frame(STEP_FRAME, 1, FRAME_STDIN, "text");
    seed_any_frame(STEP_FRAME, 1, FRAME_PING, "");
    seed_step(STEP_OUTPUT, 0, "\1\22", 2);
    seed_step(STEP_FRAME, 0, (char[]){FRAME_CREDIT, 8, FRAME_STDOUT, 0, 0, 0, 0, 0, 4, 0}, 10);
    seed_step(STEP_FRAME, 0, (char[]){FRAME_SIGNAL, 4, 15, 0, 0, 0}, 6);
    seed_request(2, "resize", "'pid':1,'terminal':{'rows':3,'columns':4}");
    seed_request(2, "signal", "'process':1,'signal':2");
    seed_request(2, "commands", "");
    seed_step(STEP_WAIT, 0, "\144", 1);
    seed_end();

    seed_request(0, "exec", "'command':['yes'],'detach':true,'login':true");
    seed_request(1, "logs", "'follow':true");
    seed_step(STEP_OUTPUT, 0, "\1\205", 2);
    seed_request(2, "snapshot", "'id':'s','for_fork':true");
    seed_request(3, "attach", "'process':1");
    seed_step(STEP_END_SAVE, 0, "", 0);
    seed_step(STEP_EXIT, 0, "\1\0", 2);
    seed_step(STEP_LIE, 0, (char[]){1, FRAME_STDOUT, 0}, 3);
    seed_request(2, "pause", "");
    seed_step(STEP_END_SAVE, 0, "", 0);
    seed_end();
}

static void seed_files(void)
{
    static const char entry[] =
        "{'path':'/a','owner':'o','group':'g','mode':1,'size':1,'seconds':0,"
        "'nanoseconds':0,'target':'t','metadata':{'a':'b'}}";

    seed_request(0, "file", "'call':'read','path':'a','user':'u'");
    seed_any_frame(STEP_CALL, 0, FRAME_ITEM, entry);
    seed_any_frame(STEP_CALL, 0, FRAME_DATA, "text");
    seed_any_frame(STEP_CALL, 0, FRAME_DONE, "");
    seed_request(1, "file", "'call':'write','path':'a','arguments':{'destination':'b'}");
    seed_any_frame(STEP_FRAME, 1, FRAME_DATA, "text");
    seed_request(2, "file", "'call':'watch','path':'a'");
    seed_any_frame(STEP_CALL, 0, FRAME_PONG, "");
    seed_any_frame(STEP_CALL, 0, FRAME_ITEM, "{'name':'a','change':'write','entry':null}");
    seed_request(3, "connect", "'call':'put','path':'/a'");
    seed_end();
}

void fuzz_seed(void)
{
    seed_commands();
    seed_files();

    seed_request(0, "cell", "'context':'default','code':'1','env':{'A':'b'}");
    seed_request(1, "cell", "'context':'default','code':'2'");
    seed_request(2, "cell", "'workdir':'/w','language':'JS'");
    seed_any_frame(STEP_FRAME, 2, FRAME_ITEM, "{'workdir':'/v'}");
    seed_step(STEP_CLOSE, 0, "", 0);
    seed_request(3, "contexts", "");
    seed_request(3, "reset", "'context':'c1','remove':true");
    seed_end();

    seed_step(STEP_BYTES, 0, (char[]){37, 25, 0, 0, 0, FRAME_REQUEST, 0, 0, 0, 0, 0, 0, 0}, 13);
    seed_json("{'version':1,'op':'info'}");
    seed_request(1, "wait", "");
    seed_request(2, "extend", "'timeout':1000000000,'only_later':false");
    seed_request(3, "kill", "'reason':'killed','by':{'user':'u'}");
    seed_end();
}
