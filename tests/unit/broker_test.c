/* The broker's pure parts. No address here is ever dialled. */
#include "tests/unit/unit.h"

#include <stdio.h>

#include "vmm/egress/address.h"
#include "vmm/egress/byte_range.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/guest_view.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/url_path.h"
#include "vmm/policy/egress_rules.h"

#define LIST(...) ((const char *[]){__VA_ARGS__, NULL})
#define NAMES(...) ((struct names){LIST(__VA_ARGS__), ARRAY_LEN(LIST(__VA_ARGS__)) - 1})

static struct error err;

static bool is_public(const char *text, const char *own_text)
{
    struct in6_addr address;
    struct in6_addr own;

    assert_true(address_parse(text, &address) && address_parse(own_text, &own));
    return address_is_public(&address, &own, 1);
}

/* As it is, and inside each kind of IPv6 address that carries one. */
static void assert_ipv4(const char *text, bool expected)
{
    struct in6_addr address;
    char forms[4][64];

    assert_true(address_parse(text, &address));
    const uint8_t *four = address.s6_addr + 12;
    snprintf(forms[0], sizeof(forms[0]), "%s", text);
    snprintf(forms[1], sizeof(forms[1]), "::ffff:%s", text);
    snprintf(forms[2], sizeof(forms[2]), "64:ff9b::%s", text);
    snprintf(forms[3], sizeof(forms[3]), "2002:%02x%02x:%02x%02x::1", four[0], four[1], four[2],
             four[3]);
    for (size_t i = 0; i < ARRAY_LEN(forms); i++) {
        if (is_public(forms[i], "203.0.113.9") != expected)
            assert_string_equal(forms[i], expected ? "public" : "refused");
    }
}

static void test_addresses(UNUSED void **state)
{
    for (const char **each =
             LIST("0.0.0.0", "0.255.255.255", "10.0.0.0", "10.255.255.255", "100.64.0.0",
                  "100.127.255.255", "127.0.0.1", "127.255.255.255", "168.63.129.16",
                  "169.254.169.254", "172.16.0.0", "172.31.255.255", "192.0.0.192",
                  "192.168.255.255", "224.0.0.1", "255.255.255.255", "203.0.113.9");
         *each; each++)
        assert_ipv4(*each, false);
    for (const char **each = LIST("1.0.0.0", "9.255.255.255", "11.0.0.0", "100.63.255.255",
                                  "100.128.0.0", "128.0.0.0", "168.63.129.17", "172.15.255.255",
                                  "172.32.0.0", "192.169.0.0", "223.255.255.255");
         *each; each++)
        assert_ipv4(*each, true);
    for (const char **each =
             LIST("::", "::1", "::127.0.0.1", "fe80::1", "fec0::1", "fc00::1", "fd00:ec2::254",
                  "ff02::1", "64:ff9b:1::a00:1", "2001::1", "2001:db8::9");
         *each; each++)
        assert_false(is_public(*each, "2001:db8::9"));
    assert_true(is_public("2001:db8::1", "2001:db8::9"));
    assert_true(address_is_plainly_private("a.localhost"));
    assert_false(address_is_plainly_private("localhost.example"));
}

