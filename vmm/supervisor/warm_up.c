#include "vmm/supervisor/warm_up.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/engine/guest.h"
#include "vmm/sandbox/command.h"
#include "vmm/supervisor/command.h"

/* The command and the imports each get this long. */
#define WARM_UP_TIME (600 * SECOND)
#define QUOTED_MAX 600

/* Kills what the command left running. Also syncs dirty pages, which each clone would otherwise
 * write back. */
static int kill_leftovers(struct guest *guest, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame answer;

    json_set_flag(request, "quiesce", true);
    json_set_flag(request, "sync", true);
    json_set_text(request, "call", "stat");
    json_set_text(request, "path", "/");
    if (guest_dial(guest, &link, FRAME_FILE, request, err) < 0 ||
        link_receive(&link, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_ITEM ? 0 : fail_frame(&answer, err);
}

/* Returns once the command has exited and its stderr has come. `tail` gets the end of that. */
static int await_exit(struct link *link, struct agent_process *process, struct fifo *tail,
                      struct error *err)
{
    struct frame frame;

    link->timeout_left = WARM_UP_TIME;
    link->deadline = clock_now() + WARM_UP_TIME;
    while (!process->exited || process->outputs[1].left > 0) {
        const int event = agent_process_await(link, process, &frame, err);
        if (event < 0)
            return clock_now() < link->deadline
                       ? -1
                       : fail(err, ERROR_BAD_IMAGE, "its command took over 10 minutes");
        if (event == AGENT_STDERR)
            fifo_append(tail, frame.data, frame.size);
        fifo_drop(tail, fifo_size(tail) - MIN(fifo_size(tail), QUOTED_MAX));
    }
    return 0;
}

/* Reads to the end of the command's streams, after which the agent forgets it. */
static int await_end(struct link *link, struct agent_process *process, struct error *err)
{
    struct frame frame;

    agent_process_stop(link, process);
    while (!agent_process_is_over(process)) {
        if (link_receive(link, &frame, err) < 0 || agent_process_take(process, &frame, err) < 0)
            return -1;
    }
    return 0;
}

static int run_command(struct guest *guest, json_object *plan, struct error *err)
{
    SCOPED_FREE const char **argv = json_text_list(json_get(plan, "command", json_type_array), 0);
    SCOPED_FREE const char **env = json_text_list(json_get(plan, "env", json_type_array), 0);
    SCOPED(fifo_free) struct fifo tail = {0};
    struct agent_process process = {.id = 1};
    const struct agent_command command = {.argv = argv,
                                          .env = env,
                                          .workdir = json_get_text(plan, "workdir"),
                                          .user = json_get_text(plan, "user"),
                                          .make_workdir = true};

    if (!argv || !env)
        return fail(err, ERROR_BAD_IMAGE, "its command or variables are not a list of strings");
    if (agent_process_start(&guest->control, &process, &command, err) < 0 ||
        await_exit(&guest->control, &process, &tail, err) < 0)
        return -1;
    if (process.signal || process.exit_code)
        return fail(err, ERROR_BAD_IMAGE, "its command ended with status %d: %.*s",
                    process.signal ? 128 + process.signal : process.exit_code,
                    (int)fifo_size(&tail), fifo_front(&tail));
    return await_end(&guest->control, &process, err) < 0 ? -1 : kill_leftovers(guest, err);
}

/* The interpreter's first line of output says that it is ready, or why it failed. */
static int await_interpreter(struct link *link, struct agent_process *python, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};
    struct frame frame;

    link->timeout_left = WARM_UP_TIME;
    link->deadline = clock_now() + WARM_UP_TIME;
    while (!line.size || line.data[line.size - 1] != '\n') {
        const int event = agent_process_await(link, python, &frame, err);

        if (event < 0)
            return -1;
        if (event == AGENT_EXITED || line.size > 64 * KIB)
            return fail(err, ERROR_BAD_IMAGE, "Python ended during its imports: is memory short?");
        if (event == AGENT_STDOUT)
            buffer_append(&line, frame.data, frame.size);
    }
    SCOPED_JSON json_object *ready = json_parse_object(line.data, line.size - 1, err);
    const char *failure = json_get_text(ready, "failure");
    return failure ? fail(err, ERROR_BAD_IMAGE, "%s", failure) : ready ? 0 : -1;
}

static int start_interpreter(struct guest *guest, json_object *plan, struct error *err)
{
    SCOPED_JSON json_object *words = interpreter_program_command("python");
    json_object *given = json_get(plan, "env", json_type_array);
    SCOPED_JSON json_object *variables = given ? json_copy(given) : json_new_array();
    const char *user = json_get_text(plan, "user");
    struct agent_process python = {.id = WARM_INTERPRETER_PROCESS};

    json_append_text(words, json_get_text(plan, "imports"));
    json_append_text(variables, json_get_text(plan, "source"));
    SCOPED_FREE const char **argv = json_text_list(words, 0);
    SCOPED_FREE const char **env = json_text_list(variables, 0);
    if (!argv || !env)
        return fail(err, ERROR_BAD_IMAGE, "its variables are not a list of strings");
    const struct agent_command command = {.argv = argv,
                                          .env = env,
                                          .workdir =
                                              login_start_folder(json_get_text(plan, "workdir")),
                                          .make_workdir = true,
                                          .user = user ? user : LOGIN_USER,
                                          .user_optional = !user,
                                          .login = true,
                                          .has_input = true};
    if (agent_process_start(&guest->control, &python, &command, err) < 0)
        return -1;
    return await_interpreter(&guest->control, &python, err);
}

/* This VM gets no policy, secret or egress. Everything that it runs comes from the image. */
static int run_warm_up(struct vm *vm, const struct vm_warm_up *work, struct error *err)
{
    SCOPED_JSON json_object *plan = json_parse_object(work->key, strlen(work->key), err);
    SCOPED_GUEST struct guest guest = GUEST_NONE;

    if (plan && guest_open(&guest, vm, -1, err) == 0 && guest_confirm(&guest, err) == 0 &&
        (!json_get(plan, "command", json_type_array) || run_command(&guest, plan, err) == 0) &&
        (!json_get_text(plan, "imports") || start_interpreter(&guest, plan, err) == 0) &&
        guest_detach(&guest, NULL, NULL, err) == 0)
        return 0;
    guest_explain(&guest, err);
    err->code = ERROR_WARM_UP_FAILED;
    return fail_within(err, "the image's warm-up failed");
}

/* Sends what a new session and its first cell would, so that the prefetch profile covers them. */
static int exercise_interpreter(struct link *control, struct error *err)
{
    static const char cell[] = "{\"cell\":1,\"session\":\"rehearsal\",\"session_env\":[\"A=b\"],"
                               "\"code\":\"x = 1; print(x); x\",\"env\":null}\n";
    static const char last[] = "end_of_execution";
    struct agent_process python = {.id = WARM_INTERPRETER_PROCESS};
    struct frame frame;

    link_put(control, FRAME_USAGE, 0, NULL, 0);
    agent_process_attach(control, &python);
    agent_process_send_input(control, &python, cell, strlen(cell));
    while (!python.exited) {
        const int event = agent_process_await(control, &python, &frame, err);

        if (event < 0)
            return -1;
        if (event == AGENT_STDOUT && memmem(frame.data, frame.size, last, strlen(last)))
            return 0;
    }
    return fail(err, ERROR_BAD_IMAGE, "Python ended during its first cell");
}

int warm_up_prepare(struct warm_up *warm_up, json_object *plan, struct vm_spec *spec,
                    struct error *err)
{
    SCOPED_BUFFER struct buffer variable = {0};

    if (!plan)
        return 0;
    warm_up->has_interpreter = json_get_text(plan, "imports");
    if (warm_up->has_interpreter) {
        SCOPED_FD int source = interpreter_program_open(INTERPRETER_PYTHON, err);
        if (source < 0 || interpreter_program_variable(source, &variable, err) < 0)
            return -1;
        json_set_text(plan, "source", variable.data);
    }
    warm_up->work = (struct vm_warm_up){json_format(plan, false, NULL), run_warm_up,
                                        warm_up->has_interpreter ? exercise_interpreter : NULL};
    spec->warm_up = &warm_up->work;
    return 0;
}
