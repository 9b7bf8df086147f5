/* The agent: PID 1 of every guest. It sets up an ordinary Linux system, and then serves the host.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <linux/vm_sockets.h> /* after sys/socket.h, whose types it uses */

#include "guest-agent/agent.h"
#include "guest-agent/boot/boot.h"
#include "guest-agent/boot/network.h"
#include "vmm/base/fd.h"

#define COMMAND_LINE_MAX 4096

static bool has_word(const char *text, const char *word)
{
    for (const char *at = text; (at = strstr(at, word)); at++) {
        if ((at == text || at[-1] == ' ') && strchr(" \n", at[strlen(word)]))
            return true;
    }
    return false;
}

/* Changes nothing unless this is the first process of mayfly's own kernel. */
static bool is_guest(char command_line[COMMAND_LINE_MAX])
{
    struct utsname kernel;

    if (getpid() != 1 || uname(&kernel) < 0 || !strstr(kernel.release, "-mayfly"))
        return false;
    return mkdir("/proc", 0555) == 0 && mount("proc", "/proc", "proc", 0, NULL) == 0 &&
           fd_read_text(AT_FDCWD, "/proc/cmdline", command_line, COMMAND_LINE_MAX) > 0 &&
           has_word(command_line, "mayfly.guest=1");
}

/* There is no console, so the kernel opened no streams. stderr goes to the kernel's log. */
static int open_standard_streams(struct error *err)
{
    close_range(STDIN_FILENO, STDERR_FILENO, 0);
    if (mknod("/null", S_IFCHR, makedev(1, 3)) < 0 || mknod("/kmsg", S_IFCHR, makedev(1, 11)) < 0)
        return fail_errno(err, "cannot make the standard streams");
    for (int wanted = 0; wanted <= STDERR_FILENO; wanted++) {
        int fd = open(wanted == STDERR_FILENO ? "/kmsg" : "/null", O_RDWR);
        if (fd != wanted)
            return fail_errno(err, "cannot open the standard streams");
    }
    return 0;
}

/* Listens, and then signals readiness by connecting to the host, which refuses the connection. */
static int listen_and_announce(struct agent *agent, struct error *err)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = PROTOCOL_PORT};

    agent->listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (agent->listener < 0 ||
        bind(agent->listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(agent->listener, AGENT_CONNECTIONS_MAX) < 0)
        return fail_errno(err, "cannot listen on vsock");

    SCOPED_FD int dial = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (dial < 0)
        return fail_errno(err, "cannot dial the host");
    address.svm_cid = VMADDR_CID_HOST;
    (void)connect(dial, (struct sockaddr *)&address, sizeof(address));
    return 0;
}

static int run(bool is_template, struct error *err)
{
    struct agent agent;

    /* json-c's default hash would wait for entropy, which only the host brings. */
    json_global_set_string_hash(JSON_C_STR_HASH_PERLLIKE);
    if (open_standard_streams(err) < 0 || agent_init(&agent, err) < 0)
        return -1;
    agent.changes = boot_mount_root(err);
    if (agent.changes < 0 || boot_configure(err) < 0 || network_start(err) < 0 ||
        groups_init(&agent.groups, err) < 0)
        return -1;
    agent.terminals = open("/dev/pts", O_PATH | O_CLOEXEC);
    agent.greet = boot_greet;
    agent.begin_build = var_lib_unmount;
    if (is_template)
        boot_warm();
    else
        agent.warm = boot_warm;
    if (listen_and_announce(&agent, err) < 0)
        return -1;
    while (agent_step(&agent, err) == 0)
        continue;
    return -1;
}

/* The kernel runs "/proc/1/exe -q -- NAME" for a module that it wants: see CONFIG_MODPROBE_PATH. */
static int run_as_modprobe(const char *name)
{
    struct error err = {0};
    const int found = modules_load(name, &err);

    if (found < 0) {
        SCOPED_FD int log = open("/dev/kmsg", O_WRONLY | O_CLOEXEC);
        dprintf(log, "<3>mayfly-agent: %.900s\n", err.message);
    }
    return found > 0 ? 0 : 1;
}

int main(int argc, char **argv)
{
    char command_line[COMMAND_LINE_MAX];
    struct error err = {0};

    if (argc == 4 && !strcmp(argv[0], "/proc/1/exe"))
        return run_as_modprobe(argv[3]);
    if (!is_guest(command_line)) {
        fprintf(stderr, "mayfly-agent: this runs only as the first process of a mayfly guest\n");
        return 1;
    }
    run(has_word(command_line, "mayfly.template=1"), &err);
    dprintf(STDERR_FILENO, "<0>mayfly-agent: %.900s\n", err.message);
    reboot(RB_AUTOBOOT);
    return 1;
}
