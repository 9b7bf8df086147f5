#include "vmm/image/convert/stack.h"

#include <sqfs/block.h>

#include "vmm/base/memory.h"
#include "vmm/image/convert/converter.h"

/* The guest reserves several blocks of memory for each layer. So an upper layer that has little
 * data, and no large file, gets the smallest block size. */
#define SMALL_BLOCK_SIZE (4 * KIB)
#define SMALL_LAYER_MAX (256 * KIB)

void stack_destroy(struct stack *stack)
{
    for (size_t i = 0; i < stack->file_count; i++) {
        data_file_destroy(stack->files[i]);
        free(stack->files[i]);
    }
    free(stack->files);
    json_release(&stack->attributes);
    *stack = (struct stack){.output = stack->output};
}

struct data_file *stack_new_file(struct stack *stack)
{
    stack->files = memory_resize(stack->files, stack->file_count + 1, sizeof(void *));
    return stack->files[stack->file_count++] = memory_new(1, sizeof(struct data_file));
}

static struct fragment *stored_fragment(const struct node *node)
{
    return node->layer && node->content.has_fragment
               ? &node->layer->fragments[node->content.fragment]
               : NULL;
}

/* Capabilities and security labels are common, and hold no secret. */
static void note_attributes(json_object *set, const struct node *node)
{
    struct attribute attribute;

    for (size_t cursor = 0; node_next_attribute(node, &cursor, &attribute);) {
        const size_t size = strlen(attribute.name) + 1 + attribute.size; /* the value follows */

        if (strcmp(attribute.name, "security.capability") != 0 &&
            strcmp(attribute.name, "security.selinux") != 0)
            json_set_flag(set, sha256_of(attribute.name, size).hex, true);
    }
}

static void settle_name(struct name *name, void *context)
{
    struct stack *stack = context;
    struct node *node = name->node;
    struct fragment *fragment = stored_fragment(node);

    name->is_below = true;
    name->is_changed = false;
    node->stored_links = node->links;
    node->number = 0;
    node->is_opaque = false;
    node_forget_removed(node);
    note_attributes(stack->attributes, node);
    if (fragment)
        fragment->stored_names++;
}

/* Records that the stack now shows just what the tree holds. */
static void settle(struct converter *converter)
{
    struct stack *stack = &converter->stack;
    struct node *root = converter->tree.root;

    for (size_t i = 0; i < stack->count; i++) {
        for (uint32_t j = 0; j < stack->layers[i]->fragment_count; j++)
            stack->layers[i]->fragments[j].stored_names =
                stack->layers[i]->fragments[j].live_names = 0;
    }
    json_release(&stack->attributes);
    stack->attributes = json_new_object();
    root->number = 0;
    node_forget_removed(root);
    node_visit(root, settle_name, stack);
}

int stack_load(struct converter *converter, const int *layers, size_t count, size_t kept,
               struct error *err)
{
    struct stack *stack = &converter->stack;

    for (size_t i = 0; i < count; i++) {
        struct data_file *file = stack_new_file(stack);

        file->fd = layers[i];
        file->index = i;
        if (squash_read(converter, &converter->tree, file, i < kept ? SQUASH_KEPT : SQUASH_MERGED,
                        err) < 0)
            return -1;
        if (i < kept)
            stack->layers[stack->count++] = file;
        if (i + 1 == kept)
            settle(converter);
    }
    return 0;
}

static void find_relinked(struct name *name, void *live_attributes)
{
    struct node *node = name->node;

    note_attributes(live_attributes, node);
    if (!S_ISDIR(node->mode) && (name->is_changed || node->links != node->stored_links))
        node->layer = NULL;
}

static bool has_lost_attributes(const struct stack *stack, json_object *live)
{
    if (!stack->attributes)
        return false;
    json_object_object_foreach (stack->attributes, hash, unused) {
        (void)unused;
        if (!json_get_flag(live, hash))
            return true;
    }
    return false;
}

static void forget_layer(struct name *name, void *context)
{
    (void)context;
    name->is_below = false;
    name->node->layer = NULL;
    node_forget_removed(name->node);
}

static void count_live(struct name *name, void *context)
{
    struct fragment *fragment = stored_fragment(name->node);

    (void)context;
    if (fragment)
        fragment->live_names++;
}

/* The regular files of the new layer. */
struct totals {
    uint64_t size;
    uint64_t largest;
};

/* Marks the names that the new layer needs, with the folders above them. Returns whether the layer
 * needs `folder`. */
static bool mark_changes(struct node *folder, struct totals *totals)
{
    SCOPED_FREE struct name **names = node_list(folder);
    bool is_needed = folder->removed;

    for (size_t i = 0; names[i]; i++) {
        struct node *node = names[i]->node;
        const struct fragment *fragment = stored_fragment(node);

        if (fragment && fragment->live_names != fragment->stored_names)
            node->layer = NULL;
        if (!node->layer) {
            names[i]->is_changed = true;
            node->is_opaque = S_ISDIR(node->mode) && names[i]->is_below;
            totals->size += node->content.size;
            totals->largest = MAX(totals->largest, node->content.size);
        }
        if (S_ISDIR(node->mode) && mark_changes(node, totals))
            names[i]->is_changed = true;
        is_needed |= names[i]->is_changed;
    }
    return is_needed;
}

/* Copies have a budget of their own, so that many layers cannot each copy one large file. */
static int charge_copy(struct converter *converter, const struct content *content,
                       struct error *err)
{
    struct budget copies = converter->budget;

