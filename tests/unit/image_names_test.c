/* Image names, registry challenges and Docker's config file. Nothing here uses the network. */
#include "tests/unit/unit.h"
#include "vmm/image/fetch/challenge.h"
#include "vmm/image/fetch/credentials.h"
#include "vmm/image/reference.h"

#define HEX "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define DIGEST "sha256:" HEX

static void names_follow_dockers_rules(UNUSED void **state)
{
    static const struct {
        const char *text, *registry, *repository, *version, *name;
        bool remote;
    } cases[] = {
        {"python", "docker.io", "library/python", "latest", "python", false},
        {"python:latest", "docker.io", "library/python", "latest", "python", true},
        {"python:3.12-slim", "docker.io", "library/python", "3.12-slim", "python:3.12-slim", true},
        {"docker.io/python:3", "docker.io", "library/python", "3", "python:3", true},
        {"index.docker.io/library/a", "docker.io", "library/a", "latest", "a", true},
        {"registry-1.docker.io/a/b", "docker.io", "a/b", "latest", "a/b", true},
        {"library/a/b", "docker.io", "library/a/b", "latest", "library/a/b", true},
        {"lib/a", "docker.io", "lib/a", "latest", "lib/a", true},
        {"library", "docker.io", "library/library", "latest", "library", false},
        {"docker.io/a.b/c", "docker.io", "a.b/c", "latest", "docker.io/a.b/c", true},
        {"a.b", "docker.io", "library/a.b", "latest", "a.b", false},
        {"a__b--c_d:_T", "docker.io", "library/a__b--c_d", "_T", "a__b--c_d:_T", true},
        {"a:1@" DIGEST, "docker.io", "library/a", DIGEST, "a@" DIGEST, true},
        {"localhost/a", "localhost", "a", "latest", "localhost/a", true},
        {"localhost:5000", "docker.io", "library/localhost", "5000", "localhost:5000", true},
        {"Reg.Example:5000/a/b:c", "reg.example:5000", "a/b", "c", "reg.example:5000/a/b:c", true},
        {"[::1]:5000/a", "[::1]:5000", "a", "latest", "[::1]:5000/a", true},
        {"MyImage:1", "docker.io", "library/MyImage", "1", "MyImage:1", false},
        {DIGEST, "docker.io", "library/sha256", HEX, DIGEST, false},
    };
    struct image_reference reference;
    struct error err;

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        assert_int_equal(image_reference_parse(&reference, cases[i].text, &err), 0);
        assert_string_equal(reference.registry, cases[i].registry);
        assert_string_equal(reference.repository, cases[i].repository);
        assert_string_equal(reference.version, cases[i].version);
        assert_string_equal(reference.name, cases[i].name);
        assert_int_equal(reference.remote, cases[i].remote);
    }
    assert_string_equal(image_registry_endpoint("docker.io"), "registry-1.docker.io");
    assert_string_equal(image_registry_endpoint("reg.example"), "reg.example");
}

static void bad_names_are_refused(UNUSED void **state)
{
    static const char *const names[] = {
        "",    "/a",   "a/",    "a//b",   "../a",  "./a.tar",   "a/../b",        "a b",
        "a:",  "a:-1", "a:b:c", "-a",     "a-",    "a___b",     "a/B",           "a@sha256:1",
        "a?x", "a#x",  "a\n",   "[::1/a", "h:x/a", "h:99999/a", "https://h.x/a", "u@h.x/a",
    };
    struct image_reference reference;
    struct error err;
    char long_name[600] = "";

    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        assert_int_equal(image_reference_parse(&reference, names[i], &err), -1);
    for (size_t length = 300; length < sizeof(long_name); length += 299) {
        memset(long_name, 'a', length);
        assert_int_equal(image_reference_parse(&reference, long_name, &err), -1);
        assert_contains(err.message, "too long");
    }
}