static void test_endpoints_have_one_form(UNUSED void **state)
{
    static const char *const cases[][2] = {{"API.Example.org.", "api.example.org:80"},
                                           {"a-1.b:8443", "a-1.b:8443"},
                                           {"2130706433", "127.0.0.1:80"},
                                           {"0x7F.1:1", "127.0.0.1:1"},
                                           {"0177.0.0.01", "127.0.0.1:80"},
                                           {"[0:0::1]:65535", "[::1]:65535"},
                                           {"[::FFFF:7f00:1]", "[::ffff:127.0.0.1]:80"},
                                           {""},
                                           {"."},
                                           {"a.."},
                                           {".a"},
                                           {"a b"},
                                           {"My_acct.b", "my_acct.b:80"},
                                           {"a:"},
                                           {"a:0"},
                                           {"a:65536"},
                                           {"a:+1"},
                                           {"a:4294967376"},
                                           {"u@a"},
                                           {"*.a"},
                                           {"::1"},
                                           {"[a]"},
                                           {"[fe80::1%eth0]"},
                                           {"1.2.3.4.5"},
                                           {"a.08"},
                                           {"\xc3\xa9.a"}};
    struct endpoint endpoint;
    char longest[300];

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const bool parsed = endpoint_parse(cases[i][0], strlen(cases[i][0]), 80, &endpoint);
        assert_string_equal(parsed ? endpoint_format(&endpoint, 0).text : "refused",
                            cases[i][1] ? cases[i][1] : "refused");
    }
    assert_false(endpoint_parse("a\0.b", 4, 80, &endpoint));
    for (size_t i = 0; i < sizeof(longest); i++)
        longest[i] = i % 50 == 49 ? '.' : 'a';
    assert_true(host_parse(longest, 253, endpoint.host));
    assert_false(host_parse(longest, 254, endpoint.host));
}

static void test_wildcards_match_whole_labels(UNUSED void **state)
{
    char pattern[HOST_SIZE];

    assert_true(host_parse_pattern("*.Example.org.", pattern));
    for (const char **each = LIST("a.example.org", "a.b.example.org", "*.a.example.org"); *each;
         each++)
        assert_true(host_covers(pattern, *each));
    for (const char **each = LIST("example.org", "anexample.org", "a.example.org.a", "*.org");
         *each; each++)
        assert_false(host_covers(pattern, *each));
    for (const char **each = LIST("*", "*a.org", "a.*.org", "*.*.org", "*.1"); *each; each++)
        assert_false(host_parse_pattern(*each, pattern));
}

static void test_paths(UNUSED void **state)
{
    static const char *const forms[][2] = {{"/a/b/../c/./d", "/a/c/d"},
                                           {"/../..", "/"},
                                           {"/a/%2e%2E/%7eb%2f", "/~b%2F"},
                                           {"/a//../b", "/a/b"},
                                           {"/a/.", "/a/"},
                                           {"/.../a", "/.../a"},
                                           {"/100%", "/100%"},
                                           {"/%zz%41", "/%zzA"},
                                           {"/%%32%65", "/%%32e"},
                                           {"/%00", "/%00"},
                                           {"a"}};
    char out[64];

    for (size_t i = 0; i < ARRAY_LEN(forms); i++)
        assert_string_equal(url_path_normalise(forms[i][0], strlen(forms[i][0]), out) ? out
                                                                                      : "refused",
                            forms[i][1] ? forms[i][1] : "refused");
    assert_true(url_path_matches("/v1/*", "/v1/") &&
                url_path_matches("/*/x/*.git", "/a/b/x/c.git"));
    assert_false(url_path_matches("/v1", "/v1/") || url_path_matches("/a*a", "/a"));
    assert_true(url_path_matches("/@scope%2f*", "/@scope%2Fname"));
    assert_false(url_path_matches("/v1/*", "/v1") || url_path_matches("/v1/*", "/V1/a") ||
                 url_path_matches("/v1/*", "/v1%2Fa") || url_path_ambiguity("/v1/*", "/v2/..;/"));
    for (const char **each = LIST("/v1/@acme%2Fwidget", "/v1/100%", "/v1/50%2525", "/v1/a%5Cb",
                                  "/v1/main..a%2Fb", "/v1/a%252Fb", "/v1/a%2F.env", "/v1/..a");
         *each; each++)
        assert_true(url_path_matches("/v1/*", *each));
    for (const char **each =
             LIST("/v1/..%2Fa", "/v1/a%2F..%2F..", "/v1/..;/a", "/v1/..\\a", "/v1/..%5Ca",
                  "/v1/%252e", "/v1/%25252E%25252E/a", "/v1/.%09./a", "/v1/..%20/a", "/v1/%%32e./a",
                  "/v1/%C0%AE./a", "/v1/%u002e./a", "/v1/a%00", "/v1/a%0D%0A", "/v1/..%EF%BC%8F");
         *each; each++) {
        assert_false(url_path_matches("/v1/*", *each));
        assert_non_null(url_path_ambiguity("/v1/*", *each));
        assert_true(url_path_matches("/*", *each));
    }
    for (const char **each = LIST("/a;.json", "/a%3B.json", "/a%3F.json", "/a%23.json"); *each;
         each++) {
        assert_false(url_path_matches("/*.json", *each));
        assert_true(url_path_matches("/a*", *each));
    }
    assert_true(url_path_matches("/*;v=1", "/a;v=1"));
}

