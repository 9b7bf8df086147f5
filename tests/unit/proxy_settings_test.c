#include "vmm/egress/proxy_settings.h"

#include <string.h>

#include "tests/unit/unit.h"

static void no_proxy_is_read_as_other_programs_read_it(void **state UNUSED)
{
    static const struct {
        const char *list;
        const char *target;
        bool direct;
    } cases[] = {
        {"", "a.test:443", false},
        {"*", "a.test:443", true},
        {"b.test, A.Test.\r\n", "a.test:443", true},
        {"a.test", "x.a.test:443", true},
        {".a.test", "a.test:443", true},
        {"*.a.test", "x.y.a.test:443", true},
        {"a.test", "xa.test:443", false},
        {"a.test:8443", "a.test:8443", true},
        {"a.test:8443", "a.test:443", false},
        {".a.test:8443", "x.a.test:8443", true},
        {"203.0.113.0/25", "203.0.113.127:80", true},
        {"203.0.113.0/25", "203.0.113.128:80", false},
        {"203.0.113.7/32", "203.0.113.7:80", true},
        {"203.0.113.7:81", "203.0.113.7:80", false},
        {"0.0.0.0/0", "203.0.113.7:80", true},
        {"0.0.0.0/0", "[2001:db8::1]:80", false},
        {"0.0.0.0/0", "a.test:80", false},
        {"2001:db8::/32", "[2001:db8:1::1]:80", true},
        {"[2001:db8::]/33", "[2001:db8:8000::1]:80", false},
        {"2001:DB8::1", "[2001:db8::1]:80", true},
        {"[2001:db8::1]:80", "[2001:db8::1]:80", true},
        {"[2001:db8::1]:81", "[2001:db8::1]:80", false},
        {"203.0.113.7/33,203.0.113.7/,203.0.113.7/-1,/8,:80,.", "203.0.113.7:80", false},
        {"<local>,10.0.0.0/8,a.test", "a.test:80", true},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct endpoint target;
        assert_true(endpoint_parse(cases[i].target, strlen(cases[i].target), 0, &target));
        const bool direct = no_proxy_covers(cases[i].list, &target);
        if (direct != cases[i].direct)
            print_error("'%s' is wrong for %s\n", cases[i].list, cases[i].target);
        assert_int_equal(direct, cases[i].direct);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_proxy_is_read_as_other_programs_read_it),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
