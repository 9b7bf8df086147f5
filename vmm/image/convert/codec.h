/* Decompressors behind one interface. They are used directly, not through libarchive, whose gzip
 * reader does not check the CRC. */
#pragma once

#include <bzlib.h>
#include <lzma.h>
#include <stdbool.h>
#include <zlib.h>
#include <zstd.h>

union codec_state {
    z_stream gzip;
    ZSTD_DCtx *zstd;
    lzma_stream xz;
    bz_stream bzip2;
};

/* The input and output buffers. step() advances both. */
struct codec_window {
    unsigned char *in;
    size_t in_size;
    unsigned char *out;
    size_t out_size;
};

enum codec_result {
    CODEC_MORE,
    CODEC_END, /* of one member; another may follow, after end() and begin() */
    CODEC_CORRUPT,
};

struct codec {
    const char *name;
    bool (*begin)(union codec_state *state);
    enum codec_result (*step)(union codec_state *state, struct codec_window *window);
    void (*end)(union codec_state *state);
};

#define CODEC_SNIFF_SIZE 512

/* Detects the codec from the first bytes, since media types are often wrong. Returns NULL if the
 * data is not compressed. */
const struct codec *codec_detect(const unsigned char *start, size_t size);
