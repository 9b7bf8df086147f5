#include "vmm/server/api/native/run_request.h"

#include <string.h>

#include "vmm/server/api/native/webhook.h"
#include "vmm/server/node.h"

#define FILE_MODE 0644

void order_free(struct order **freed)
{
    SCOPED_FREE struct order *order = TAKE(*freed);

    if (!order)
        return;
    for (size_t i = 0; i < order->place_count; i++)
        place_close(&order->places[i]);
    for (size_t i = 0; i < order->upload_count; i++)
        buffer_free(&order->uploads[i].content);
    free(order->places);
    free(order->uploads);
    free((void *)order->request.command);
    free((void *)order->request.env);
    free((void *)order->request.labels);
    free((void *)order->request.exclude);
    free((void *)order->request.reach.allow);
    free((void *)order->request.reach.secrets);
    free((void *)order->collect);
    buffer_free(&order->input);
    json_release(&order->fields);
    json_release(&order->texts);
    parcel_free(&order->parcel);
    exchange_return_held(order->held);
    tenant_release(&order->tenant);
}

/* A copy that lasts as long as the order. */
static const char *order_keep(struct order *order, const char *text)
{
    json_append_text(order->texts, text);
    return json_text(
        json_object_array_get_idx(order->texts, json_object_array_length(order->texts) - 1));
}

struct upload *order_add_upload(struct order *order, const char *path, struct error *err)
{
    if (order->upload_count == ORDER_FILES_MAX) {
        error_set(err, "too_large", "there are over %d files: use an archive", ORDER_FILES_MAX);
        return NULL;
    }
    if (powerof2(order->upload_count)) {
        struct upload *grown =
            reallocarray(order->uploads, 2 * order->upload_count + 1, sizeof(*grown));
        if (!grown) {
            (void)fail_memory(err);
            return NULL;
        }
        order->uploads = grown;
    }
    order->uploads[order->upload_count] =
        (struct upload){order_keep(order, path), .mode = FILE_MODE};
    return &order->uploads[order->upload_count++];
}

static int add_place(struct order *order, const char *path, struct carried carried,
                     struct error *err)
{
    if (place_carry(&order->places[order->place_count], path, carried, err) < 0)
        return fail_within(err, "'%.200s'", path);
    order->place_count++;
    return 0;
}

/* Unless the caller chooses, a tool returns whatever it has made of what it may return by name. */
static int add_returns(struct order *order, const struct tool *tool, struct error *err)
{
    const struct carried back = {.sink = &order->parcel.sink, .optional = true};
    const size_t workdir = strlen(TOOL_WORKDIR "/");

    for (size_t i = 0; i < tool->returns.count; i++) {
        const char *path = tool->returns.items[i];
        if (!strpbrk(path, "*?[\\") &&
            add_place(order, strncmp(path, TOOL_WORKDIR "/", workdir) ? path : path + workdir, back,
                      err) < 0)
            return -1;
    }
    return 0;
}

static int lay_out_places(struct order *order, struct error *err)
{
    struct sandbox_request *request = &order->request;
    const struct tool *tool = request->tool ? policy_tool(request->policy, request->tool) : NULL;
    const struct carried back = {.sink = &order->parcel.sink};
    size_t wanted = 0;

    while (order->collect && order->collect[wanted])
        wanted++;
    order->places = calloc(order->upload_count + wanted + (tool ? tool->returns.count : 0) + 1,
                           sizeof(*order->places));
    if (!order->places)
        return fail_memory(err);
    for (size_t i = 0; i < order->upload_count; i++) {
        const struct upload *file = &order->uploads[i];
        const struct carried sent = {
            .data = file->content.data, .size = file->content.size, .mode = file->mode};
        if (add_place(order, file->path, sent, err) < 0)
            return fail_within(err, "files");
    }
    for (size_t i = 0; i < wanted; i++) {
        if (add_place(order, order->collect[i], back, err) < 0)
            return fail_within(err, "collect");
    }
    if (tool && !order->collect && add_returns(order, tool, err) < 0)
        return -1;
    request->inputs = order->places;
    request->input_count = order->upload_count;
    request->outputs = order->places + order->upload_count;
    request->output_count = order->place_count - order->upload_count;
    if (!order->changes)
        return 0;
    request->changes = order->places + order->place_count;
    return add_place(order, order->changes, back, err);
}

static void hash_item(struct sha256 *hash, const void *data, uint64_t size)
{
    sha256_add(hash, &size, sizeof(size));
    sha256_add(hash, data, size);
}

/* Of what was read, since a form has a new boundary each time it is sent. */
static void take_fingerprint(struct order *order)
{
    const char *tool = order->request.tool ? order->request.tool : "";
    struct sha256 hash;
    size_t size;
    const char *fields = json_format(order->fields, false, &size);

    sha256_begin(&hash);
    hash_item(&hash, tool, strlen(tool));
    hash_item(&hash, fields, size);
    for (size_t i = 0; i < order->upload_count; i++) {
        hash_item(&hash, order->uploads[i].path, strlen(order->uploads[i].path));
        hash_item(&hash, order->uploads[i].content.data, order->uploads[i].content.size);
    }
    order->fingerprint = sha256_end(&hash);
}

static int check_manner(struct order *order, const struct exchange *x, struct error *err)
{
    const char *preference = exchange_header(x, "Prefer");

    order->async |= order->webhook || (preference && strcasestr(preference, "respond-async"));
    if (order->stream && (order->async || exchange_header(x, "Idempotency-Key")))
        return fail(err, "bad_request",
                    "a stream is not stored, so it cannot be asynchronous or have a webhook or an "
                    "Idempotency-Key");
    if (!order->webhook)
        return 0;
    order->request.webhook = &order->webhook_endpoint;
    if (webhook_parse(order->webhook, order->request.policy, &order->webhook_endpoint, err) < 0)
        return fail_within(err, "webhook");
    return 0;
}

static int read_body(struct order *order, struct exchange *x, struct error *err)
{
    if (exchange_has_type(x, "multipart/form-data"))
        return order_read_form(order, x, err);
    order->fields = exchange_read_json(x, err);
    return order->fields ? 0 : -1;
}

struct order *order_read(struct http_call *call, const char *tool, struct error *err)
{
    SCOPED_ORDER struct order *order = calloc(1, sizeof(*order));

    if (!order) {
        (void)fail_memory(err);
        return NULL;
    }
    order->texts = json_new_array();
    if (read_body(order, call->x, err) < 0 || front_renew_key(call, err) < 0)
        return NULL;
    order->tenant = tenant_hold(call->tenant);
    order->request = front_request(order->tenant);
    order->request.peer = order_keep(order, exchange_peer(call->x));
    order->request.tool = tool ? order_keep(order, tool) : NULL;
    parcel_init(&order->parcel, service.body_max);
    if (order_apply_fields(order, err) < 0 || check_manner(order, call->x, err) < 0 ||
        node_check_task(&order->request, err) < 0 || lay_out_places(order, err) < 0)
        return NULL;
    if (exchange_header(call->x, "Idempotency-Key"))
        take_fingerprint(order);
    order->held = exchange_take_held(call->x);
    return TAKE(order);
}
