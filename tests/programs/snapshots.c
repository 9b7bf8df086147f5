/*
 * Usage: snapshots STEP...
 * Starts a two-CPU VM on the kvm engine, and takes it through these steps:
 *
 *   save        save it
 *   sealed      try to save it to a file that takes no writes, and print the error's code
 *   try         save and resume it if the host can, and print "saved" or ERROR_NOT_SAVED
 *   resume      replace it with a new VM from the last snapshot
 *   swap A B    put B for each 64-bit A in that snapshot's machine state (one argument, in hex)
 *   otherwise   run the step in a shell, until its streams end
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/engine/guest.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/scratch.h"
#include "vmm/image/image.h"
#include "vmm/protocol/agent_process.h"

static struct vm_spec spec = {.vm_size = {128 * MIB, 64 * MIB, 2}, .can_save = true};
static struct vm *vm;
static int snapshot = -1;

static int print_output(struct link *control, struct agent_process *process, struct error *err)
{
    struct frame frame;

    control->timeout_left = 240 * SECOND;
    while (!agent_process_is_over(process)) {
        agent_process_give_credit(control, process, 0, 0);
        agent_process_give_credit(control, process, 1, 0);
        if (link_receive(control, &frame, err) < 0)
            return -1;
        const int event = agent_process_take(process, &frame, err);
        if (event < 0 || event == AGENT_NOT_STARTED)
            return -1;
        if (event == AGENT_STDOUT || event == AGENT_STDERR)
            fwrite(frame.data, 1, frame.size, event == AGENT_STDOUT ? stdout : stderr);
    }
    return 0;
}

static int shell(const char *script, struct error *err)
{
    const char *const command[] = {"sh", "-c", script, NULL};
    const char *const env[] = {NULL};
    const struct agent_command start = {.argv = command, .env = env};
    struct agent_process process = {.id = 1};
    SCOPED_GUEST struct guest guest = GUEST_NONE;

    if (guest_open(&guest, vm, -1, err) == 0 &&
        agent_process_start(&guest.control, &process, &start, err) == 0 &&
        guest_confirm(&guest, err) == 0 && print_output(&guest.control, &process, err) == 0)
        return 0;
    if (guest_is_lost(err))
        vm_explain_stop(vm, true, err);
    return -1;
}

static int save_to_sealed_file(struct error *err)
{
    SCOPED_FD int file = memfd_create("sealed", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fcntl(file, F_ADD_SEALS, F_SEAL_WRITE) < 0)
        return fail_errno(err, "cannot seal a file");
    puts(vm_save_to(vm, file, err) < 0 ? error_code_name(err->code) : "saved");
    return 0;
}

static int swap_values(const char *numbers, struct error *err)
{
    static char state[64 * KIB];
    const uint64_t offset = spec.vm_size.disk + spec.vm_size.memory;
    char *rest;
    const uint64_t saved = strtoull(numbers, &rest, 16);
    const uint64_t other = strtoull(rest, NULL, 16);
    SCOPED_FD int file = open(fd_path(snapshot).text, O_RDWR | O_CLOEXEC);
    ssize_t size = pread(file, state, sizeof(state), (off_t)offset);
    unsigned count = 0;

    for (ssize_t at = 0; at + (ssize_t)sizeof(saved) <= size; at++) {
        if (memcmp(state + at, &saved, sizeof(saved)) != 0)
            continue;
        if (fd_write_at(file, &other, sizeof(other), offset + (uint64_t)at) < 0)
            return fail_errno(err, "cannot change the snapshot");
        count++;
    }
    return count ? 0 : fail(err, ERROR_NOT_FOUND, "the snapshot does not hold that value");
}

static int take_step(const char *step, struct error *err)
{
    if (!strcmp(step, "save")) {
        fd_close(&snapshot);
        SCOPED_FD int file = scratch_create(0, err);
        if (file < 0 || vm_save_to(vm, file, err) < 0)
            return -1;
        snapshot = open(fd_path(file).text, O_RDONLY | O_CLOEXEC);
        spec.snapshot = &snapshot;
        return snapshot < 0 ? fail_errno(err, "cannot open the snapshot") : 0;
    }
    if (!strcmp(step, "resume")) {
        vm_destroy(&vm);
        vm = vm_start(&engine_kvm, &spec, err);
        return vm ? 0 : -1;
    }
    if (!strcmp(step, "try")) {
        const bool saved = take_step("save", err) >= 0;

        if (!saved && err->code != ERROR_NOT_SAVED)
            return -1;
        puts(saved ? "saved" : "not_saved");
        return saved ? take_step("resume", err) : 0;
    }
    if (!strcmp(step, "sealed"))
        return save_to_sealed_file(err);
    return strncmp(step, "swap ", 5) != 0 ? shell(step, err) : swap_values(step + 5, err);
}

int main(int argc, char **argv)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error err;

    signal(SIGPIPE, SIG_IGN);
    setvbuf(stdout, NULL, _IONBF, 0);
    int status = image_open(&image, IMAGE_DEFAULT, &err);
    spec.root = image.root;
    spec.root_digest = image.digest;
    for (int i = 0; i < argc && status >= 0; i++)
        status = take_step(i == 0 ? "resume" : argv[i], &err);
    vm_destroy(&vm);
    if (status < 0)
        fprintf(stderr, "%s\n", err.message);
    return status < 0;
}
