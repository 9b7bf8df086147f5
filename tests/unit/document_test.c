#include <stdio.h>

#include "tests/unit/unit.h"
#include "vmm/base/document.h"
#include "vmm/base/unicode.h"

static void assert_reads_as(const char *text, size_t size, const char *expected)
{
    SCOPED_JSON json_object *value = NULL;
    struct error err;

    assert_int_equal(document_parse(text, size, &value, &err), 0);
    assert_string_equal(json_format(value, false, NULL), expected);
}

static void values_come_back_exactly(void **state UNUSED)
{
    static const char *const same[] = {"null",
                                       "[]",
                                       "{\"\":null}",
                                       "[true,false]",
                                       "-0",
                                       "1.0",
                                       "1E+2",
                                       "0e-999",
                                       "123456789012345678901234567890",
                                       "0.1000000000000000000001",
                                       "-9223372036854775809",
                                       "\"a\\u0000b\"",
                                       "\"\xf0\x9f\x98\x80\""};

    for (size_t i = 0; i < ARRAY_LEN(same); i++)
        assert_reads_as(same[i], strlen(same[i]), same[i]);
    assert_reads_as("\"\\ud83d\\uDE00\"", 14, "\"\xf0\x9f\x98\x80\"");
    assert_reads_as("\xef\xbb\xbf [1]\r\n", 9, "[1]");
    assert_reads_as("\xff\xfe\"\0\x3d\xd8\0\xde\"\0", 10, "\"\xf0\x9f\x98\x80\"");
    assert_reads_as("\xfe\xff\0"
                    "7",
                    4, "7");
}

static void only_a_saved_file_may_be_utf16(void **state UNUSED)
{
    SCOPED_JSON json_object *value = NULL;
    struct error err;

    assert_reads_as("\xff\xfe{\0}\0", 6, "{}");
    assert_null(json_parse_object("\xff\xfe{\0}\0", 6, &err));
    assert_int_equal(document_parse_utf8("\xff\xfe{\0}\0", 6, &value, &err), -1);
    assert_int_equal(document_parse_utf8("\xef\xbb\xbf{}", 5, &value, &err), 0);
}

static void text_with_two_meanings_is_refused_unquoted(void **state UNUSED)
{
    static const char *const cases[][2] = {
        {"{\"SECRET\":1,\"\\u0053ECRET\":2}", "duplicate key"},
        {"{\"a\\u0000SECRET\":1}", "NUL"},
        {"\"SECRET\xff\"", "UTF-8"},
        {"\"\xc0\xaf\"", "UTF-8"},
        {"\"\xed\xa0\x80\"", "UTF-8"},
        {"\"\\ud800\"", "surrogate"},
        {"\"\\udc00\\udc00\"", "surrogate"},
        {"\"\\x41\"", "escape"},
        {"\"\t\"", "control"},
        {"\"SECRET", "not closed"},
        {"NaN", "NaN is not JSON"},
        {"-Infinity", "number"},
        {"01", "number"},
        {"1.", "number"},
        {"1e400", "range"},
        {"1e-400", "range"},
        {"{} SECRET", "more text"},
        {"[1,]", "trailing comma"},
        {"```json", "Markdown"},
        {"[1]//SECRET", "more text"},
        {"{'SECRET':1}", "double quotes"},
        {"", "the text ends"},
        {"\xff\xfe"
         "7",
         "UTF-16"},
    };
    json_object *value;
    struct error err;

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        assert_int_equal(document_parse(cases[i][0], strlen(cases[i][0]), &value, &err), -1);
        assert_contains(err.message, cases[i][1]);
        assert_null(strstr(err.message, "SECRET"));
    }
}

static void nesting_is_bounded(void **state UNUSED)
{
    char text[2 * JSON_DEPTH_MAX + 3] = "";
    json_object *value;
    struct error err;

    memset(text, '[', JSON_DEPTH_MAX + 1);
    memset(text + JSON_DEPTH_MAX + 1, ']', JSON_DEPTH_MAX + 1);
    assert_int_equal(document_parse(text, strlen(text), &value, &err), -1);
    assert_contains(err.message, "nested");
    text[2 * JSON_DEPTH_MAX + 1] = '\0';
    assert_reads_as(text + 1, strlen(text + 1), text + 1);
}

static const char source[] = "{ // one\r\n"
                             "/* two\n three */ \"a\": [1,\r 2.5e1,],\n"
                             "\"b\": \"//\\u00e9\", \"a\": 0,\n"
                             "\"b\": null,}";

static void a_source_keeps_lines_and_names_every_duplicate(void **state UNUSED)
{
    SCOPED_FAULTS struct faults faults = {0};
    SCOPED_JSON json_object *value = NULL;

    assert_int_equal(document_parse_source(source, strlen(source), &value, &faults), 0);
    assert_string_equal(json_format(value, false, NULL), "{\"a\":[1,2.5e1],\"b\":\"//\xc3\xa9\"}");
    assert_int_equal(document_key_line(value, "a"), 3);
    assert_int_equal(document_item_line(json_get(value, "a", json_type_array), 1), 4);
    assert_int_equal(faults.errors, 2);
    assert_int_equal(faults.items[1].line, 6);
    assert_string_equal(faults.items[1].message, "duplicate key \"b\", first given on line 5");
}

static void whatever_is_accepted_prints_as_strict_json(void **state UNUSED)
{
    uint64_t seed = 4;
    unsigned accepted = 0;

    for (int round = 0; round < 20000; round++) {
        SCOPED_FAULTS struct faults faults = {0};
        SCOPED_JSON json_object *value = NULL;
        size_t size = sizeof(source) - 1 - (round % 2 ? next_random(&seed) % 60 : 0);
        SCOPED_FREE char *text = memcpy(malloc(size), source, size); /* with no NUL to stop at */

        text[next_random(&seed) % size] = (char)next_random(&seed);
        if (document_parse_source(text, size, &value, &faults) < 0)
            continue;
        const char *printed = json_format(value, false, NULL);
        assert_reads_as(printed, strlen(printed), printed);
        accepted++;
    }
    assert_in_range(accepted, 1000, 10000);
}

static void text_for_a_terminal_hides_nothing(void **state UNUSED)
{
    static const char text[] = "\x1b[2J\xc2\x9b\xe2\x80\xae\xc3\xa9\xff\xf3\xa0\x81\x81\n";
    SCOPED_BUFFER struct buffer shown = {0};

    unicode_append_visible(&shown, text, strlen(text));
    assert_string_equal(shown.data,
                        "\\u001b[2J\\u009b\\u202e\xc3\xa9\xef\xbf\xbd\\udb40\\udc41\\u000a");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_come_back_exactly),
        cmocka_unit_test(only_a_saved_file_may_be_utf16),
        cmocka_unit_test(text_with_two_meanings_is_refused_unquoted),
        cmocka_unit_test(nesting_is_bounded),
        cmocka_unit_test(a_source_keeps_lines_and_names_every_duplicate),
        cmocka_unit_test(whatever_is_accepted_prints_as_strict_json),
        cmocka_unit_test(text_for_a_terminal_hides_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
