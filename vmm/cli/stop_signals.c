#include "vmm/cli/stop_signals.h"

#include <signal.h>
#include <sys/signalfd.h>

int stop_signals_watch(struct error *err)
{
    struct sigaction hang_up;
    sigset_t signals;

    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    /* Leave SIGHUP ignored if it already is, as under nohup. */
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        sigaddset(&signals, SIGHUP);
    int fd = sigprocmask(SIG_BLOCK, &signals, NULL) < 0 ? -1 : signalfd(-1, &signals, SFD_CLOEXEC);
    return fd < 0 ? fail_errno(err, "cannot watch for signals") : fd;
}
