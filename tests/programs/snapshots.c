/*
 * Usage: snapshots STEP...
 * Starts a two-CPU VM on MAYFLY_ENGINE, or kvm, and takes it through these steps:
 *
 *   save        save it, or only its disk if the engine cannot do more
 *   flatten     merge that snapshot with its base
 *   sealed      try to save it to a file that takes no writes, and print the error's code
 *   try         save and resume it if the host can, and print "saved" or ERROR_NOT_SAVED
 *   resume      replace it with a new VM from the last snapshot
 *   boot        the same, from its disk alone
 *   freeze      stop it in place, and let it run again
 *   swap A B    put B for each 64-bit A in that snapshot's machine state (one argument, in hex)
 *   otherwise   run the step in a shell, until its streams end
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/engine/guest.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/image/image.h"
#include "vmm/protocol/agent_process.h"

static struct vm_spec spec = {.vm_size = {128 * MIB, 64 * MIB, 2}, .can_save = true};
static struct vm *vm;
static const struct engine *engine;
static struct vm_snapshot snapshot = {.file = -1, .base = -1};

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

/* The next step's greeting thaws the guest's file system. */
static int save_to(int file, struct error *err)
{
    const struct snapshot_source source = {spec.vm_size, spec.root_digest, !engine_can_save(engine),
                                           .base = vm_base(vm)};
    SCOPED_GUEST struct guest guest = GUEST_NONE;
    struct frame answer;

    if (guest_open(&guest, vm, -1, err) < 0 || guest_confirm(&guest, err) < 0)
        return -1;
    link_put(&guest.control, FRAME_DETACH, 0, &(uint32_t){DETACH_FREEZES_DISK}, sizeof(uint32_t));
    if (link_receive(&guest.control, &answer, err) < 0)
        return -1;
    SCOPED_FD int stream = vm_save_stream(vm, source.disk_only, err);
    return stream < 0 ? -1 : snapshot_receive(stream, file, &source, err);
}

static int save(bool flattens, struct error *err)
{
    SCOPED_FD int file = scratch_create(0, err);

    if (file < 0 ||
        (flattens ? snapshot_flatten(&snapshot, true, file, err) : save_to(file, err)) < 0)
        return -1;
    fd_close(&snapshot.file);
    fd_close(&snapshot.base);
    snapshot.file = open(fd_path(file).text, O_RDONLY | O_CLOEXEC);
    snapshot.base = flattens ? -1 : fcntl(vm_base(vm), F_DUPFD_CLOEXEC, 0);
    spec.snapshot = &snapshot;
    return snapshot.file < 0 ? fail_errno(err, "cannot open the snapshot") : 0;
}

static int save_to_sealed_file(struct error *err)
{
    SCOPED_FD int file = memfd_create("sealed", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fcntl(file, F_ADD_SEALS, F_SEAL_WRITE) < 0)
        return fail_errno(err, "cannot seal a file");
    puts(save_to(file, err) < 0 ? error_code_name(err->code) : "saved");
    return 0;
}

/* Mends the checksums too, as the maker of a hostile snapshot would. */
static int swap_values(const char *numbers, struct error *err)
{
    static unsigned char state[SNAPSHOT_STATE_MAX];
    char *rest;
    const uint64_t saved = strtoull(numbers, &rest, 16);
    const uint64_t other = strtoull(rest, NULL, 16);
    SCOPED_FD int file = open(fd_path(snapshot.file).text, O_RDWR | O_CLOEXEC);
    struct snapshot_header headers[SNAPSHOT_HEADER_COPIES];
    unsigned count = 0;

    if (snapshot_read_header(file, false, headers, err) < 0)
        return -1;
    const uint64_t offset = snapshot_section_offset(headers, SECTION_MACHINE);
    const size_t size = headers->sections[SECTION_MACHINE].size;
    if (fd_read_at(file, state, size, offset) < 0)
        return fail_errno(err, "cannot read the snapshot");
    for (unsigned char *at = state;
         (at = memmem(at, size - (size_t)(at - state), &saved, sizeof(saved))); count++)
        at = mempcpy(at, &other, sizeof(other));
    headers->sections[SECTION_MACHINE].checksum = (uint32_t)crc32_z(0, state, size);
    headers->checksum = snapshot_header_checksum(headers);
    headers[1] = headers[0];
    if (fd_write_at(file, state, size, offset) < 0 ||
        fd_write_at(file, headers, sizeof(headers), 0) < 0)
        return fail_errno(err, "cannot change the snapshot");
    return count ? 0 : fail(err, ERROR_NOT_FOUND, "the snapshot does not hold that value");
}

static int take_step(const char *step, struct error *err)
{
    if (!strcmp(step, "save") || !strcmp(step, "flatten"))
        return save(!strcmp(step, "flatten"), err);
    if (!strcmp(step, "resume") || !strcmp(step, "boot")) {
        vm_destroy(&vm);
        snapshot.disk_only = !strcmp(step, "boot");
        vm = vm_start(engine, &spec, err);
        snapshot.disk_only = false;
        return vm ? 0 : -1;
    }
    if (!strcmp(step, "freeze"))
        return vm_freeze(vm, true, err) < 0 ? -1 : vm_freeze(vm, false, err);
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
    struct engine_choice choice;
    struct error err;

    signal(SIGPIPE, SIG_IGN);
    setvbuf(stdout, NULL, _IONBF, 0);
    int status = image_open(&image, IMAGE_DEFAULT, &err);
    if (status >= 0)
        status = engine_choose(getenv("MAYFLY_ENGINE") ?: "kvm", &choice, &err);
    engine = status < 0 ? NULL : choice.engine;
    spec.root = image.root;
    spec.root_digest = image.digest;
    for (int i = 0; i < argc && status >= 0; i++)
        status = take_step(i == 0 ? "resume" : argv[i], &err);
    vm_destroy(&vm);
    if (status < 0)
        fprintf(stderr, "%s\n", err.message);
    return status < 0;
}