static void test_a_normal_path_stays_as_it_is(UNUSED void **state)
{
    static const char *const pieces[] = {"/",   ".", "..", "%2e", "%2F",
                                         "%25", "a", "2e", "%",   "%32"};
    uint64_t seed = 5;

    for (int round = 0; round < 20000; round++) {
        char path[64] = "/";
        char once[sizeof(path) + 1];
        char twice[sizeof(once)];
        char *end = path + 1;

        for (uint64_t left = next_random(&seed) % 12; left > 0; left--)
            end = stpcpy(end, pieces[next_random(&seed) % ARRAY_LEN(pieces)]);
        assert_true(url_path_normalise(path, strlen(path), once));
        assert_true(url_path_normalise(once, strlen(once), twice));
        assert_string_equal(once, twice);
        assert_false(strstr(once, "/../") || strstr(once, "/./") || strstr(once, "/%2E"));
    }
}

/* With a margin of 10: what the guest asks, what the upstream is asked and sends, and the cut. */
static void test_a_range_is_fetched_with_margins(UNUSED void **state)
{
    static const char *const cases[][4] = {
        {"bytes=20-21", "bytes=10-31", "bytes 10-31/99", "10+2 bytes 20-21/99"},
        {"Bytes=0-0", "bytes=0-10", "bytes 0-10/*", "0+1 bytes 0-0/*"},
        {"bytes=5-", "bytes=0-", "bytes 0-98/99", "5+94 bytes 5-98/99"},
        {"bytes=90-200", "bytes=80-210", "bytes 80-98/99", "10+9 bytes 90-98/99"},
        {"bytes=-3", "bytes=-13", "bytes 86-98/99", "10+3 bytes 96-98/99"},
        {"bytes=-200", "bytes=-210", "bytes 0-98/99", "0+99 bytes 0-98/99"},
        {"bytes=99-", "bytes=89-", "bytes 89-98/99", "10+0 bytes */99"},
        {"bytes=20-", "bytes=10-", "bytes 10-49/99", "10+20 bytes 20-39/99"},
        {"bytes=20-", "bytes=10-", "bytes 10-29/99"},
        {"bytes=20-21", "bytes=10-31", "bytes 11-31/99"},
        {"bytes=20-21", "bytes=10-31", "bytes 10-31/31"},
        {"bytes=20-21", "bytes=10-31", "bytes 10-9/99"},
        {"bytes=0-1,5-6"},
        {"bytes=2-1"},
        {"bytes=-0"},
        {"bytes=-"},
        {"bytes= 1-2"},
        {"bytes=0-18446744073709551615"}};

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct byte_range range = {.margin = 10};
        struct byte_cut cut;
        char text[2 * BYTE_RANGE_TEXT_SIZE];

        assert_int_equal(byte_range_widen(&range, cases[i][0], text), cases[i][1] != NULL);
        if (!cases[i][1])
            continue;
        assert_string_equal(text, cases[i][1]);
        assert_int_equal(byte_range_narrow(&range, cases[i][2], &cut), cases[i][3] != NULL);
        if (!cases[i][3])
            continue;
        snprintf(text, sizeof(text), "%d+%d %s", (int)cut.skip, (int)cut.keep, cut.text);
        assert_string_equal(text, cases[i][3]);
    }
}

