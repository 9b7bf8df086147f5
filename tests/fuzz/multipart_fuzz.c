/* A Content-Type, a NUL, and a form. It reads the same however it is cut up, and no part's content
 * holds the delimiter. */
#include "tests/fuzz/fuzz.h"
#include "vmm/server/multipart.h"

struct source {
    struct input bytes;
    size_t piece;
};

static ssize_t read_piece(void *context, void *data, size_t size, struct error *err)
{
    struct source *source = context;
    struct input part = take_bytes(&source->bytes, MIN(size, source->piece));

    (void)err;
    memcpy(data, part.data, part.size);
    return (ssize_t)part.size;
}

static int read_part(struct multipart *parts, size_t piece, struct buffer *all, struct error *err)
{
    SCOPED_FREE char *data = malloc(piece);
    ssize_t count;

    buffer_printf(all, "%s|%s|", parts->name ? parts->name : "",
                  parts->filename ? parts->filename : "");
    size_t start = all->size;
    while ((count = multipart_read(parts, data, piece, err)) > 0)
        buffer_append(all, data, (size_t)count);
    require(
        !memmem(all->data + start, all->size - start, parts->delimiter, strlen(parts->delimiter)));
    return (int)count;
}

/* Appends every part's names and content. */
static bool read_form(const char *type, struct source source, struct buffer *all)
{
    SCOPED_MULTIPART struct multipart parts = {.read = read_piece, .source = &source};
    struct error err = {0};
    int status = multipart_begin(&parts, type, &err);

    while (status == 0 && (status = multipart_next(&parts, &err)) > 0)
        status = read_part(&parts, source.piece, all, &err);
    return status == 0 || refused(&err, ERROR_BAD_REQUEST);
}

bool fuzz_one(struct input *input)
{
    size_t piece = take8(input) + 1U;
    struct input text = take_text(input);
    SCOPED_FREE char *type = strndup((const char *)text.data, text.size);
    SCOPED_BUFFER struct buffer whole = {0};
    SCOPED_BUFFER struct buffer pieced = {0};
    bool accepted = read_form(type, (struct source){*input, input->size + 1}, &whole);

    require(read_form(type, (struct source){*input, piece}, &pieced) == accepted);
    if (!accepted || whole.size == 0)
        return false;
    require(whole.size == pieced.size && memcmp(whole.data, pieced.data, whole.size) == 0);
    return true;
}

void fuzz_seed(void)
{
    static const char form[] =
        "\2multipart/form-data; a=b; boundary=\"x\"\0"
        "first\r\n--x\r\nContent-Disposition: form-data; name=f; filename=\"a%22\\\"b\"\r\n\r\n"
        "text\r\n-\r\n--x \r\n\r\n\r\n--x--\r\n";

    seed_bytes(form, sizeof(form) - 1);
    seed_end();
}