/* Otherwise a policy's check of one spelling could lead to another image. */
static void the_shortest_spelling_means_the_same(UNUSED void **state)
{
    static const char *const parts[] = {"a",      "B", "/",         "/",         ".",
                                        ":",      "1", "library",   "localhost", "docker.io",
                                        "latest", "-", ("@" DIGEST)};
    struct image_reference first;
    struct image_reference second;
    struct error err;
    uint64_t seed = 1;
    int valid = 0;

    for (int round = 0; round < 200000; round++) {
        char text[1024];
        char *end = text;

        for (uint64_t count = 1 + next_random(&seed) % 7; count > 0; count--)
            end = stpcpy(end, parts[next_random(&seed) % ARRAY_LEN(parts)]);
        if (image_reference_parse(&first, text, &err) < 0)
            continue;
        valid++;
        assert_int_equal(image_reference_parse(&second, first.name, &err), 0);
        assert_string_equal(first.registry, second.registry);
        assert_string_equal(first.repository, second.repository);
        assert_string_equal(first.version, second.version);
    }
    assert_true(valid > 10000);
}

static void only_loopback_is_loopback(UNUSED void **state)
{
    static const char *const local[] = {"localhost", "LOCALHOST:1", "127.9.0.1:5000", "[::1]:80"};
    static const char *const other[] = {
        "localhost.example", "127.0.0.1.example", "10.0.0.1", "0.0.0.0", "[::2]", ""};

    for (size_t i = 0; i < ARRAY_LEN(local); i++)
        assert_true(image_registry_is_loopback(local[i]));
    for (size_t i = 0; i < ARRAY_LEN(other); i++)
        assert_false(image_registry_is_loopback(other[i]));
}

static void challenges_are_read(UNUSED void **state)
{
    static const struct {
        const char *header, *realm, *service;
        bool basic, bearer;
    } cases[] = {
        {"Bearer realm=\"https://a/t\",service=\"s\",scope=\"r:a:pull,push\"", "https://a/t", "s",
         false, true},
        {"bearer Service = s , REALM=https://a/t", "https://a/t", "s", false, true},
        {"Basic realm=\"Bearer realm=x\"", "", "", true, false},
        {"Bearer realm=\"a\\\"b\", Basic realm=\"c\"", "a\"b", "", true, true},
        {"Negotiate abc==, Bearer realm=\"cut\\", "cut\\", "", false, true},
        {"=,\"=", "", "", false, false},
    };
    char overlong[3 * CHALLENGE_VALUE_MAX] = "Bearer realm=";
    struct challenge challenge = {0};

    memset(overlong + strlen(overlong), 'a', CHALLENGE_VALUE_MAX);
    challenge_parse(&challenge, overlong);
    assert_string_equal(challenge.realm, "");
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        challenge = (struct challenge){0};
        challenge_parse(&challenge, cases[i].header);
        assert_string_equal(challenge.realm, cases[i].realm);
        assert_string_equal(challenge.service, cases[i].service);
        assert_true(challenge.basic == cases[i].basic && challenge.bearer == cases[i].bearer);
    }
}

#define AUTHS(key, auth) "{'auths': {'" key "': {'auth': '" auth "'}}}"
#define TWO_AUTHS(wrong, right)                                                                    \
    "{'auths': {'" wrong "': {'auth': 'dTp4'}, '" right "': {'auth': 'dTpw'}}}"

