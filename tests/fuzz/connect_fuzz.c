/* The envelopes of a Connect stream, which arrives in pieces. Each message is just the bytes that
 * its length covers, and reads the same once it has been sent back. */
#include <endian.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/document.h"
#include "vmm/server/api/e2b/rpc.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/share.h"

static struct input body;
static size_t piece;
static struct buffer written;

ssize_t __wrap_exchange_read(struct exchange *x, void *data, size_t size);
ssize_t __wrap_exchange_read(struct exchange *x, void *data, size_t size)
{
    struct input part = take_bytes(&body, MIN(size, piece));

    require(x && size > 0);
    memcpy(data, part.data, part.size);
    return (ssize_t)part.size;
}

int __wrap_exchange_write(struct exchange *x, const void *data, size_t size, struct error *err);
int __wrap_exchange_write(struct exchange *x, const void *data, size_t size, struct error *err)
{
    (void)err;
    (void)x;
    buffer_append(&written, data, size);
    return 0;
}

/* NULL unless the next envelope is plain and whole, and holds an object. */
static json_object *expect_message(struct input *stream)
{
    SCOPED_JSON json_object *message = NULL;
    bool plain = stream->size >= 5 && take8(stream) == 0;
    size_t size = be32toh(take32(stream));
    struct input text = take_bytes(stream, size);
    struct error err;

    if (!plain || text.size < size ||
        document_parse((const char *)text.data, size, &message, &err) < 0)
        return NULL;
    return json_object_is_type(message, json_type_object) ? TAKE(message) : NULL;
}

static void check_echo(struct rpc *rpc)
{
    /* Sending lets go of the request. */
    SCOPED_JSON json_object *sent = json_object_get(rpc->request);
    struct error err;

    require(rpc_send(rpc, json_object_get(sent), &err) == 0);
    struct input stream = {(const uint8_t *)written.data, written.size};
    SCOPED_JSON json_object *echoed = expect_message(&stream);
    require(json_object_equal(echoed, sent) && stream.size == 0);
    buffer_free(&written);
}

bool fuzz_one(struct input *input)
{
    struct exchange x = {.status = 200, .gone = -1, .account = account_of(NULL)};
    struct rpc rpc = {.x = &x};
    struct error err = {0};
    int found;

    share_configure(RESOURCE_REQUEST_MEMORY, UINT64_MAX / 4);
    piece = take8(input) + 1U;
    body = *input;
    do {
        bool ended = input->size == 0;
        SCOPED_JSON json_object *expected = expect_message(input);

        found = rpc_receive(&rpc, &err);
        require(found == (ended ? 0 : expected ? 1 : -1));
        if (found > 0) {
            require(json_object_equal(rpc.request, expected) && body.size == input->size);
            check_echo(&rpc);
        }
    } while (found > 0);
    json_release(&rpc.request);
    exchange_return_held(exchange_take_held(&x));
    return found == 0 || refused(&err, ERROR_NONE);
}

void fuzz_seed(void)
{
    static const char *const messages[] = {"{'start':{'process':{'pid':7}}}", "{}",
                                           "{'data':{'input':{'stdin':'aGk='}}}"};

    seed_number(3, 1);
    for (size_t i = 0; i < ARRAY_LEN(messages); i++) {
        seed_bytes((uint8_t[]){0, 0, 0, 0, (uint8_t)strlen(messages[i])}, 5);
        seed_json(messages[i]);
    }
    seed_end();
}