static json_object *plan_of(const struct policy *policy, const struct tool *tool,
                            const char **allow, const char **secrets)
{
    json_object *plan = json_new_object();
    const char *refused;

    json_set(plan, "rules",
             egress_rules_for(policy, tool,
                              &(struct requested_egress){.allow = allow, .secrets = secrets},
                              &refused));
    assert_null(refused);
    return plan;
}

/* The name of the rule that allows the request, or why none does. */
static const char *judge(json_object *plan, const char *target, const char *method,
                         const char *path)
{
    struct endpoint endpoint;
    const char *reason;

    assert_true(endpoint_parse(target, strlen(target), HTTPS_PORT, &endpoint));
    const ssize_t index = plan_match(plan, &endpoint, method, path, &reason);
    return index < 0 ? strrchr(reason, ' ') + 1
                     : json_get_text(plan_rule(plan, (size_t)index), "name");
}

static void test_a_tool_gets_what_both_rules_allow(UNUSED void **state)
{
    struct egress_rule wide = {.host = "*.a",
                               .port = 8443,
                               .methods = NAMES("GET", "PUT"),
                               .paths = NAMES("/v1/*"),
                               .secret = "key"};
    struct egress_rule own = {.host = "x.a", .methods = NAMES("put", "POST")};
    const struct tool tool = {.name = "t", .has_egress = true, .egress = &own};
    SCOPED_JSON json_object *plan = plan_of(&(struct policy){.egress = &wide}, &tool, NULL, NULL);

    assert_string_equal(judge(plan, "x.a:8443", "PUT", "/v1/x"), "tools.t.egress[0]");
    assert_string_equal(json_get_text(plan_rule(plan, 0), "secret"), "key");
    assert_string_equal(judge(plan, "x.a:8443", "GET", "/v1/x"), "method");
    assert_string_equal(judge(plan, "x.a:8443", "POST", "/v1/x"), "method");
    assert_string_equal(judge(plan, "x.a:8443", "PUT", "/v2"), "path");
    assert_string_equal(judge(plan, "x.a", "PUT", "/v1/x"), "port");
    assert_string_equal(judge(plan, "y.a:8443", "PUT", "/v1/x"), "host");
    assert_false(egress_rule_is_within(&(struct egress_rule){.host = "x.a", .port = 22},
                                       &(struct egress_rule){.host = "x.a"}));
    assert_false(
        egress_rule_is_within(&(struct egress_rule){.host = "x.a", .guest_port = 1}, &wide));
}

static void test_a_caller_can_only_narrow(UNUSED void **state)
{
    static const char *const hosts[] = {"*.a", "*.x.a", "x.a", "y.x.a", "y.a", "b"};
    static const char *const ports[] = {"", ":80", ":443", ":22"};
    static const uint64_t numbers[] = {0, 80, 443, 22};
    uint64_t seed = 11;
    int allowed = 0;

    for (int round = 0; round < 3000; round++) {
        struct egress_rule rules[4];
        char texts[3][16];
        const char *refused;

        for (size_t i = 0; i < ARRAY_LEN(rules); i++)
            rules[i] =
                (struct egress_rule){.host = hosts[next_random(&seed) % 6],
                                     .port = numbers[next_random(&seed) % 4],
                                     .next = i + 1 < ARRAY_LEN(rules) ? &rules[i + 1] : NULL};
        /* Two wishes, and the target of a request. */
        for (size_t i = 0; i < ARRAY_LEN(texts); i++) {
            const char *host = hosts[i < 2 ? next_random(&seed) % 6 : 2 + next_random(&seed) % 4];
            snprintf(texts[i], sizeof(texts[i]), "%s%s", host, ports[next_random(&seed) % 4]);
        }
        const struct policy policy = {.egress = rules};
        const struct requested_egress requested = {.allow = LIST(texts[0], texts[1])};
        SCOPED_JSON json_object *part = egress_rules_for(&policy, NULL, &requested, &refused);
        if (!part)
            continue;
        SCOPED_JSON json_object *whole = plan_of(&policy, NULL, NULL, NULL);
        SCOPED_JSON json_object *asked = plan_of(NULL, NULL, LIST(texts[0], texts[1]), NULL);
        SCOPED_JSON json_object *both = plan_of(&policy, NULL, LIST(texts[0], texts[1]), NULL);
        const char *rule = judge(whole, texts[2], "GET", "/");
        if (*rule == 'e' && !strcmp(judge(asked, texts[2], "GET", "/"), "--allow")) {
            assert_string_equal(judge(both, texts[2], "GET", "/"), rule);
            allowed++;
        } else {
            assert_int_not_equal(*judge(both, texts[2], "GET", "/"), 'e');
        }
    }
    assert_true(allowed > 100);
}

