#include "vmm/supervisor/output_log.h"

#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/supervisor/command.h"

/* Each chunk is charged this, so that many small writes cannot take more memory than large ones. */
#define CHUNK_COST 128
/* Consecutive writes to one stream are joined up to this size. */
#define CHUNK_SIZE_MAX (32 * KIB)

static void drop_oldest(struct supervisor *s)
{
    struct output_log *log = &s->log;
    struct output_chunk *oldest = TAILQ_FIRST(&log->chunks);
    struct command *command = oldest->delivered ? NULL : command_find(s, oldest->process);

    if (command)
        command->dropped += oldest->size;
    TAILQ_REMOVE(&log->chunks, oldest, link);
    log->cost -= CHUNK_COST + oldest->size;
    log->start += oldest->size;
    free(oldest->data);
    free(oldest);
}

static struct output_chunk *last_chunk(const struct output_log *log)
{
    return TAILQ_EMPTY(&log->chunks) ? NULL : TAILQ_LAST(&log->chunks, output_chunks);
}

void output_log_add(struct supervisor *s, uint32_t process, uint32_t type, const char *data,
                    size_t size)
{
    struct output_log *log = &s->log;
    struct output_chunk *chunk = last_chunk(log);

    if (!chunk)
        TAILQ_INIT(&log->chunks);
    if (!chunk || chunk->process != process || chunk->type != type || chunk->delivered ||
        chunk->size + size > CHUNK_SIZE_MAX) {
        chunk = memory_new(1, sizeof(*chunk));
        *chunk = (struct output_chunk){.offset = log->end, .process = process, .type = type};
        TAILQ_INSERT_TAIL(&log->chunks, chunk, link);
        log->cost += CHUNK_COST;
    }
    chunk->data = memory_resize(chunk->data, chunk->size + size, 1);
    memcpy(chunk->data + chunk->size, data, size);
    chunk->size += size;
    log->cost += size;
    log->end += size;
    while (log->cost > OUTPUT_LOG_MAX)
        drop_oldest(s);
}

static void put_gap(struct connection *c, uint64_t size)
{
    link_put(&c->link, FRAME_HOLE, 0, &size, sizeof(size));
}

void output_log_replay(struct output_log *log, struct connection *c)
{
    struct command *command = c->command;

    if (command->has_gap || command->dropped)
        put_gap(c, command->has_gap ? 0 : command->dropped);
    command->has_gap = false;
    command->dropped = 0;
    for (struct output_chunk *chunk = TAILQ_FIRST(&log->chunks); chunk;
         chunk = TAILQ_NEXT(chunk, link)) {
        if (chunk->process != command->agent.id || chunk->delivered)
            continue;
        link_put(&c->link, chunk->type, 0, chunk->data, chunk->size);
        c->owed[chunk->type - FRAME_STDOUT] += chunk->size;
        chunk->delivered = true;
    }
}

json_object *output_log_save(const struct output_log *log)
{
    json_object *saved = json_new_object();
    json_object *chunks = json_new_array();

    for (const struct output_chunk *chunk = TAILQ_FIRST(&log->chunks); chunk;
         chunk = TAILQ_NEXT(chunk, link)) {
        SCOPED_BUFFER struct buffer text = {0};
        json_object *about = json_new_object();

        base64_append(&text, chunk->data, chunk->size);
        json_set_int(about, "process", chunk->process);
        json_set_flag(about, "stderr", chunk->type == FRAME_STDERR);
        json_set_flag(about, "delivered", chunk->delivered);
        json_set_text(about, "data", text.data);
        json_append(chunks, about);
    }
    json_set_int(saved, "start", (int64_t)log->start);
    json_set(saved, "chunks", chunks);
    return saved;
}

void output_log_restore(struct supervisor *s, json_object *saved)
{
    json_object *chunks = json_get(saved, "chunks", json_type_array);

    s->log.start = s->log.end = (uint64_t)spec_number(saved, "start");
    for (size_t i = 0; i < json_length(chunks); i++) {
        json_object *about = json_object_array_get_idx(chunks, i);
        const char *text = json_get_text(about, "data");
        SCOPED_BUFFER struct buffer data = {0};
        struct error ignored;

        if (!text || base64_decode(&data, text, strlen(text), &ignored) < 0 || data.size == 0 ||
            data.size > FRAME_DATA_MAX)
            continue;
        output_log_add(s, (uint32_t)spec_number(about, "process"),
                       json_get_flag(about, "stderr") ? FRAME_STDERR : FRAME_STDOUT, data.data,
                       data.size);
        last_chunk(&s->log)->delivered = json_get_flag(about, "delivered");
    }
}

/* Queues output from the connection's cursor, until its queue holds `room`. */
static void feed(const struct output_log *log, struct connection *c, size_t room)
{
    struct output_chunk *chunk = last_chunk(log);

    if (c->cursor == log->end || fifo_size(&c->link.out) >= room)
        return;
    if (c->cursor < log->start)
        put_gap(c, log->start - c->cursor);
    c->cursor = MAX(c->cursor, log->start);
    while (chunk && chunk->offset > c->cursor)
        chunk = TAILQ_PREV(chunk, output_chunks, link);
    for (; chunk && fifo_size(&c->link.out) < room; chunk = TAILQ_NEXT(chunk, link)) {
        const size_t skipped = c->cursor - chunk->offset;
        link_put(&c->link, chunk->type, 0, chunk->data + skipped, chunk->size - skipped);
        c->cursor = chunk->offset + chunk->size;
    }
}

/* Without "follow" the whole log is queued at once, so that new output cannot prolong it. */
int output_log_start(struct supervisor *s, struct connection *c, struct error *err)
{
    c->follows = json_get_flag(c->request, "follow");
    if (control_put(&c->link, FRAME_DONE, NULL, err) < 0)
        return -1;
    if (!c->follows)
        output_log_finish(s, c);
    return OPERATION_DONE;
}

/* A reader of the log holds up no command, so its credit means nothing. */
int output_log_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                    struct error *err)
{
    (void)s;
    (void)c;
    return frame->type == FRAME_CREDIT ? OPERATION_DONE
                                       : fail(err, ERROR_BAD_REQUEST, "a frame is out of place");
}

int output_log_advance(struct supervisor *s, struct connection *c, struct error *err)
{
    (void)err;
    feed(&s->log, c, FRAME_DATA_MAX);
    return 0;
}

void output_log_finish(struct supervisor *s, struct connection *c)
{
    feed(&s->log, c, SIZE_MAX);
    connection_finish(s, c, FRAME_END, NULL);
}
