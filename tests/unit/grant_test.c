/* Pinned addresses, a session's grant, and what the broker makes of a client's first bytes. */
#include "vmm/egress/grant.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/fd.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/sniff.h"
#include "vmm/egress/worker.h"
#include "vmm/policy/egress_rules.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

static json_object *plan_with(json_object *rules)
{
    json_object *plan = json_new_object();

    json_set(plan, "rules", rules);
    return plan;
}

static json_object *match(json_object *plan, const char *target)
{
    struct endpoint endpoint;
    const char *reason;

    assert_true(endpoint_parse(target, strlen(target), 0, &endpoint));
    const ssize_t index = plan_match(plan, &endpoint, NULL, NULL, &reason);
    return index < 0 ? NULL : plan_rule(plan, (size_t)index);
}

static bool allow(json_object *plan, const char *const *hosts)
{
    const char *refused;
    SCOPED_JSON json_object *grant =
        egress_hosts_within(json_get(plan, "rules", json_type_array), hosts, &refused);

    if (grant)
        grant_set(grant);
    return grant;
}

static int forget_grant(UNUSED void **state)
{
    grant_set(NULL);
    return 0;
}

static void test_only_an_address_may_follow_a_host(UNUSED void **state)
{
    struct requested_host host;
    struct error err;

    assert_int_equal(requested_host_parse("*.A.test:5=[0::1]", false, &host, &err), 0);
    assert_string_equal(host.endpoint.host, "*.a.test");
    assert_string_equal(host.address, "::1");
    for (const char *const *bad = LIST("a=", "a=b", "a=1.2.3.4:5", "=1.2.3.4", "a=::1=::1"); *bad;
         bad++)
        assert_int_equal(requested_host_parse(*bad, false, &host, &err), -1);
}

static void test_an_address_applies_to_a_secret_and_beats_a_wildcard(UNUSED void **state)
{
    const struct requested_egress requested = {
        .allow = LIST("*.test", "a.test=192.0.2.1", "b.test=192.0.2.2"),
        .secrets = LIST("T@a.test")};
    const char *refused;
    SCOPED_JSON json_object *plan = plan_with(egress_rules_for(NULL, NULL, &requested, &refused));

    assert_string_equal(json_get_text(match(plan, "a.test:443"), "secret"), "T");
    assert_string_equal(json_get_text(match(plan, "a.test:443"), "address"), "192.0.2.1");
    assert_null(json_get_text(match(plan, "a.test:80"), "secret"));
    assert_string_equal(json_get_text(match(plan, "b.test:80"), "address"), "192.0.2.2");
    assert_null(json_get_text(match(plan, "c.test:80"), "address"));
}

static void test_a_grant_stays_within_its_policy(UNUSED void **state)
{
    struct egress_rule rules[] = {{.host = "*.a.test", .next = rules + 1},
                                  {.host = "db.test", .port = 5, .address = "192.0.2.1"}};
    const struct policy policy = {.egress = rules};
    const struct requested_egress nothing = {0};
    SCOPED_JSON json_object *plan = plan_with(egress_rules_of_session(&policy, NULL, &nothing));
    const char *refused;

    for (const char *const *wide = LIST("*.test", "a.test", "x.a.test:22", "db.test",
                                        "db.test:5=192.0.2.2", "x.a.test=192.0.2.1");
         *wide; wide++) {
        assert_false(allow(plan, LIST("x.a.test", *wide)));
        assert_null(egress_rules_for(&policy, NULL,
                                     &(struct requested_egress){.allow = LIST(*wide)}, &refused));
    }
    assert_true(allow(plan, LIST("x.a.test:443", "db.test:5=192.0.2.1")));
    assert_true(match(plan, "x.a.test:443") && match(plan, "db.test:5"));
    assert_true(!match(plan, "x.a.test:80") && !match(plan, "y.a.test:443"));
    assert_true(plan_allows_host(plan, "x.a.test") && !plan_allows_host(plan, "y.a.test"));
    assert_true(allow(plan, (const char *[]){NULL}));
    assert_true(!match(plan, "db.test:5") && !plan_allows_host(plan, "db.test"));
}

