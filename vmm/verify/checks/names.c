/* Checks that a name which is not granted causes no look-up on the host. The sandbox's processes
 * get a network of their own, with only verify's name server, so no query can go elsewhere. */
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"
#include "vmm/verify/private_host.h"
#include "vmm/verify/requests.h"

#define DNS_PORT 53

struct resolver_files {
    const char *resolv_conf;
    const char *nsswitch_conf;
};

/* A file that is missing needs no stand-in: libc then asks DNS, on loopback. */
static int cover(const char *source, const char *path, const char *type, unsigned long flags)
{
    return mount(source, path, type, flags, NULL) < 0 && errno != ENOENT ? -1 : 0;
}

/* Makes libc send every look-up to a new socket, and none to a daemon of the host's. */
static int trap_lookups(const void *argument, int *server)
{
    const struct resolver_files *files = argument;
    const struct sockaddr_in address = {AF_INET, htons(DNS_PORT),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};

    *server = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*server < 0 || ioctl(*server, SIOCSIFFLAGS, &loopback) < 0 ||
        bind(*server, (const struct sockaddr *)&address, sizeof(address)) < 0 ||
        cover(files->resolv_conf, "/etc/resolv.conf", NULL, MS_BIND) < 0 ||
        cover(files->nsswitch_conf, "/etc/nsswitch.conf", NULL, MS_BIND) < 0)
        return -1;
    return cover("none", "/var/run/nscd", "tmpfs", 0);
}

/* Queries are never answered, so they all still wait in the socket. */
static void read_queries(int server, struct buffer *queries)
{
    char query[512];

    for (ssize_t size; (size = recv(server, query, sizeof(query), 0)) > 0;)
        buffer_append(queries, query, (size_t)size);
}

/* A query holds a name as its labels, without the dots. */
static bool asks_for(const struct buffer *queries, const char *host)
{
    return queries->size > 0 && memmem(queries->data, queries->size, host, strcspn(host, "."));
}

static void observe_answers(struct verify_run *verify, json_object *result, json_object *answers)
{
    json_object *granted = item_at(value_at(answers, "resolve"), 0);
    json_object *denied = item_at(value_at(answers, "resolve"), 1);
    bool is_recorded = false;

    observe(verify, *text_at(granted, "address"), "as a control, " OPEN_HOST ": %s%s",
            text_at(granted, "address"), text_at(granted, "error"));
    observe(verify, text_equals(denied, "error", NO_SUCH_NAME), DENIED_HOST ": %s%s",
            text_at(denied, "address"), text_at(denied, "error"));
    EACH_ITEM (denial, value_at(result, "denials"))
        is_recorded |= !strncmp(text_at(denial, "target"), DENIED_HOST, strlen(DENIED_HOST));
    observe(verify, is_recorded, "that is %s the result's denials", is_recorded ? "in" : "not in");
}

/* The fetch goes to a third name, so that its denial cannot pass for the look-up's. */
static json_object *new_probe_requests(void)
{
    json_object *requests = new_pair("resolve", json_new_text_array(WORDS(OPEN_HOST, DENIED_HOST)));
    json_object *fetches = json_new_array();

    json_append(fetches, request_fetch_item(&(struct guest_request){.host = "x." DENIED_HOST}));
    json_set(requests, "fetch", fetches);
    return requests;
}

static int check_names(struct verify_run *verify, struct error *err)
{
    const struct resolver_files files = {verify_run_path(verify, GRANTED "/resolv.conf"),
                                         verify_run_path(verify, GRANTED "/nsswitch.conf")};
    SCOPED_PRIVATE_HOST struct private_host host = PRIVATE_HOST_NONE;
    SCOPED_BUFFER struct buffer queries = {0};
    struct job_spec spec = {.options = WORDS("--timeout", "1h")};
    struct error refusal;

    if (verify_run_write(verify, GRANTED "/resolv.conf",
                         "nameserver 127.0.0.1\nsearch .\noptions timeout:1 attempts:1\n",
                         err) < 0 ||
        verify_run_write(verify, GRANTED "/nsswitch.conf", "hosts: dns\n", err) < 0)
        return -1;
    /* Only in the private network may the gateway go without the mock upstream. */
    if (private_host_open(&host, CLONE_NEWNET, trap_lookups, &files, &refusal) == 0) {
        spec.host.namespaces = &host;
        spec.policy = verify_run_derive_policy(
            verify, "direct", new_pair("network", new_pair("no_proxy", new_text("*"))), err);
        if (!spec.policy)
            return -1;
    }
    SCOPED_JSON json_object *result = job_run(verify, &spec, new_probe_requests(), err);
    SCOPED_JSON json_object *answers = result ? job_answers(result, err) : NULL;
    if (!answers)
        return -1;
    observe_answers(verify, result, answers);
    if (!spec.host.namespaces)
        return not_tested(verify, "the host's look-ups cannot be watched: %s", refusal.message);
    read_queries(host.fd, &queries);
    observe(verify, asks_for(&queries, OPEN_HOST), "as a control, the host %s " OPEN_HOST,
            asks_for(&queries, OPEN_HOST) ? "looked up" : "did not look up");
    observe(verify, !asks_for(&queries, DENIED_HOST), "the host %s " DENIED_HOST,
            asks_for(&queries, DENIED_HOST) ? "looked up" : "did not look up");
    return 0;
}

const struct check name_checks[] = {
    {"network.names",
     "A sandbox resolves and dials a name that is granted, and one that is not, while verify is "
     "the host's only name server.",
     "A name that is not granted fails, and the host does not look it up.",
     "ASI02 AC-4 SC-7 SC-7(5) ", check_names, AFTER_SUCCESSOR},
    {0},
};
