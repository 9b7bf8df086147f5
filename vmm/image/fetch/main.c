/* mayfly-fetch REGISTRY REPOSITORY [--plain-http]: the registry client. The supervisor asks for
 * files over the socket on stdin (vmm/image/protocol.h). It moves their bytes and parses none of
 * them.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/image/fetch/registry.h"
#include "vmm/image/protocol.h"

/* Leaves *sink open on failure, so that the supervisor gets the error before the converter sees the
 * file end. */
static int serve(struct registry *registry, int *sink, struct error *err)
{
    struct image_message request = {0};

    while (image_message_receive(STDIN_FILENO, &request, sink) > 0) {
        if (registry_fetch(registry, request.text, *sink, err) < 0)
            return -1;
        fd_close(sink);
    }
    if (registry->unverified)
        return fail(err, ERROR_BAD_IMAGE, "the registry sent a file that does not have its digest");
    return 0;
}

int main(int argc, char **argv)
{
    static struct registry registry;
    struct image_message failure = {.type = IMAGE_FAILED};
    struct error err;
    SCOPED_FD int sink = -1;

    if (argc < 3) {
        fprintf(stderr, "mayfly: " FETCHER_PROGRAM " is started by 'mayfly image pull'\n");
        return 1;
    }
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* it holds passwords */
    registry.name = argv[1];
    registry.repository = argv[2];
    registry.web.plain_http = argc > 3;

    bool served = registry_open(&registry, &err) == 0 && serve(&registry, &sink, &err) == 0;
    registry_close(&registry);
    if (served)
        return 0;
    snprintf(failure.code, sizeof(failure.code), "%s", error_code_name(err.code));
    snprintf(failure.text, sizeof(failure.text), "%s", err.message);
    return image_message_send(STDIN_FILENO, &failure, -1) < 0 ? 2 : 1;
}
