/* A request is {call, owner, quota, name, parent, source, copy, has_input, user, password}, where
 * an image is its record. An answer is {record}, which is null if there is no image. */
#include "vmm/server/private_images.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/spawner.h"
#include "vmm/image/private.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/grants.h"

#define MESSAGE_SIZE_MAX (32 * MIB)
#define OWNER_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

static int write_message(json_object *message, struct error *err)
{
    SCOPED_FD int file = memfd_create("image-call", MFD_CLOEXEC);
    size_t size;
    const char *text = json_format(message, false, &size);

    if (file < 0 || fd_write_at(file, text, size, 0) < 0)
        return fail_errno(err, "cannot talk to the server's spawner");
    return fd_take(&file);
}

static json_object *read_message(int file, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (buffer_read_fd(&text, file, "a step of the build", MESSAGE_SIZE_MAX, err) < 0)
        return NULL;
    return json_parse_object(text.data, text.size, err);
}

/* Leaves `image` as it is if the message has none under `key`. */
static int open_member(struct image *image, json_object *message, const char *key,
                       struct error *err)
{
    json_object *record = spec_part(message, key);

    return record ? image_open_record(image, record, err) : 0;
}

static json_object *new_request(const char *call, const char *name,
                                const struct image_options *options)
{
    json_object *request = json_new_object();

    json_set_text(request, "call", call);
    json_set_text(request, "name", name);
    json_set_text(request, "owner", options->owner);
    json_set_int(request, "quota", (int64_t)MIN(options->quota, INT64_MAX));
    return request;
}

/* Takes `request`. Opens the answer's image as `image`, if that is not NULL. */
static int ask(json_object *request, int input, const int *cancel, struct image *image,
               struct error *err)
{
    SCOPED_JSON json_object *taken = request;

    json_set_flag(taken, "has_input", input >= 0);
    SCOPED_FD int file = write_message(taken, err);
    struct spawner_call call = SPAWNER_CALL(SPAWNER_PRIVATE_IMAGE, .cancel = cancel,
                                            .fds = {{file, input >= 0 ? input : file}, 2});
    if (file < 0 || spawner_call(&call, err) < 0)
        return -1;
    SCOPED_FD int reply = call.fd;
    SCOPED_JSON json_object *answer = read_message(reply, err);
    if (!answer || !image)
        return answer ? 0 : -1;
    *image = IMAGE_NONE;
    return open_member(image, answer, "record", err);
}

int private_images_apply(struct image *image, const struct image *parent,
                         const struct image_step *step, const struct image_options *options,
                         struct error *err)
{
    json_object *request = new_request("apply", step->cache_key, options);

    json_set(request, "parent", json_copy(parent->record));
    json_set(request, "source", step->source ? json_copy(step->source->record) : NULL);
    json_set(request, "copy", json_copy(step->copy));
    return ask(request, step->input, &step->cancel, image, err);
}

int private_images_find(struct image *image, const char *key, const struct image_options *options,
                        struct error *err)
{
    return ask(new_request("find", key, options), -1, NULL, image, err) < 0 ? -1
                                                                            : image->record != NULL;
}

int private_images_give_name(const char *name, const struct image *image,
                             const struct image_options *options, struct error *err)
{
    json_object *request = new_request("name", name, options);

    json_set(request, "parent", json_copy(image->record));
    return ask(request, -1, NULL, NULL, err);
}

int private_images_pull(struct image *image, const char *name, const struct image_options *options,
                        struct error *err)
{
    json_object *request = new_request("pull", name, options);

    json_set_text(request, "user", options->fetch.user);
    json_set_text(request, "password", options->fetch.password);
    return ask(request, -1, options->cancel, image, err);
}

int private_images_remove(const char *owner, const char *name, struct error *err)
{
    return ask(new_request("remove", name, &(struct image_options){.owner = owner}), -1, NULL, NULL,
               err);
}

/* A request, as the spawner has read it. */
struct order {
    json_object *request;
    const char *name;
    int input;
    struct image_options options;
    struct image parent;
    struct image source;
    struct image result;
};

static void order_free(struct order *order)
{
    image_close(&order->parent);
    image_close(&order->source);
    image_close(&order->result);
    json_release(&order->request);
}

static int serve_apply(struct order *order, struct error *err)
{
    const struct image_step step = {
        .input = json_get_flag(order->request, "has_input") ? order->input : -1,
        .copy = json_object_object_get(order->request, "copy"),
        .source = order->source.record ? &order->source : NULL,
        .cache_key = order->name,
        .cancel = *order->options.cancel,
    };

    return image_step_apply(&order->result, &order->parent, &step, &order->options, err);
}

static int serve_find(struct order *order, struct error *err)
{
    return image_step_find(&order->result, order->name, &order->options, err);
}

static int serve_name(struct order *order, struct error *err)
{
    order->result.record = image_give_name(order->name, &order->parent, &order->options, err);
    return order->result.record ? 0 : -1;
}

static int serve_pull(struct order *order, struct error *err)
{
    order->options.fetch =
        (struct fetch_options){.is_restricted = true,
                               .user = json_get_text(order->request, "user"),
                               .password = json_get_text(order->request, "password")};
    if (!grants_allow_pull(order->name))
        return fail(err, ERROR_DENIED, "the server's policies do not let it pull this image");
    order->result.record = image_pull(order->name, &order->options, err);
    return order->result.record ? 0 : -1;
}

static int serve_remove(struct order *order, struct error *err)
{
    return image_private_remove(order->options.owner, order->name, err);
}

static int carry_out(struct order *order, struct error *err)
{
    static const struct {
        const char *name;
        int (*serve)(struct order *order, struct error *err);
    } calls[] = {{"apply", serve_apply},
                 {"find", serve_find},
                 {"name", serve_name},
                 {"pull", serve_pull},
                 {"remove", serve_remove}};
    const char *call = json_get_text(order->request, "call");
    const char *owner = order->options.owner;

    if (!call || !order->name || !owner || !*owner || owner[strspn(owner, OWNER_CHARACTERS)])
        return fail(err, ERROR_BAD_REQUEST, "a private image needs an owner and a name");
    if (open_member(&order->parent, order->request, "parent", err) < 0 ||
        open_member(&order->source, order->request, "source", err) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(calls); i++) {
        if (!strcmp(call, calls[i].name))
            return calls[i].serve(order, err);
    }
    return fail(err, ERROR_BAD_REQUEST, "there is no such call on a private image");
}

int private_images_serve(int file, int input, int cancel, struct error *err)
{
    json_object *request = read_message(file, err);
    SCOPED(order_free)
    struct order order = {
        request,
        json_get_text(request, "name"),
        input,
        {.owner = json_get_text(request, "owner"),
         .quota = (uint64_t)spec_number(request, "quota"),
         .cancel = &cancel},
        IMAGE_NONE,
        IMAGE_NONE,
        IMAGE_NONE,
    };

    if (!request || carry_out(&order, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = json_new_object();
    json_set(answer, "record", json_object_get(order.result.record));
    return write_message(answer, err);
}
