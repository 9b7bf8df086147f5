#include "vmm/sandbox/output_tail.h"

#include "vmm/base/thread.h"
#include "vmm/protocol/guest_text.h"

void output_tail_add(struct output_tail *tail, size_t stream, const char *data, size_t size)
{
    HOLD(&tail->mutex);
    struct fifo *kept = &tail->streams[stream];

    if (tail->copy)
        output_tail_add(tail->copy, stream, data, size);
    tail->sizes[stream] += size;
    fifo_append(kept, data, size);
    if (fifo_size(kept) <= OUTPUT_TAIL_MAX)
        return;
    fifo_drop(kept, fifo_size(kept) - OUTPUT_TAIL_MAX);
    tail->truncated[stream] = true;
    /* Drop the rest of a UTF-8 character that was cut. */
    for (int i = 0; i < 3 && (*fifo_front(kept) & 0xc0) == 0x80; i++)
        fifo_drop(kept, 1);
}

void output_tail_describe(struct output_tail *tail, json_object *object)
{
    static const char *const names[][2] = {{"stdout", "stdout_truncated"},
                                           {"stderr", "stderr_truncated"}};
    HOLD(&tail->mutex);

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        const char *data = fifo_front(&tail->streams[i]);

        json_set_bytes(object, names[i][0], data,
                       text_whole_size(data, fifo_size(&tail->streams[i])));
        json_set_flag(object, names[i][1], tail->truncated[i]);
    }
}

void output_tail_free(struct output_tail *tail)
{
    for (size_t i = 0; i < ARRAY_LEN(tail->streams); i++)
        fifo_free(&tail->streams[i]);
}
