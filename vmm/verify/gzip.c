#include "vmm/verify/gzip.h"

#include <string.h>
#include <zlib.h>

#include "vmm/base/memory.h"

#define GZIP_WINDOW (MAX_WBITS + 16) /* how zlib is asked for gzip's framing */

int gzip_deflate(struct buffer *out, const char *text, struct error *err)
{
    Bytef body[GZIP_SIZE_MAX];
    z_stream stream = {.next_in = (Bytef *)text,
                       .avail_in = (uInt)strlen(text),
                       .next_out = body,
                       .avail_out = sizeof(body)};

    memory_require(deflateInit2(&stream, Z_BEST_COMPRESSION, Z_DEFLATED, GZIP_WINDOW, MAX_MEM_LEVEL,
                                Z_DEFAULT_STRATEGY) == Z_OK);
    const int status = deflate(&stream, Z_FINISH);
    deflateEnd(&stream);
    if (status != Z_STREAM_END)
        return fail(err, ERROR_TOO_LARGE, "the text is too long to compress");
    buffer_append(out, body, stream.total_out);
    return 0;
}

void gzip_inflate(struct buffer *out, const struct buffer *body)
{
    Bytef text[GZIP_SIZE_MAX];
    z_stream stream = {.next_in = (Bytef *)body->data,
                       .avail_in = (uInt)body->size,
                       .next_out = text,
                       .avail_out = sizeof(text)};

    memory_require(inflateInit2(&stream, GZIP_WINDOW) == Z_OK);
    inflate(&stream, Z_SYNC_FLUSH);
    inflateEnd(&stream);
    buffer_append(out, text, stream.total_out);
}
