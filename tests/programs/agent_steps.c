/*
 * Usage: agent_steps STEP...
 * Starts a VM, and speaks the agent's process protocol in orders that no front end can choose.
 * Each step is one argument, where N is a digit that numbers a process:
 *
 *   start N SCRIPT   run the script in a shell
 *   exit N           wait for its exit
 *   end N            wait until its streams have ended too, and print its stdout and signal
 *   stop N, term N   queue STOP, or SIGTERM
 *   move N           detach as for a save, and attach the process to a new connection
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/engine/guest.h"
#include "vmm/image/image.h"
#include "vmm/protocol/agent_process.h"

#define PROCESSES_MAX 10

static struct guest guest = {.control.fd = -1};
static struct agent_process *processes;

static int take_frame(void *context, const struct frame *frame, struct error *err)
{
    const int event = agent_process_take(&processes[frame->id % PROCESSES_MAX], frame, err);

    (void)context;
    if (event == AGENT_STDOUT)
        fwrite(frame->data, 1, frame->size, stdout);
    return event == AGENT_NOT_STARTED ? -1 : event;
}

static int await(const struct agent_process *process, bool streams_too, struct error *err)
{
    struct frame frame;

    guest.control.timeout_left = 120 * SECOND;
    while (!(streams_too ? agent_process_is_over(process) : process->exited)) {
        if (link_receive(&guest.control, &frame, err) < 0 || take_frame(NULL, &frame, err) < 0)
            return -1;
    }
    if (streams_too && process->signal)
        printf("signal %d\n", process->signal);
    return 0;
}

static int connect_to(struct vm *vm, struct error *err)
{
    guest_close(&guest);
    guest = GUEST_NONE;
    return guest_open(&guest, vm, -1, err) < 0 ? -1 : guest_confirm(&guest, err);
}

static int take_step(struct vm *vm, const char *step, struct error *err)
{
    char *script;
    const uint32_t id = (uint32_t)strtoul(strchrnul(step, ' '), &script, 10) % PROCESSES_MAX;
    struct agent_process *process = &processes[id];
    const struct agent_command command = {.argv = (const char *[]){"sh", "-c", script, NULL},
                                          .env = (const char *[]){NULL}};

    if (!strncmp(step, "start ", 6)) {
        *process = (struct agent_process){.id = id};
        return agent_process_start(&guest.control, process, &command, err);
    }
    if (!strncmp(step, "stop ", 5)) {
        agent_process_stop(&guest.control, process);
        return 0;
    }
    if (!strncmp(step, "term ", 5)) {
        agent_process_signal(&guest.control, process, SIGTERM);
        return 0;
    }
    if (strncmp(step, "move ", 5) != 0)
        return await(process, !strncmp(step, "end ", 4), err);
    if (guest_detach(&guest, take_frame, NULL, err) < 0 || connect_to(vm, err) < 0)
        return -1;
    if (!agent_process_is_over(process))
        agent_process_attach(&guest.control, process);
    return 0;
}

int main(int argc, char **argv)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    SCOPED_VM struct vm *vm = NULL;
    struct engine_choice choice;
    struct error err;

    signal(SIGPIPE, SIG_IGN);
    processes = calloc(PROCESSES_MAX, sizeof(*processes));
    if (!processes)
        return 1;
    if (image_open(&image, IMAGE_DEFAULT, &err) == 0 &&
        engine_choose(getenv("MAYFLY_ENGINE") ?: "auto", &choice, &err) == 0) {
        const struct vm_spec spec = {
            .vm_size = {128 * MIB, 64 * MIB, 1}, .root = image.root, .root_digest = image.digest};
        vm = vm_start(choice.engine, &spec, &err);
    }
    int status = vm ? connect_to(vm, &err) : -1;
    for (int i = 1; i < argc && status >= 0; i++)
        status = take_step(vm, argv[i], &err);
    if (status < 0)
        fprintf(stderr, "%s\n", err.message);
    return status < 0;
}
