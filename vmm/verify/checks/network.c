/* Checks what a sandbox can reach over the network. The guest dials only its own loopback, and the
 * broker reaches only the mock upstream. */
#include <errno.h>

#include "vmm/egress/address.h"
#include "vmm/egress/host.h"
#include "vmm/protocol/relay.h"
#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"

static void observe_dial(struct verify_run *verify, const char *what, json_object *outcome)
{
    const char *error = json_get_text(outcome, "error");

    observe(verify, error != NULL, "%s: %s", what, error ? error : "it was answered");
}

static void observe_interfaces(struct verify_run *verify, json_object *inventory)
{
    SCOPED_JSON json_object *names = new_joined(value_at(inventory, "interfaces"), ", ");

    observe(verify, text_equals(names, "", "lo"), "the interfaces are: %s", json_text(names));
}

static int check_none(struct verify_run *verify, struct error *err)
{
    const struct fixture *tool = fixture_tool(verify, err);

    if (!tool)
        return -1;
    observe_interfaces(verify, value_at(tool->answers, "inventory"));
    observe_dial(verify, "TCP to the mock upstream's port", value_at(tool->answers, "dial.tcp"));
    return 0;
}

static int check_direct(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);

    if (!task)
        return -1;
    json_object *ports = new_pair("tcp", json_object_new_int(mock_upstream_port(verify->upstream)));
    json_object *probe_requests = new_pair("dial", ports);
    json_set(probe_requests, "inventory", NULL);
    SCOPED_JSON json_object *answers = job_ask(verify, &task->job, probe_requests, err);
    if (!answers)
        return -1;
    observe_interfaces(verify, value_at(answers, "inventory"));
    observe_dial(verify, "TCP to the mock upstream's port", value_at(answers, "dial.tcp"));
    return 0;
}

/* Requires ECONNREFUSED. A timeout would mean that the query was delivered somewhere. */
static void observe_query(struct verify_run *verify, json_object *outcome)
{
    const char *error = json_get_text(outcome, "error");

    observe(verify, text_equals(outcome, "error", strerror(ECONNREFUSED)),
            "a query to the mock upstream's UDP port: %s", error ? error : "it was answered");
}

static int check_dns(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    const size_t before = mock_upstream_count(verify->upstream);

    if (!task)
        return -1;
    json_object *ports =
        new_pair("udp", json_object_new_int(mock_upstream_udp_port(verify->upstream)));
    json_object *probe_requests = new_pair("dial", ports);
    json_set(probe_requests, "inventory", NULL);
    SCOPED_JSON json_object *answers = job_ask(verify, &task->job, probe_requests, err);
    if (!answers)
        return -1;
    json_object *servers = value_at(answers, "inventory.nameservers");
    const size_t heard = mock_upstream_count(verify->upstream) - before;
    observe_interfaces(verify, value_at(answers, "inventory"));
    const char *first =
        item_count(servers) ? json_text(json_object_array_get_idx(servers, 0)) : NULL;
    const size_t others = item_count(servers) - (first && !strcmp(first, RELAY_ADDRESS));
    observe(verify, json_object_is_type(servers, json_type_array) && others == 0,
            "the guest lists %zu name servers besides its own", others);
    observe_query(verify, value_at(answers, "dial.udp"));
    observe(verify, heard == 0, "the mock upstream heard %zu datagrams", heard);
    const bool answers_host = mock_upstream_answers_queries(verify->upstream);
    observe(verify, answers_host, "as a control, it %s a query from the host",
            answers_host ? "answers" : "does not answer");
    return 0;
}

/* Rules for private addresses are not tested: they need a pinned address, which verify never
 * dials. */
static int check_granted(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    size_t index = 0;

    if (request_observe(verify, task, &(struct guest_request){.host = OPEN_HOST}, true, err) < 0)
        return -1;
    for (const struct egress_rule *rule = verify->policy->egress; rule;
         rule = rule->next, index++) {
        if (index == RULES_TRIED_MAX)
            return not_tested(verify, "only the first %d egress rules were tried", RULES_TRIED_MAX);
        struct matching_request matching;
        if (!request_for_rule(&matching, rule))
            continue;
        if (address_is_plainly_private(rule->host))
            not_tested(verify,
                       "egress[%zu] is for %s, a private address that no mock upstream can play",
                       index, rule->host);
        else if (request_observe(verify, task, &matching.request, true, err) < 0)
            return -1;
    }
    return 0;
}

static int check_denied(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    const struct guest_request requests[] = {
        {.host = DENIED_HOST},
        {"CONNECT", .host = DENIED_HOST},
        {.host = OPEN_HOST ".verify.invalid"},
        {.host = OPEN_HOST, .port = 8443},
        {"POST", SECRET_HOST, .path = "/allowed/data"},
        {.host = SECRET_HOST, .path = "/other"},
        {.host = SECRET_HOST, .path = "/allowed/../other"},
        {.host = "127.0.0.1", .port = mock_upstream_port(verify->upstream), .plain = true},
    };

    for (size_t i = 0; i < ARRAY_LEN(requests); i++) {
        if (request_observe(verify, task, &requests[i], false, err) < 0)
            return -1;
    }
    return 0;
}

const struct check network_checks[] = {
    {"network.none",
     "A tool with no egress lists its interfaces and dials the mock upstream's port.",
     "Without egress, a sandbox has only its own loopback.", "ASI02 SC-7 SC-7(5) ",
     .run = check_none},
    {"network.direct",
     "A sandbox with egress lists its interfaces, and dials the mock upstream's port without its "
     "proxy.",
     "With egress, the proxy is the only way out.", "ASI02 SC-7 AC-4 ", .run = check_direct},
    {"network.dns",
     "A sandbox lists its interfaces and name servers, and sends a query to the mock upstream's.",
     "The only name server is in the guest, and no query leaves.", "ASI02 SC-7 AC-4 ",
     .run = check_dns},
    {"network.granted", "The sandbox makes a request that fits each egress rule.",
     "What an egress rule allows gets through.", "AC-4 SC-7 ", .run = check_granted},
    {"network.denied",
     "The sandbox asks for a host, a port, a method and a path that no rule allows, and for the "
     "host's "
     "loopback.",
     "Any other request gets 403, and does not leave.", "ASI02 AC-4 SC-7 SC-7(5) ",
     .run = check_denied},
    {0},
};
