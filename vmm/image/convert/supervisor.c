#include "vmm/image/convert/supervisor.h"

#include <stdbool.h>
#include <stdio.h>

#define REPORT_EVERY (256 * KIB)

static struct image_message progress;
static uint64_t next_report = UINT64_MAX;

static int exchange(struct image_message *message, int *fd, struct error *err)
{
    if (image_message_send(CONVERTER_CONTROL, message, -1) < 0 ||
        image_message_receive(CONVERTER_CONTROL, message, fd) <= 0)
        return fail(err, ERROR_HOST_ERROR, "the converter has lost its supervisor");
    return 0;
}

int supervisor_ask(enum image_message_type type, const char *name, int *fd, struct error *err)
{
    struct image_message message = {.type = type};

    if (snprintf(message.text, sizeof(message.text), "%s", name) >= (int)sizeof(message.text))
        return fail(err, ERROR_BAD_IMAGE, "the file name %.100s... is too long", name);
    return exchange(&message, fd, err);
}

int supervisor_open_layer(size_t index, int *fd, struct error *err)
{
    return exchange(&(struct image_message){.type = IMAGE_OPEN_LAYER, .done = index}, fd, err);
}

int supervisor_add_layer(size_t below, uint64_t size, struct error *err)
{
    return exchange(&(struct image_message){.type = IMAGE_ADD_LAYER, .done = below, .total = size},
                    NULL, err);
}

void supervisor_expect(uint64_t total)
{
    progress = (struct image_message){.type = IMAGE_PROGRESS, .total = total};
    next_report = 0;
}

void supervisor_advance(uint64_t bytes)
{
    progress.done += bytes;
    if (bytes == 0 || (progress.done < next_report && progress.done != progress.total))
        return;
    bool sent = image_message_send(CONVERTER_CONTROL, &progress, -1) == 0;
    next_report = sent ? progress.done + REPORT_EVERY : UINT64_MAX;
}