    converter->stack.copied += content_data_size(content) + content->block_count * sizeof(uint32_t);
    copies.unpacked = converter->stack.copied;
    return budget_check(&copies, 0, 0, err);
}

/* Puts the contents of the new layer into the spool, in blocks of the spool's size. */
static int gather(struct converter *converter, const struct node *folder, struct error *err)
{
    SCOPED_FREE struct name **names = node_list_changes(folder);
    struct spool *spool = &converter->spool;

    for (size_t i = 0; names[i]; i++) {
        struct node *node = names[i]->node;
        struct content *content = &node->content;

        if (S_ISDIR(node->mode) && gather(converter, node, err) < 0)
            return -1;
        if (content->size == 0 || (content->file == &spool->file &&
                                   (content->blocks || content->size < spool->file.block_size)))
            continue;
        const uint64_t holes = spool->holes; /* these were counted when they first came */
        spool->holes = 0;
        if (charge_copy(converter, content, err) < 0 || spool_copy(spool, content, NULL, err) < 0)
            return -1;
        spool->holes = holes;
    }
    return 0;
}

static int write_layer(struct converter *converter, const struct totals *totals, struct error *err)
{
    struct stack *stack = &converter->stack;
    struct data_file *spooled = &converter->spool.file;
    struct data_file *layer = stack_new_file(stack);

    if (stack->count > 0 && totals->largest < SQUASH_BLOCK_SIZE && totals->size <= SMALL_LAYER_MAX)
        spooled->block_size = SMALL_BLOCK_SIZE;
    *layer = (struct data_file){.fd = stack->output,
                                .offset = stack->output_size,
                                .block_size = spooled->block_size,
                                .index = stack->count};
    if (gather(converter, converter->tree.root, err) < 0 || squash_write(converter, layer, err) < 0)
        return -1;
    spooled->block_size = SQUASH_BLOCK_SIZE;
    spooled->size = 0;
    stack->output_size += layer->size;
    stack->layers[stack->count++] = layer;
    return 0;
}

int stack_push(struct converter *converter, bool needs_layer, struct error *err)
{
    struct stack *stack = &converter->stack;
    struct node *root = converter->tree.root;
    SCOPED_JSON json_object *live_attributes = json_new_object();
    struct totals totals = {0};

    node_visit(root, find_relinked, live_attributes);
    if (stack->must_merge || has_lost_attributes(stack, live_attributes)) {
        node_visit(root, forget_layer, NULL);
        node_forget_removed(root);
        stack->count = 0;
        stack->must_merge = false;
        needs_layer = true;
    }
    node_visit(root, count_live, NULL);
    const bool is_needed = mark_changes(root, &totals) || (needs_layer && stack->count == 0);
    if (is_needed && write_layer(converter, &totals, err) < 0)
        return -1;
    settle(converter);
    return is_needed;
}

struct live_data {
    struct buffer ranges; /* of struct mask_range */
    uint32_t inodes;
};

static void add_range(struct buffer *ranges, uint64_t layer, uint64_t start, uint64_t end)
{
    if (end > start)
        buffer_append(ranges, &(struct mask_range){layer, start, end - start},
                      sizeof(struct mask_range));
}

static void add_live_blocks(struct name *name, void *context)
{
    struct live_data *live = context;
    struct node *node = name->node;
    const struct content *content = &node->content;

    if (node->number)
        return;
    node->number = ++live->inodes;
    add_range(&live->ranges, node->layer->index, content->start,
              content->start + content_stored_size(content));
}

static void clear_number(struct name *name, void *context)
{
    (void)context;
    name->node->number = 0;
}

static void add_live_fragments(struct buffer *ranges, const struct data_file *layer)
{
    for (uint32_t i = 0; i < layer->fragment_count; i++) {
        const struct fragment *fragment = &layer->fragments[i];

        if (fragment->stored_names > 0)
            add_range(ranges, layer->index, fragment->start,
                      fragment->start + SQFS_ON_DISK_BLOCK_SIZE(fragment->word));
    }
}

static int by_position(const void *first, const void *second)
{
    const struct mask_range *one = first;
    const struct mask_range *other = second;

    if (one->layer != other->layer)
        return one->layer > other->layer ? 1 : -1;
    return (one->offset > other->offset) - (one->offset < other->offset);
}

uint32_t stack_mask(struct converter *converter, struct buffer *mask)
{
    const struct stack *stack = &converter->stack;
    struct live_data live = {.inodes = 1};

    node_visit(converter->tree.root, add_live_blocks, &live);
    for (size_t i = 0; i < stack->count; i++)
        add_live_fragments(&live.ranges, stack->layers[i]);
    struct mask_range *ranges = (void *)live.ranges.data;
    const size_t count = live.ranges.size / sizeof(*ranges);
    if (count > 0)
        qsort(ranges, count, sizeof(*ranges), by_position);

    /* The mask is what lies between those ranges. Nothing hides a part of the top layer. */
    for (size_t i = 0, next = 0; i + 1 < stack->count; i++) {
        const struct data_file *layer = stack->layers[i];
        uint64_t at = layer->data_start;

        for (; next < count && ranges[next].layer == i; next++) {
            add_range(mask, i, at, MIN(ranges[next].offset, layer->data_end));
            at = MAX(at, ranges[next].offset + ranges[next].size);
        }
        add_range(mask, i, at, layer->data_end);
    }
    buffer_free(&live.ranges);
    node_visit(converter->tree.root, clear_number, NULL);
    return live.inodes;
}