static void credentials_are_found_under_any_spelling(UNUSED void **state)
{
    static const struct {
        const char *config, *registry, *password, *helper;
    } cases[] = {
        {AUTHS("https://index.docker.io/v1/", "dTpwOnE="), "docker.io", "p:q", ""},
        {AUTHS("docker.io", "dTpwOnE"), "docker.io", "p:q", ""},
        {AUTHS("http://H.x:5/v2/", "dTpw\\nCg=="), "h.x:5", "p", ""},
        {AUTHS("h.x", "dTpw"), "h.x:5", "", ""},
        {AUTHS("h.x.evil", "dTpw"), "h.x", "", ""},
        {AUTHS("docker.io", "dTpw"), "h.x", "", ""},
        {AUTHS("h.x", "dTpw"), "docker.io", "", ""},
        {AUTHS("h.x", "!!!!"), "h.x", NULL, ""},
        {AUTHS("h.x", "dXNlcg=="), "h.x", NULL, ""},
        {"{'Auths': {'h.x': {'Username': 'u', 'PASSWORD': 'p'}}}", "h.x", "p", ""},
        {"{'auths': {'https://index.docker.io/v1/access-token': {'auth': 'dTp4'},"
         " 'https://index.docker.io/v1/': {'auth': 'dTpw'}, 'docker.io': {}}}",
         "docker.io", "p", ""},
        /* The repository is team-b/x. The passwords are p, and x for the wrong entry. */
        {TWO_AUTHS("h.x/a", "h.x/team-b"), "h.x", "p", ""},
        {TWO_AUTHS("h.x", "h.x/team-b/"), "h.x", "p", ""},
        {TWO_AUTHS("h.x/team-b", "h.x/team-b/x"), "h.x", "p", ""},
        {TWO_AUTHS("h.x/team", "https://h.x/v2/"), "h.x", "p", ""},
        {TWO_AUTHS("h.x/team-b/x/y", "h.x"), "h.x", "p", ""},
        {TWO_AUTHS("https://h.x/a", "https://h.x/Team-B"), "h.x", "p", ""},
        {TWO_AUTHS("https://h.x/v2/a", "https://h.x/v2/team-b/"), "h.x", "p", ""},
        {TWO_AUTHS("https://index.docker.io/v1/", "docker.io/team-b"), "docker.io", "p", ""},
        {AUTHS("h.x/a", "dTp4"), "h.x", "", ""},
        {AUTHS("https://index.docker.io/v1/access-token", "dTp4"), "docker.io", "", ""},
        {"{'credsStore': 'a', 'auths': {'h.x/team-b': {'auth': 'dTpw'}}}", "h.x", "p", ""},
        {"{'credHelpers': {'h.x/a': 'a', 'h.x/team-b': 'b', 'h.x': 'c'}}", "h.x", "", "b"},
        /* As pasted. The first is a byte order mark, then "u\r\n: p \r\n". */
        {AUTHS(" h.x\\n", "77u/dQ0KOiBwIA0K"), "h.x", "p", ""},
        {AUTHS("h.x", "\\ufeff dTpw\\r\\n"), "h.x", "p", ""},
        {"{'auths': {'h.x': {'username': 'u', 'password': '\\ufeffp \\r\\n', 'auth': ' '}}}", "h.x",
         "p", ""},
        {"{'auths': [], 'credsStore': 'a', 'credHelpers': {'o.x': 'b'}}", "h.x", "", "a"},
        {"{'credsStore': 'a', 'credHelpers': {'h.x': 'b'}}", "h.x", "", "b"},
        {"{'credsStore': 'a', 'credHelpers': {'h.x': ''}}", "h.x", "", ""},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        SCOPED(credentials_free) struct credentials found = {0};
        SCOPED_JSON json_object *config = json_tokener_parse(cases[i].config);
        const char *helper;
        struct error err;

        assert_non_null(config);
        int status =
            credentials_from_config(&found, config, cases[i].registry, "team-b/x", &helper, &err);
        assert_int_equal(status, cases[i].password ? 0 : -1);
        if (found.user)
            assert_string_equal(found.user, "u");
        if (status == 0)
            assert_string_equal(found.password ? found.password : "", cases[i].password);
        assert_string_equal(helper ? helper : "", cases[i].helper);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_follow_dockers_rules),
        cmocka_unit_test(bad_names_are_refused),
        cmocka_unit_test(the_shortest_spelling_means_the_same),
        cmocka_unit_test(only_loopback_is_loopback),
        cmocka_unit_test(challenges_are_read),
        cmocka_unit_test(credentials_are_found_under_any_spelling),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
