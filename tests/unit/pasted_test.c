#include "vmm/base/pasted.h"

#include <string.h>

#include "tests/unit/unit.h"

static void assert_cleaned(const char *given, size_t size, const char *wanted)
{
    char copy[64] = "";

    memcpy(copy, given, size);
    assert_int_equal(pasted_clean(copy, size), strlen(wanted));
    assert_string_equal(copy, wanted);
}
#define CLEANS(given, wanted) assert_cleaned(given, sizeof(given) - 1, wanted)

static void test_what_surrounds_a_key_is_dropped(void **state)
{
    (void)state;
    CLEANS("key", "key");
    CLEANS("\xef\xbb\xbf \tk e\ny \r\n\r\n", "k e\ny");
    CLEANS("\xc2\xa0key\xe2\x80\x8b", "key");
    CLEANS(" \n", "");
    CLEANS("", "");
}

static void test_utf16_is_read_only_if_it_is_ascii(void **state)
{
    (void)state;
    CLEANS("\xff\xfek\0y\0\r\0\n\0", "ky");
    CLEANS("\xfe\xff\0k\0y", "ky");
    CLEANS("\xff\xfekeys", "\xff\xfekeys");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_what_surrounds_a_key_is_dropped),
        cmocka_unit_test(test_utf16_is_read_only_if_it_is_ascii),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
