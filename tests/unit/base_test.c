#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/json.h"
#include "vmm/base/paths.h"
#include "vmm/base/sha256.h"

static void an_error_is_one_printable_line(UNUSED void **state)
{
    struct error err;

    error_set(&err, ERROR_BAD_USAGE, "a\nb\033[2J\xc2\x9b%s", "\xe2\x82\xac");
    error_prefix(&err, "step %d", 2);
    assert_string_equal(err.message, "step 2: a?b?[2J??\xe2\x82\xac");
    assert_int_equal(err.code, ERROR_BAD_USAGE);
}

static void a_long_name_does_not_push_out_the_cause(UNUSED void **state)
{
    struct error err;

    errno = ENOENT;
    error_set_errno(&err, "cannot open %5000s", "x");
    assert_contains(err.message, ": No such file or directory");
    assert_int_equal(errno, ENOENT);
}

static void reading_stops_at_the_limit(UNUSED void **state)
{
    SCOPED_FD int fd = memfd_create("file", MFD_CLOEXEC);
    SCOPED_BUFFER struct buffer buffer = {0};
    struct error err;

    assert_int_equal(ftruncate(fd, 40000), 0);
    assert_int_equal(buffer_read_file(&buffer, fd_path(fd).text, 40000, &err), 0);
    assert_int_equal(buffer.size, 40000);
    assert_int_equal(buffer_read_file(&buffer, fd_path(fd).text, 39999, &err), -1);
    assert_int_equal(err.code, ERROR_TOO_LARGE);
}

static void a_wait_ends_at_its_deadline(UNUSED void **state)
{
    int ends[2];

    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(fd_wait(ends[0], POLLIN, clock_now() + MILLISECOND), -1);
    assert_int_equal(errno, ETIMEDOUT);
    close(ends[1]);
    assert_int_equal(fd_wait(ends[0], POLLIN, NO_DEADLINE), 0);
    close(ends[0]);
}

static void json_must_be_one_object(UNUSED void **state)
{
    static const char *const bad[] = {
        "", "[]", "1", "{", "{} {}", "{\"a\":1,}", "null", "{\"a\":1,\"a\":2}", "{\"a\":NaN}"};
    struct error err;

    for (size_t i = 0; i < ARRAY_LEN(bad); i++)
        assert_null(json_parse_object(bad[i], strlen(bad[i]), &err));
    assert_null(json_parse_object("{}\0x", 4, &err));
}

static void json_strings_carry_every_byte(UNUSED void **state)
{
    SCOPED_JSON json_object *sent = json_new_object();
    char bytes[256] = "";
    struct error err;
    size_t size;

    for (int i = 0; i < 255; i++)
        bytes[i] = (char)(255 - i);
    json_set_text(sent, bytes, bytes);
    const char *text = json_format(sent, false, &size);
    SCOPED_JSON json_object *received = json_parse_object(text, size, &err);
    assert_string_equal(json_get_text(received, bytes), bytes);
}

static void json_members_are_typed_and_ranged(UNUSED void **state)
{
    static const char text[] = "{\"n\": 7, \"s\": \"7\", \"nul\": \"a\\u0000b\"}\n";
    struct error err;
    SCOPED_JSON json_object *object = json_parse_object(text, strlen(text), &err);
    int64_t number = 0;

    assert_true(json_get_int(object, "n", 0, 7, &number));
    assert_int_equal(number, 7);
    assert_false(json_get_int(object, "n", 0, 6, &number));
    assert_false(json_get_int(object, "s", 0, 9, &number));
    assert_string_equal(json_get_text(object, "s"), "7");
    assert_null(json_get_text(object, "n"));
    assert_null(json_get_text(object, "nul"));
}

static void sha256_matches_the_standard(UNUSED void **state)
{
    struct sha256_digest digest = sha256_of("abc", 3);

    assert_string_equal(digest.hex,
                        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

static void the_state_folder_follows_the_environment(UNUSED void **state)
{
    char path[PATH_MAX];
    struct error err;

    setenv("HOME", "/home/a", 1);
    setenv("XDG_DATA_HOME", "relative", 1);
    setenv("MAYFLY_HOME", "", 1);
    assert_int_equal(paths_state(path, &err), 0);
    assert_string_equal(path, "/home/a/.local/share/mayfly");
    setenv("XDG_DATA_HOME", "/data", 1);
    assert_int_equal(paths_state(path, &err), 0);
    assert_string_equal(path, "/data/mayfly");
    setenv("MAYFLY_HOME", "/state", 1);
    assert_int_equal(paths_state(path, &err), 0);
    assert_string_equal(path, "/state");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_error_is_one_printable_line),
        cmocka_unit_test(a_long_name_does_not_push_out_the_cause),
        cmocka_unit_test(reading_stops_at_the_limit),
        cmocka_unit_test(a_wait_ends_at_its_deadline),
        cmocka_unit_test(json_must_be_one_object),
        cmocka_unit_test(json_strings_carry_every_byte),
        cmocka_unit_test(json_members_are_typed_and_ranged),
        cmocka_unit_test(sha256_matches_the_standard),
        cmocka_unit_test(the_state_folder_follows_the_environment),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
