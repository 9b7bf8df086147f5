/* Masking secrets in a stream, however it is cut into pieces. */
#include "vmm/egress/scrub.h"

#include "tests/unit/unit.h"
#include "vmm/base/base64.h"

#define TEXT_SIZE 80
#define SECRETS_MAX 4
#define SECRET_SIZE 12

static void assert_masked(const struct buffer *patterns, const char *text, const char *expected,
                          uint64_t *seed)
{
    SCOPED(scrubber_free) struct scrubber scrubber = {0};
    SCOPED(fifo_free) struct fifo out = {0};

    for (size_t left = strlen(text), piece; left > 0; left -= piece, text += piece) {
        piece = 1 + next_random(seed) % 9;
        piece = MIN(piece, left);
        fifo_append(&scrubber.text, text, piece);
        const size_t size =
            piece == left ? fifo_size(&scrubber.text) : scrub_settled(patterns, &scrubber.text);
        scrub_release(patterns, &scrubber, size, &out);
    }
    fifo_append(&out, "", 1);
    assert_string_equal(fifo_front(&out), expected);
}

static void test_known_cases(UNUSED void **state)
{
    /* Two secrets, a stream, and what the guest gets. */
    static const char *const cases[][4] = {
        {"acct", "acct:PASSWORD", "<acct:PASSWORD> acct:", "<*************> ****:"},
        {"PASS", "acct:PASSWORD", "<acct:PASSWORD>", "<*************>"},
        {"one-two", "two-three", "one-two-three!", "*************!"},
        {"abab", "abab", "cabababc", "c******c"},
        {"aab/a\"b", "abc", "ab aab/a\"b aaab/a\"baab/a\"b aab%2Fa%22b aab\\/a\\\"b aab/",
         "ab ******* a************** *********** ********* aab/"},
    };
    uint64_t seed = 7;

    for (size_t i = 0; i < 2 * ARRAY_LEN(cases); i++) {
        const char *const *each = cases[i / 2];
        SCOPED_BUFFER struct buffer patterns = {0};

        scrub_add(&patterns, each[i % 2]);
        scrub_add(&patterns, each[1 - i % 2]);
        for (int round = 0; round < 200; round++)
            assert_masked(&patterns, each[2], each[3], &seed);
    }
}

/* Secrets are parts of a text of few letters, so they often nest, overlap and repeat. */
static void test_exactly_the_bytes_of_any_match_are_masked(UNUSED void **state)
{
    uint64_t seed = 11;

    for (int round = 0; round < 5000; round++) {
        SCOPED_BUFFER struct buffer patterns = {0};
        char text[TEXT_SIZE + 1] = "";
        char expected[TEXT_SIZE + 1];

        for (size_t i = 0; i < TEXT_SIZE; i++)
            text[i] = "aaaaabbb: "[next_random(&seed) % 10];
        memcpy(expected, text, sizeof(text));
        for (int count = 1 + round % SECRETS_MAX; count > 0; count--) {
            const size_t length =
                SCRUB_LENGTH_MIN + next_random(&seed) % (SECRET_SIZE - SCRUB_LENGTH_MIN);
            char secret[SECRET_SIZE] = "";

            memcpy(secret, text + next_random(&seed) % (TEXT_SIZE - length + 1), length);
            scrub_add(&patterns, secret);
            for (size_t at = 0; at + length <= TEXT_SIZE; at++) {
                if (memcmp(text + at, secret, length) == 0)
                    memset(expected + at, '*', length);
            }
        }
        assert_masked(&patterns, text, expected, &seed);
    }
}

static void test_base64_is_masked_wherever_the_secret_starts(UNUSED void **state)
{
    static const char secret[] = "s3cret~~~???value";
    SCOPED_BUFFER struct buffer patterns = {0};

    scrub_add_base64(&patterns, secret);
    for (int round = 0; round < 24; round++) {
        SCOPED_BUFFER struct buffer plain = {0};
        SCOPED_BUFFER struct buffer text = {0};
        const int before = round / 6;

        buffer_printf(&plain, "%.*s%s%.*s", before, "bot:", secret, round % 3, ":x");
        (round % 2 ? base64_append : base64url_append)(&text, plain.data, plain.size);
        scrub_whole(&patterns, &text);
        /* Only a digit at each end is left, which holds under a byte of the secret. */
        const char *mask = strchr(text.data, '*');
        assert_ptr_equal(mask, text.data + (8 * before + 5) / 6);
        assert_true(6 * strspn(mask, "*") >= 8 * strlen(secret) - 8);
    }
}

static void test_a_quote_that_is_cut_short_is_masked(UNUSED void **state)
{
    /* What follows the start is masked whether or not it is right, so a guess learns nothing. */
    static const char *const cases[][2] = {
        {"<key/1234567> key/12", "<***********> ******"},
        {"<key/12guess> key/1 ", "<***********> key/1 "},
        {"key%2F12345 key\\/123 ", "*********** ******** "},
        {"key/1234567890abcdef", "**************abcdef"},
        {"<:key/1234567890> :pass!wo ", "<:**************> ******** "},
    };
    SCOPED_BUFFER struct buffer patterns = {0};
    SCOPED(fifo_free) struct fifo text = {0};
    uint64_t seed = 13;

    scrub_add_start(&patterns, "key/1234567890", 6);
    scrub_add_start(&patterns, ":pass!word", 4);
    for (size_t i = 0; i < 200 * ARRAY_LEN(cases); i++)
        assert_masked(&patterns, cases[i / 200][0], cases[i / 200][1], &seed);
    fifo_append(&text, "key/1", 5);
    assert_false(scrub_finds(&patterns, &text));
    fifo_append(&text, "2", 1);
    assert_true(scrub_finds(&patterns, &text));
}

static size_t settled(const struct buffer *patterns, const char *text)
{
    SCOPED(fifo_free) struct fifo bytes = {0};

    fifo_append(&bytes, text, strlen(text));
    return scrub_settled(patterns, &bytes);
}

static void test_what_is_held_back_does_not_spell_the_secret(UNUSED void **state)
{
    SCOPED_BUFFER struct buffer patterns = {0};

    scrub_add(&patterns, "sk-12345");
    assert_int_equal(settled(&patterns, "say sk-1"), 4);
    assert_int_equal(settled(&patterns, "say sk-2"), 4);
    assert_int_equal(settled(&patterns, "a-long-word"), 4);
    assert_int_equal(settled(&patterns, "{\"sk\":1}"), 8);
    scrub_add(&patterns, "two words!");
    assert_int_equal(settled(&patterns, "a\n{a b}"), 2);
    assert_int_equal(settled(&patterns, "data: a\n"), 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_known_cases),
        cmocka_unit_test(test_exactly_the_bytes_of_any_match_are_masked),
        cmocka_unit_test(test_base64_is_masked_wherever_the_secret_starts),
        cmocka_unit_test(test_a_quote_that_is_cut_short_is_masked),
        cmocka_unit_test(test_what_is_held_back_does_not_spell_the_secret),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
