/* mayfly-gateway serve: runs the broker's errands.
 * mayfly-gateway jwks [rotate] [prepare] [drop-old]: does the work of `mayfly jwks`. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/reaper.h"
#include "vmm/egress/address.h"
#include "vmm/egress/gateway/gateway.h"
#include "vmm/egress/gateway/identity_keys.h"
#include "vmm/egress/worker.h"

static json_object *plan;

/* The rule that the errand names, if it allows the errand's endpoint. */
static json_object *check_gateway_request(const struct gateway_request *gateway_request)
{
    const char *host = gateway_request->endpoint.host;
    json_object *rule = plan_rule(plan, gateway_request->rule);
    char checked[HOST_SIZE];

    return rule && host_parse(host, strnlen(host, HOST_SIZE), checked) && !strcmp(host, checked) &&
                   rule_reaches(rule, &gateway_request->endpoint)
               ? rule
               : NULL;
}

static int dial(json_object *rule, const struct gateway_request *gateway_request,
                struct gateway_answer *answer, struct error *err)
{
    const struct endpoint *endpoint = &gateway_request->endpoint;
    const char *pinned = json_get_text(rule, "address");
    const bool plain_http = gateway_request->type == GATEWAY_DIAL_HTTP;
    const struct parent_proxy *proxy = parent_for(endpoint->host, plain_http);

    if (pinned) {
        struct endpoint place = {.port = endpoint->port};
        snprintf(place.host, sizeof(place.host), "%s", pinned);
        return dial_trusted(&place, answer->text, err);
    }
    if (address_is_plainly_private(endpoint->host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    if (!proxy)
        return dial_public(endpoint, answer->text, err);

    SCOPED_FD int socket = dial_trusted(&proxy->endpoint, answer->text, err);
    if (socket < 0 || (!plain_http && parent_tunnel(proxy, socket, endpoint, err) < 0))
        return fail_within(err, "the upstream proxy");
    if (plain_http) {
        answer->status = GATEWAY_PROXIED;
        snprintf(answer->text, sizeof(answer->text), "%s",
                 proxy->credentials.data ? proxy->credentials.data : "");
    }
    return fd_take(&socket);
}

static int run_gateway_request(const struct gateway_request *gateway_request, int64_t sandbox_end,
                               struct gateway_answer *answer, struct message_fds *fds,
                               struct error *err)
{
    json_object *rule = check_gateway_request(gateway_request);
    const char *secret = json_get_text(rule, "secret");

    if (secret && gateway_request->type == GATEWAY_SECRET) {
        /* The cause may name the host's files and commands, and the guest sees this. */
        if (secrets_get(secret, sandbox_end, answer->text, err) < 0)
            return fail(err, ERROR_HOST_ERROR, "the secret '%.100s' could not be renewed", secret);
        return 0;
    }
    if (!rule ||
        (gateway_request->type != GATEWAY_DIAL && gateway_request->type != GATEWAY_DIAL_HTTP))
        return fail(err, ERROR_DENIED, "no rule allows this host");
    fds->fds[0] = dial(rule, gateway_request, answer, err);
    fds->count = fds->fds[0] >= 0;
    return fds->count ? 0 : -1;
}

static void serve_channel(struct worker_connection *connection)
{
    const int channel = connection->fds.fds[0];
    struct gateway_request gateway_request;

    while (message_receive(channel, &gateway_request, sizeof(gateway_request), NULL, 0) ==
           sizeof(gateway_request)) {
        SCOPED_MESSAGE_FDS struct message_fds fds = {0};
        struct gateway_answer answer = {.status = GATEWAY_DONE};
        struct error err;

        if (run_gateway_request(&gateway_request, connection->notice.sandbox_end, &answer, &fds,
                                &err) < 0) {
            answer.status = err.code != ERROR_DENIED ? GATEWAY_FAILED : GATEWAY_DENIED;
            snprintf(answer.text, sizeof(answer.text), "%s", err.message);
        }
        const size_t size = offsetof(struct gateway_answer, text) + strlen(answer.text) + 1;
        if (message_send(channel, &answer, size, &fds, 0) < 0)
            return;
    }
}

static bool runs_commands(json_object *settings)
{
    json_object_object_foreach (json_get(settings, "sources", json_type_object), name, source) {
        (void)name;
        if (json_length(json_get(source, "from_command", json_type_array)) > 0)
            return true;
    }
    return false;
}

static int prepare(struct error *err)
{
    sigset_t none;

    sigemptyset(&none);
    signal(SIGTERM, SIG_DFL); /* the supervisor stops us with it */
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (worker_prepare(err) < 0 || !(plan = plan_read(EGRESS_PLAN_FD, err)))
        return -1;
    json_object *settings = json_get(plan, "private", json_type_object);
    /* Whatever a secret's command leaves running may serve its next run, and ends with the task. */
    if (runs_commands(settings) && reaper_enter(getppid()) < 0)
        return fail_errno(err, "cannot start a reaper for the secrets' commands");
    return parent_configure(settings, err) < 0 ? -1 : secrets_load(settings, err);
}

static int print_key_set(char **words, struct error *err)
{
    struct key_changes changes = {0};

    for (; *words; words++) {
        changes.rotate |= !strcmp(*words, "rotate");
        changes.prepare |= !strcmp(*words, "prepare");
        changes.drop_old |= !strcmp(*words, "drop-old");
    }
    SCOPED_JSON json_object *set = identity_key_set(changes, err);
    if (!set)
        return -1;
    if (puts(json_format(set, true, NULL)) < 0 || fflush(stdout))
        return fail_errno(err, "cannot print the key set");
    return 0;
}

int main(int argc, char **argv)
{
    struct error err;

    if (argc == 2 && !strcmp(argv[1], "serve")) {
        const bool failed = prepare(&err) < 0;
        worker_greet(failed, failed ? err.message : "");
        if (!failed)
            worker_serve(serve_channel, 1);
        /* Threads may still be in OpenSSL, which exit() would tear down. */
        _exit(failed ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    if (argc < 2 || strcmp(argv[1], "jwks") != 0)
        error_set(&err, ERROR_BAD_USAGE, GATEWAY_PROGRAM " is run by mayfly itself");
    else if (worker_prepare(&err) == 0 && print_key_set(argv + 2, &err) == 0)
        return 0;
    fprintf(stderr, "mayfly: %s\n", err.message);
    return EXIT_MAYFLY;
}
