/* A compressed body passes unchanged, or is cut off before any of a secret can be inflated. */
#include "vmm/egress/inflate_scan.h"

#include "tests/unit/unit.h"
#include "vmm/egress/scrub.h"

#define SECRET "SECRET-TOKEN" /* no other text in these tests has a capital letter */
#define SECRET_SIZE (sizeof(SECRET) - 1)
#define GZIP_BITS (MAX_WBITS + 16)
#define TEXT_MAX (256 * KIB)

static struct error err;
static struct buffer patterns;
static char text[TEXT_MAX];

/* Appends one gzip member. With Z_SYNC_FLUSH it is left open. */
static void pack(struct fifo *body, const char *data, size_t size, int level, int flush,
                 gz_header *header)
{
    z_stream stream = {.next_in = (Bytef *)data, .avail_in = (uInt)size};

    assert_int_equal(deflateInit2(&stream, level, Z_DEFLATED, GZIP_BITS, 8, 0), Z_OK);
    if (header)
        deflateSetHeader(&stream, header);
    stream.avail_out = (uInt)(size + size / 4 + KIB);
    stream.next_out = (Bytef *)fifo_reserve(body, stream.avail_out);
    assert_int_equal(deflate(&stream, flush), flush == Z_FINISH ? Z_STREAM_END : Z_OK);
    fifo_commit(body, stream.total_out);
    deflateEnd(&stream);
}

/* All that a guest could inflate from `body`, as a string. */
static const char *unpack(const struct fifo *body)
{
    static char found[TEXT_MAX + 1];
    z_stream stream = {.next_in = (Bytef *)fifo_front(body),
                       .avail_in = (uInt)fifo_size(body),
                       .next_out = (Bytef *)found,
                       .avail_out = TEXT_MAX};

    assert_int_equal(inflateInit2(&stream, GZIP_BITS), Z_OK);
    while (inflate(&stream, Z_SYNC_FLUSH) == Z_STREAM_END)
        inflateReset(&stream);
    *stream.next_out = '\0';
    inflateEnd(&stream);
    return found;
}

/* Feeds the body in pieces of `piece` bytes, and then ends it. */
static int scan(const struct fifo *body, size_t piece, struct fifo *out)
{
    SCOPED(inflate_scan_free) struct inflate_scan state = {0};
    SCOPED(fifo_free) struct fifo in = {0};
    int status = inflate_scan_begin(&state, "gzip", &err);

    for (size_t at = 0; status == 0 && at < fifo_size(body); at += piece) {
        fifo_append(&in, fifo_front(body) + at, MIN(piece, fifo_size(body) - at));
        while (status >= 0 && (status = inflate_scan_step(&state, &patterns, &in, out, &err)) > 0)
            assert_true(state.text.capacity <= 256 * KIB);
    }
    return status < 0 ? -1 : inflate_scan_finish(&state, out, &err);
}

static void assert_passes(const struct fifo *body, size_t piece)
{
    SCOPED(fifo_free) struct fifo out = {0};

    assert_int_equal(scan(body, piece, &out), 0);
    assert_int_equal(fifo_size(&out), fifo_size(body));
    assert_memory_equal(fifo_front(&out), fifo_front(body), fifo_size(body));
}

/* Two members that meet anywhere, of text that compresses a little or very much. */
static void test_random_bodies(UNUSED void **state)
{
    uint64_t seed = 5;

    for (int round = 0; round < 400; round++) {
        const bool large = round % 20 < 2;
        const size_t size = 20 + next_random(&seed) % (large ? TEXT_MAX - 20 : 300);
        const size_t letters = 1 + next_random(&seed) % 8;
        const size_t piece = 1 + next_random(&seed) % (large ? 100 * KIB : 20);
        const size_t split = next_random(&seed) % size;
        const int level = (int)(next_random(&seed) % 10);
        SCOPED(fifo_free) struct fifo body = {0};
        SCOPED(fifo_free) struct fifo out = {0};

        for (size_t i = 0; i < size; i++)
            text[i] = "abcdef \n"[next_random(&seed) % letters];
        if (round % 2)
            memcpy(text + next_random(&seed) % (size - SECRET_SIZE + 1), SECRET, SECRET_SIZE);
        pack(&body, text, split, level, Z_FINISH, NULL);
        pack(&body, text + split, size - split, level, Z_FINISH, NULL);
        if (round % 2 == 0) {
            assert_passes(&body, piece);
            continue;
        }
        assert_int_equal(scan(&body, piece, &out), -1);
        assert_contains(err.message, "holds a secret");
        assert_null(strchr(unpack(&out), SECRET[0]));
    }
}

