/* The server's parts that need no socket: multipart bodies and base64. */
#include <stdio.h>
#include <string.h>

#include "tests/unit/unit.h"
#include "vmm/base/base64.h"
#include "vmm/server/multipart.h"

#define FORM "multipart/form-data; charset=utf-8; Boundary=ab"

struct source {
    const char *data;
    size_t size;
    unsigned seed;
};

static ssize_t read_in_scraps(void *context, void *data, size_t size, struct error *err)
{
    struct source *source = context;
    const size_t scrap = 1 + (size_t)rand_r(&source->seed) % 9;
    const size_t count = MIN(MIN(size, source->size), scrap);

    (void)err;
    memcpy(data, source->data, count);
    source->data += count;
    source->size -= count;
    return (ssize_t)count;
}

/* Writes each part as NAME|FILENAME|CONTENT and a semicolon. */
static int read_form(const char *body, size_t size, unsigned seed, struct buffer *out)
{
    struct source source = {body, size, seed};
    SCOPED_MULTIPART struct multipart parts = {.read = read_in_scraps, .source = &source};
    struct error err;
    char chunk[7];
    ssize_t got;
    int found;

    assert_int_equal(multipart_begin(&parts, FORM, &err), 0);
    while ((found = multipart_next(&parts, &err)) > 0) {
        buffer_printf(out, "%s|%s|", parts.name ? parts.name : "-",
                      parts.filename ? parts.filename : "-");
        while ((got = multipart_read(&parts, chunk, 1 + seed % sizeof(chunk), &err)) > 0)
            buffer_append(out, chunk, (size_t)got);
        if (got < 0)
            return -1;
        buffer_append(out, ";", 1);
    }
    return found;
}

static const char form[] =
    "preamble\r\n--ab\r\n"
    "content-disposition: form-data; filename=\"a;name=\\\"b%22%0A%41\\c\"; name=x\r\n"
    "Content-Type: text/plain; name=wrong\r\n\r\n"
    "\r\n--a\r\n-\n--ab\r\n--ab \t\r\n\r\n"
    "\r\n--ab\r\nContent-Disposition: form-data; name=\"\"\r\n\r\n\r\n\r\n--ab--";

static void a_form_reads_the_same_however_it_arrives(void **state)
{
    (void)state;
    for (unsigned seed = 0; seed < 200; seed++) {
        SCOPED_BUFFER struct buffer out = {0};
        assert_int_equal(read_form(form, strlen(form), seed, &out), 0);
        assert_string_equal(out.data, "x|a;name=\"b\"\n%41\\c|\r\n--a\r\n-\n--ab;-|-|;|-|\r\n;");
    }
}

static void a_form_that_is_cut_fails_and_one_that_is_damaged_does_no_harm(void **state)
{
    (void)state;
    for (unsigned at = 0; at < strlen(form); at++) {
        SCOPED_BUFFER struct buffer out = {0};
        char damaged[sizeof(form)];

        assert_int_equal(read_form(form, at, at, &out), -1);
        for (size_t i = 0; i < sizeof("\r\n\"\\;=%"); i++) {
            memcpy(damaged, form, sizeof(form));
            damaged[at] = "\r\n\"\\;=%"[i];
            assert_in_range(read_form(damaged, strlen(form), at, &out) + 1, 0, 1);
        }
    }
}

static void base64_round_trips_and_refuses_what_is_not(void **state)
{
    static const char *const bad[] = {"Y", "=", "YQ===", "YQ=a", "YWJj=", "Y!Q", "YWI=="};
    SCOPED_BUFFER struct buffer bytes = {0};
    static unsigned char data[10000];
    unsigned seed = 1;
    struct error err;

    (void)state;
    for (size_t i = 0; i < sizeof(data); i++)
        data[i] = (unsigned char)rand_r(&seed);
    for (size_t size = 1; size < sizeof(data); size += 1 + size / 4) {
        SCOPED_BUFFER struct buffer text = {0};
        base64_append(&text, data, size);
        assert_int_equal(base64_decode(&bytes, text.data, text.size, &err), 0);
        assert_int_equal(bytes.size, size);
        assert_memory_equal(bytes.data, data, size);
        buffer_free(&bytes);
    }
    assert_int_equal(base64_decode(&bytes, "-_8\r\n/ YQ", 9, &err), 0);
    assert_string_equal(bytes.data, "\xfb\xff\x3f\x61");
    for (size_t i = 0; i < ARRAY_LEN(bad); i++)
        assert_int_equal(base64_decode(&bytes, bad[i], strlen(bad[i]), &err), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_form_reads_the_same_however_it_arrives),
        cmocka_unit_test(a_form_that_is_cut_fails_and_one_that_is_damaged_does_no_harm),
        cmocka_unit_test(base64_round_trips_and_refuses_what_is_not),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
