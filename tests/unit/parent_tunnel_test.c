/* What a SOCKS proxy is asked. The proxy is the other end of a socket pair: nothing is dialled. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/egress/gateway/gateway.h"

#define BYTES(text) text, sizeof(text) - 1

static void assert_asks(enum proxy_protocol protocol, const char *answers, size_t answers_size,
                        const char *expected, size_t size)
{
    const struct parent_proxy proxy = {.protocol = protocol};
    const struct endpoint target = {.host = "1.2.3.4", .port = 443};
    struct error err;
    char asked[64];
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(write(ends[1], answers, answers_size), answers_size);
    assert_int_equal(parent_tunnel(&proxy, ends[0], &target, &err), 0);
    assert_int_equal(read(ends[1], asked, sizeof(asked)), size);
    assert_memory_equal(asked, expected, size);
    close(ends[0]);
    close(ends[1]);
}

static void a_public_address_is_sent_as_one(void **state UNUSED)
{
    assert_asks(PROXY_SOCKS4, BYTES("\0\x5a\0\0\0\0\0\0"), BYTES("\4\1\1\xbb\1\2\3\4\0"));
    assert_asks(PROXY_SOCKS5, BYTES("\5\0\5\0\0\1\0\0\0\0\0\0"),
                BYTES("\5\1\0\5\1\0\1\1\2\3\4\1\xbb"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_public_address_is_sent_as_one),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
