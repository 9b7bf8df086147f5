/* The supervisor following a command, while the agent sends any frames. What it keeps of each
 * stream is a prefix of what came, and an outcome that it accepts is a possible one. */
#include <signal.h>
#include <sys/socket.h>

#include "tests/fuzz/frames.h"
#include "tests/unit/simulation/fixture.h"
#include "vmm/base/document.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/result.h"

static struct input script;

static void check_stream(struct input frames, uint32_t type, const struct capture *capture)
{
    size_t matched = 0;

    while (matched < capture->bytes.size) {
        struct frame_header header;

        require(frames.size > 0);
        take_copy(&frames, &header, sizeof(header));
        struct input payload = take_bytes(&frames, header.size);
        size_t size = header.type == type ? MIN(payload.size, capture->bytes.size - matched) : 0;
        require(memcmp(capture->bytes.data + matched, payload.data, size) == 0);
        matched += size;
    }
}

/* Any bytes become strict JSON in a result. */
static void check_text(const struct buffer *bytes)
{
    SCOPED_JSON json_object *result = json_new_object();
    SCOPED_JSON json_object *parsed = NULL;
    struct error err;
    size_t size;

    json_set_bytes(result, "stdout", bytes->data ? bytes->data : "", bytes->size);
    const char *text = json_format(result, false, &size);
    require(document_parse(text, size, &parsed, &err) == 0);
}

/* Says all of the script as soon as the command comes. */
static void be_agent(void)
{
    struct link *agent = &fixture.agent;
    struct frame frame;
    struct error err;

    if (link_receive(agent, &frame, &err) == 0) {
        fifo_append(&agent->out, script.data, script.size);
        (void)!link_flush(agent, &err);
    }
    shutdown(agent->fd, SHUT_WR);
}

bool fuzz_one(struct input *input)
{
    SCOPED_RESULT struct sandbox_result result = {0};
    const struct process_outcome *outcome = &result.process;
    struct process_io io = PROCESS_IO_NONE;
    struct error err = {0};

    io.max_output = take8(input);
    io.input_data = "input";
    io.input_size = take8(input) % 6;
    script = *input;
    require(fixture_open(fixture_spec(false), NULL));
    scheduler_start(be_agent);
    int status =
        process_start(&fixture.client, fixture_json("{'command':['x']}"), &io, NULL, &result, &err);
    if (status == 0)
        status = process_follow(&result, &err);
    fixture_close();
    for (uint32_t i = 0; i < ARRAY_LEN(outcome->outputs); i++) {
        require(outcome->outputs[i].bytes.size <= io.max_output);
        check_stream(script, FRAME_STDOUT + i, &outcome->outputs[i]);
        check_text(&outcome->outputs[i].bytes);
    }
    if (status < 0) {
        require(err.code != ERROR_HOST_ERROR && err.code != ERROR_DENIED);
        return refused(&err, ERROR_NONE);
    }
    require(outcome->started_at && outcome->limit == LIMIT_NONE && outcome->oom_kills >= 0);
    require(outcome->exit_code >= 0 && outcome->exit_code <= 255 && outcome->signal >= 0 &&
            outcome->signal < NSIG && !(outcome->exit_code && outcome->signal));
    return true;
}

void fuzz_seed(void)
{
    static const char *const endings[] = {
        "{\"exit_code\":255,\"oom_kills\":0}",
        "{\"signal\":64,\"oom_kills\":1,\"code\":\"bad_user\",\"message\":\"no\"}",
    };

    for (size_t i = 0; i < ARRAY_LEN(endings); i++) {
        seed_bytes((uint8_t[]){20, (uint8_t)i}, 2);
        seed_frame(FRAME_PONG, 0, "", 0);
        seed_frame(FRAME_STARTED, 1, &(uint32_t){7}, sizeof(uint32_t));
        seed_frame(FRAME_STDOUT, 1, "caf\xc3\xa9 \xff\n", 8);
        seed_frame(FRAME_CREDIT, 1, &(struct credit){FRAME_STDIN, 0}, sizeof(struct credit));
        seed_frame(FRAME_STDERR, 1, "more than twenty bytes", 22);
        seed_frame(FRAME_EXITED, 1, endings[i], strlen(endings[i]));
        seed_frame(FRAME_STDOUT, 1, "", 0);
        seed_frame(FRAME_STDERR, 1, "", 0);
        seed_end();
    }
}
