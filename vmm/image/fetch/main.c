/* mayfly-fetch REGISTRY REPOSITORY [--plain-http] [--restricted] [--given]: the registry client.
 * The supervisor asks for files over the socket on stdin (vmm/image/protocol.h). It moves their
 * bytes and parses none of them. Under the name mayfly-login, the program is the client's
 * credential_process.h instead.
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/image/fetch/credential_process.h"
#include "vmm/image/fetch/registry.h"
#include "vmm/image/protocol.h"
#include "vmm/jail/networked.h"

extern const struct seccomp_filter seccomp_fetch;

static const char *const resolver_files[] = {"/etc/resolv.conf", "/etc/hosts",
                                             "/etc/host.conf",   "/etc/nsswitch.conf",
                                             "/etc/gai.conf",    "/etc/services"};

/* The entries of a folder of certificates are usually links, to anywhere. */
static int allow_certificates(const struct file_rules *rules, const char *folder, struct error *err)
{
    DIR *listing = folder ? opendir(folder) : NULL;
    int status = file_rules_allow(rules, folder, ACCESS_READ, err);
    char path[PATH_MAX];

    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; status == 0 && listing && (entry = readdir(listing));) {
        snprintf(path, sizeof(path), "%s/%s", folder, entry->d_name);
        if (*entry->d_name != '.')
            status = file_rules_allow(rules, path, ACCESS_READ, err);
    }
    if (listing)
        closedir(listing);
    return status;
}

static int confine(struct error *err)
{
    SCOPED_FILE_RULES struct file_rules rules = FILE_RULES_NONE;

    if (file_rules_begin(&rules, err) < 0 ||
        file_rules_allow(&rules, getenv("SSL_CERT_FILE"), ACCESS_READ, err) < 0 ||
        file_rules_allow(&rules, getenv("OPENSSL_CONF"), ACCESS_READ, err) < 0 ||
        allow_certificates(&rules, getenv("SSL_CERT_DIR"), err) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(resolver_files); i++) {
        if (file_rules_allow(&rules, resolver_files[i], ACCESS_READ, err) < 0)
            return -1;
    }
    if (jail_confine_networked(&rules, &seccomp_fetch, err) < 0)
        return fail_within(err, "cannot confine the registry client");
    return 0;
}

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
    const char *const *flags = (const char *const *)argv + 3;
    const bool is_restricted = text_list_has(flags, "--restricted");
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* it holds passwords */
    if (!strcmp(argv[0], LOGIN_PROCESS))
        return credential_process_serve(STDIN_FILENO, argv[1], argv[2], is_restricted,
                                        text_list_has(flags, "--given") ? FETCHER_FD_LOGIN : -1);
    registry.name = argv[1];
    registry.repository = argv[2];
    registry.plain_http = text_list_has(flags, "--plain-http");
    registry.is_restricted = is_restricted;

    bool served = registry_open(&registry, &err) == 0 && confine(&err) == 0 &&
                  serve(&registry, &sink, &err) == 0;
    registry_close(&registry);
    if (served)
        return 0;
    snprintf(failure.code, sizeof(failure.code), "%s", error_code_name(err.code));
    snprintf(failure.text, sizeof(failure.text), "%s", err.message);
    return image_message_send(STDIN_FILENO, &failure, -1) < 0 ? 2 : 1;
}