static void test_a_secret_option_comes_before_a_plain_grant(UNUSED void **state)
{
    SCOPED_JSON json_object *plan = plan_of(NULL, NULL, LIST("*.a"), LIST("KEY@x.a"));

    assert_string_equal(judge(plan, "x.a", "GET", "/"), "--secret");
    assert_string_equal(judge(plan, "x.a:80", "GET", "/"), "--allow");
    assert_int_equal(
        requested_egress_check(&(struct requested_egress){.secrets = LIST("A@a", "B@A:443")}, &err),
        -1);
    assert_contains(err.message, "two secrets");
}

static void test_the_guest_is_told_its_ports_and_addresses(UNUSED void **state)
{
    struct egress_rule rules[] = {{.host = "a", .port = 1, .guest_port = 5, .next = rules + 1},
                                  {.host = "b", .port = 2, .guest_port = 5, .next = rules + 2},
                                  {.host = "127.0.0.1", .next = rules + 3},
                                  {.host = "192.0.2.1"}};
    SCOPED_JSON json_object *plan = plan_of(&(struct policy){.egress = rules}, NULL, NULL, NULL);
    SCOPED_JSON json_object *view = guest_view_routes(plan);

    assert_string_equal(json_format(view, false, NULL),
                        "{\"ports\":{\"5\":1},\"addresses\":[\"192.0.2.1\"]}");
}

static void test_a_subverted_brokers_events_are_bounded(UNUSED void **state)
{
    SCOPED_JSON json_object *plan = plan_of(NULL, NULL, LIST("a"), NULL);
    SCOPED_JSON json_object *denials = json_new_array();
    struct broker_event event;
    const char *name;

    memset(&event, '\n', sizeof(event));
    assert_null(egress_audit_describe(plan, &event, &name));
    event.type = BROKER_DENIED;
    SCOPED_JSON json_object *details = egress_audit_describe(plan, &event, &name);
    assert_int_equal(strspn(json_get_text(details, "path"), "?"), sizeof(event.path) - 1);
    assert_null(json_get_text(details, "rule"));
    for (int i = 0; i < 4 * EGRESS_AUDIT_DENIALS_MAX; i++) {
        snprintf(event.path, sizeof(event.path), "%d", i / 2);
        egress_audit_deny(denials, event.path, "why");
        assert_int_equal(json_object_array_length(denials),
                         MIN(i / 2 + 1, EGRESS_AUDIT_DENIALS_MAX));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_addresses),
        cmocka_unit_test(test_endpoints_have_one_form),
        cmocka_unit_test(test_wildcards_match_whole_labels),
        cmocka_unit_test(test_paths),
        cmocka_unit_test(test_a_normal_path_stays_as_it_is),
        cmocka_unit_test(test_a_range_is_fetched_with_margins),
        cmocka_unit_test(test_a_tool_gets_what_both_rules_allow),
        cmocka_unit_test(test_a_caller_can_only_narrow),
        cmocka_unit_test(test_a_secret_option_comes_before_a_plain_grant),
        cmocka_unit_test(test_the_guest_is_told_its_ports_and_addresses),
        cmocka_unit_test(test_a_subverted_brokers_events_are_bounded),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
