/* mayfly-gateway serve: serves the broker's requests for connections and secrets.
 *
 * mayfly-gateway jwks [rotate] [prepare] [drop-old]: implements `mayfly jwks`. */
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
#include "vmm/egress/grant.h"
#include "vmm/egress/worker.h"

static json_object *plan;

/* Returns the rule that the request names, or NULL unless that rule allows its endpoint. */
static json_object *check_request(const struct gateway_request *request)
{
    const char *host = request->endpoint.host;
    json_object *rule = plan_rule(plan, request->rule);
    char checked[HOST_SIZE];

    return rule && host_parse(host, strnlen(host, HOST_SIZE), checked) && !strcmp(host, checked) &&
                   rule_covers(rule, &request->endpoint)
               ? rule
               : NULL;
}

static int dial(json_object *rule, const struct gateway_request *request,
                struct gateway_answer *answer, struct error *err)
{
    const struct endpoint *endpoint = &request->endpoint;
    const struct granted granted = grant_find(endpoint);
    const char *pinned = *granted.address ? granted.address : json_get_text(rule, "address");
    const bool plain_http = request->type == GATEWAY_DIAL_HTTP;
    const struct parent_proxy *proxy = parent_for(endpoint, plain_http);

    if (pinned && *pinned) {
        struct endpoint pinned_endpoint = {.port = endpoint->port};
        snprintf(pinned_endpoint.host, sizeof(pinned_endpoint.host), "%s", pinned);
        return dial_trusted(&pinned_endpoint, answer->text, err);
    }
    if (address_is_plainly_private(endpoint->host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    if (!proxy)
        return dial_public(endpoint, answer->text, err);

    const bool takes_requests =
        plain_http && (proxy->protocol == PROXY_HTTP || proxy->protocol == PROXY_HTTPS);
    SCOPED_FD int socket = dial_trusted(&proxy->endpoint, answer->text, err);
    if (socket < 0 ||
        (proxy->protocol == PROXY_HTTPS &&
         parent_tls_start(proxy->endpoint.host, &socket, err) < 0) ||
        (!takes_requests && parent_tunnel(proxy, socket, endpoint, err) < 0))
        return fail_within(err, "the upstream proxy");
    if (takes_requests) {
        answer->status = GATEWAY_PROXIED;
        snprintf(answer->text, sizeof(answer->text), "%s",
                 proxy->basic.size ? proxy->basic.data : "");
    }
    return fd_take(&socket);
}

static int handle_request(const struct gateway_request *request, int64_t sandbox_end,
                          struct gateway_answer *answer, struct message_fds *fds, struct error *err)
{
    json_object *rule = check_request(request);
    const char *secret = json_get_text(rule, "secret");

    if (secret && request->type == GATEWAY_SECRET) {
        /* The guest sees this message, so leave out the cause: it may name host files and
         * commands. */
        if (secrets_get(secret, sandbox_end, answer->text, err) < 0)
            return fail(err, ERROR_HOST_ERROR, "the secret '%.100s' could not be renewed", secret);
        return 0;
    }
    if (!rule || (request->type != GATEWAY_DIAL && request->type != GATEWAY_DIAL_HTTP))
        return fail(err, ERROR_DENIED, "no rule allows this host");
    fds->fds[0] = dial(rule, request, answer, err);
    fds->count = fds->fds[0] >= 0;
    return fds->count ? 0 : -1;
}

static void serve_channel(struct worker_connection *connection)
{
    const int channel = connection->fds.fds[0];
    struct gateway_request request;

    while (message_receive(channel, &request, sizeof(request), NULL, 0) == sizeof(request)) {
        SCOPED_MESSAGE_FDS struct message_fds fds = {0};
        struct gateway_answer answer = {.status = GATEWAY_DONE};
        struct error err;

        worker_follow_grant();
        if (handle_request(&request, connection->message.sandbox_end, &answer, &fds, &err) < 0) {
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
    grant_set(json_get(plan, "hosts", json_type_array));
    json_object *settings = json_get(plan, "private", json_type_object);
    /* A secret's command may leave processes running for its next run to use. The reaper ends them
     * with the sandbox. */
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
            worker_serve(serve_channel, WORKER_GATEWAY);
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