static void test_a_flushed_line_is_not_delayed_but_its_last_word_is(UNUSED void **state)
{
    static const char *const cases[][2] = {{"data: 1\n\n", "data: 1\n\n"}, {"key SECRET-", "key "}};

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        SCOPED(fifo_free) struct fifo body = {0};
        SCOPED(fifo_free) struct fifo out = {0};

        pack(&body, cases[i][0], strlen(cases[i][0]), 6, Z_SYNC_FLUSH, NULL);
        assert_int_equal(scan(&body, 1, &out), -1);
        assert_contains(err.message, "cut short");
        assert_string_equal(unpack(&out), cases[i][1]);
    }
}

static void test_a_secret_in_the_gzip_header_is_found(UNUSED void **state)
{
    SCOPED(fifo_free) struct fifo body = {0};
    SCOPED(fifo_free) struct fifo out = {0};

    pack(&body, "text", 4, 6, Z_FINISH, &(gz_header){.name = (Bytef[]){SECRET}});
    assert_int_equal(scan(&body, 1, &out), -1);
    assert_null(memchr(fifo_front(&out), SECRET[0], fifo_size(&out)));
}

static void test_only_zeros_may_follow_a_member(UNUSED void **state)
{
    SCOPED(fifo_free) struct fifo body = {0};
    SCOPED(fifo_free) struct fifo out = {0};

    pack(&body, "text", 4, 6, Z_FINISH, NULL);
    fifo_append(&body, (char[512]){0}, 512);
    assert_passes(&body, 100);
    fifo_append(&body, "junk", 4);
    assert_int_equal(scan(&body, 100, &out), -1);
    assert_contains(err.message, "damaged");
}

static void test_what_is_held_is_bounded(UNUSED void **state)
{
    static const char empty_block[] = {0, 0, 0, '\xff', '\xff'};
    SCOPED(fifo_free) struct fifo body = {0};
    SCOPED(fifo_free) struct fifo out = {0};

    pack(&body, "word", 4, 6, Z_SYNC_FLUSH, NULL);
    while (fifo_size(&body) < 2 * MIB)
        fifo_append(&body, empty_block, sizeof(empty_block));
    assert_int_equal(scan(&body, 64 * KIB, &out), -1);
    assert_contains(err.message, "over 1 MiB");
}

static int hold_much(struct inflate_scan *held)
{
    static const char empty_block[] = {0, 0, 0, '\xff', '\xff'};
    SCOPED(fifo_free) struct fifo body = {0};
    SCOPED(fifo_free) struct fifo out = {0};
    int status;

    pack(&body, "word", 4, 6, Z_SYNC_FLUSH, NULL);
    while (fifo_size(&body) < 256 * KIB)
        fifo_append(&body, empty_block, sizeof(empty_block));
    assert_int_equal(inflate_scan_begin(held, "gzip", &err), 0);
    while ((status = inflate_scan_step(held, &patterns, &body, &out, &err)) > 0)
        continue;
    return status;
}

static void test_only_16_scans_hold_much_at_once(UNUSED void **state)
{
    for (int round = 0; round < 2; round++) {
        struct inflate_scan scans[17] = {0};

        for (size_t i = 0; i < ARRAY_LEN(scans); i++)
            assert_int_equal(hold_much(&scans[i]), i < 16 ? 0 : -1);
        assert_contains(err.message, "over 16 compressed responses");
        for (size_t i = 0; i < ARRAY_LEN(scans); i++)
            inflate_scan_free(&scans[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_bodies),
        cmocka_unit_test(test_a_flushed_line_is_not_delayed_but_its_last_word_is),
        cmocka_unit_test(test_a_secret_in_the_gzip_header_is_found),
        cmocka_unit_test(test_only_zeros_may_follow_a_member),
        cmocka_unit_test(test_what_is_held_is_bounded),
        cmocka_unit_test(test_only_16_scans_hold_much_at_once),
    };

    scrub_add(&patterns, SECRET);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