static void test_with_no_policy_a_grant_may_have_any_host(UNUSED void **state)
{
    const struct requested_egress first = {.secrets = LIST("T@a.test")};
    SCOPED_JSON json_object *plan = plan_with(egress_rules_of_session(NULL, NULL, &first));

    assert_true(allow(plan, LIST("b.test:22=192.0.2.1")));
    assert_true(match(plan, "b.test:22") && !match(plan, "b.test:23") &&
                !match(plan, "a.test:443"));
    assert_string_equal(grant_find(&(struct endpoint){"b.test", 22}).address, "192.0.2.1");
    assert_false(plan_allows_host(plan, ""));
    assert_true(allow(plan, LIST("a.test")));
    assert_string_equal(json_get_text(match(plan, "a.test:443"), "secret"), "T");
}

static void test_what_a_web_server_would_accept_is_sniffed(UNUSED void **state)
{
    static const struct {
        const char *start;
        enum sniffed protocol;
    } cases[] = {{"GET / HTTP/1.1\r\n", SNIFFED_HTTP},
                 {"\r\n get\t/\thttp/1.0\n", SNIFFED_HTTP},
                 {"\x16\3\1", SNIFFED_TLS},
                 {"\x15\3\1", SNIFFED_TLS},
                 {"\x16\2\1", SNIFFED_TLS},
                 {"GET / HTTP/1.1", SNIFFED_NOTHING_YET},
                 {"", SNIFFED_NOTHING_YET},
                 {"SSH-2.0-x\r\n", SNIFFED_OTHER},
                 {"*1\r\n", SNIFFED_OTHER},
                 {"OPTIONS * RTSP/1.0\r\n", SNIFFED_OTHER},
                 {"\x10\x0c", SNIFFED_OTHER}};

    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        assert_int_equal(sniff(cases[i].start, strlen(cases[i].start)), cases[i].protocol);
}

/* Whether a worker with no hosts takes a grant that its supervisor sends it. */
static bool takes_sent_grant(enum worker_role role)
{
    static const char grant[] = "{\"hosts\":[{\"host\":\"a.test\"}]}";
    const pid_t pid = fork();
    int status;

    if (pid == 0) {
        const struct connection_message message = {.changes_grant = true};
        const struct message_fds file = {{memfd_create("grant", 0)}, 1};
        int ends[2];

        if (fd_write_at(file.fds[0], grant, strlen(grant), 0) < 0 ||
            socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) < 0 ||
            message_send(ends[0], &message, sizeof(message), &file, 0) < 0 ||
            shutdown(ends[0], SHUT_WR) < 0 || fcntl(ends[0], F_DUPFD, EGRESS_FOLDER_FD + 1) < 0 ||
            dup2(ends[1], EGRESS_CONTROL_FD) < 0 || dup2(STDERR_FILENO, EGRESS_FOLDER_FD) < 0)
            _exit(2);
        grant_set(json_new_array());
        worker_serve(NULL, role);
        _exit(grant_has_host("a.test") ? 1 : 0);
    }
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) < 2);
    return WEXITSTATUS(status);
}

static void test_the_gateway_takes_no_grant_from_the_supervisor(UNUSED void **state)
{
    assert_true(takes_sent_grant(WORKER_BROKER));
    assert_false(takes_sent_grant(WORKER_GATEWAY));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_an_address_may_follow_a_host),
        cmocka_unit_test(test_an_address_applies_to_a_secret_and_beats_a_wildcard),
        cmocka_unit_test_teardown(test_a_grant_stays_within_its_policy, forget_grant),
        cmocka_unit_test_teardown(test_with_no_policy_a_grant_may_have_any_host, forget_grant),
        cmocka_unit_test(test_the_gateway_takes_no_grant_from_the_supervisor),
        cmocka_unit_test(test_what_a_web_server_would_accept_is_sniffed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
