#include "vmm/image/convert/codec.h"

#include <string.h>

#include "vmm/base/macros.h"

#define WINDOW_LOG_MAX 30

static void advance(struct codec_window *window, size_t in_left, size_t out_left)
{
    window->in += window->in_size - in_left;
    window->in_size = in_left;
    window->out += window->out_size - out_left;
    window->out_size = out_left;
}

static enum codec_result outcome(bool ended, bool valid)
{
    if (ended)
        return CODEC_END;
    return valid ? CODEC_MORE : CODEC_CORRUPT;
}

static bool gzip_begin(union codec_state *state)
{
    state->gzip = (z_stream){0};
    return inflateInit2(&state->gzip, 16 + MAX_WBITS) == Z_OK;
}

static enum codec_result gzip_step(union codec_state *state, struct codec_window *window)
{
    z_stream *gzip = &state->gzip;

    gzip->next_in = window->in;
    gzip->avail_in = (uInt)window->in_size;
    gzip->next_out = window->out;
    gzip->avail_out = (uInt)window->out_size;
    int status = inflate(gzip, Z_NO_FLUSH);
    advance(window, gzip->avail_in, gzip->avail_out);
    return outcome(status == Z_STREAM_END, status == Z_OK || status == Z_BUF_ERROR);
}

static void gzip_end(union codec_state *state)
{
    inflateEnd(&state->gzip);
}

static bool zstd_begin(union codec_state *state)
{
    state->zstd = ZSTD_createDCtx();
    return state->zstd &&
           !ZSTD_isError(ZSTD_DCtx_setParameter(state->zstd, ZSTD_d_windowLogMax, WINDOW_LOG_MAX));
}

static enum codec_result zstd_step(union codec_state *state, struct codec_window *window)
{
    ZSTD_inBuffer in = {window->in, window->in_size, 0};
    ZSTD_outBuffer out = {window->out, window->out_size, 0};
    size_t status = ZSTD_decompressStream(state->zstd, &out, &in);

    advance(window, in.size - in.pos, out.size - out.pos);
    return outcome(status == 0, !ZSTD_isError(status));
}

static void zstd_end(union codec_state *state)
{
    ZSTD_freeDCtx(state->zstd);
}

static bool xz_begin(union codec_state *state)
{
    state->xz = (lzma_stream)LZMA_STREAM_INIT;
    return lzma_stream_decoder(&state->xz, UINT64_C(1) << WINDOW_LOG_MAX, 0) == LZMA_OK;
}

static enum codec_result xz_step(union codec_state *state, struct codec_window *window)
{
    lzma_stream *xz = &state->xz;

    xz->next_in = window->in;
    xz->avail_in = window->in_size;
    xz->next_out = window->out;
    xz->avail_out = window->out_size;
    lzma_ret status = lzma_code(xz, LZMA_RUN);
    advance(window, xz->avail_in, xz->avail_out);
    return outcome(status == LZMA_STREAM_END, status == LZMA_OK || status == LZMA_BUF_ERROR);
}

static void xz_end(union codec_state *state)
{
    lzma_end(&state->xz);
}

static bool bzip2_begin(union codec_state *state)
{
    state->bzip2 = (bz_stream){0};
    return BZ2_bzDecompressInit(&state->bzip2, 0, 0) == BZ_OK;
}

static enum codec_result bzip2_step(union codec_state *state, struct codec_window *window)
{
    bz_stream *bzip2 = &state->bzip2;

    bzip2->next_in = (char *)window->in;
    bzip2->avail_in = (unsigned)window->in_size;
    bzip2->next_out = (char *)window->out;
    bzip2->avail_out = (unsigned)window->out_size;
    int status = BZ2_bzDecompress(bzip2);
    advance(window, bzip2->avail_in, bzip2->avail_out);
    return outcome(status == BZ_STREAM_END, status == BZ_OK);
}

static void bzip2_end(union codec_state *state)
{
    BZ2_bzDecompressEnd(&state->bzip2);
}

const struct codec *codec_detect(const unsigned char *start, size_t size)
{
    static const struct codec gzip = {"gzip", gzip_begin, gzip_step, gzip_end};
    static const struct codec zstd = {"zstd", zstd_begin, zstd_step, zstd_end};
    static const struct codec xz = {"xz", xz_begin, xz_step, xz_end};
    static const struct codec bzip2 = {"bzip2", bzip2_begin, bzip2_step, bzip2_end};

    if (size < 10)
        return NULL;
    if (memcmp(start, "\x1f\x8b\x08", 3) == 0)
        return &gzip;
    /* The second is a skippable frame (RFC 8878, 3.1.2). */
    if (memcmp(start, "\x28\xb5\x2f\xfd", 4) == 0 ||
        ((start[0] & 0xf0) == 0x50 && memcmp(start + 1, "\x2a\x4d\x18", 3) == 0))
        return &zstd;
    if (memcmp(start, "\3757zXZ", 6) == 0)
        return &xz;
    /* "BZh" alone could begin a file's name. */
    return memcmp(start, "BZh", 3) == 0 && memcmp(start + 4, "1AY&SY", 6) == 0 ? &bzip2 : NULL;
}
