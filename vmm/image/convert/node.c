/* The inodes of a struct rootfs. */
#include <search.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/image/convert/rootfs.h"
#include "vmm/image/limits.h"

struct node *node_new(mode_t mode)
{
    struct node *node = memory_new(1, sizeof(*node));

    node->mode = mode;
    node->links = 1;
    return node;
}

struct node *node_clone(const struct node *node)
{
    struct node *clone = node_new(node->mode);
    const size_t size = node->content.block_count * sizeof(*node->content.blocks);

    clone->uid = node->uid;
    clone->gid = node->gid;
    clone->mtime = node->mtime;
    clone->device = node->device;
    clone->attribute_count = node->attribute_count;
    if (node->attributes.size > 0)
        buffer_append(&clone->attributes, node->attributes.data, node->attributes.size);
    clone->target = text_copy(node->target);
    clone->content = node->content;
    clone->content.blocks = size ? memcpy(memory_new(1, size), node->content.blocks, size) : NULL;
    return clone;
}

static void free_name(void *name)
{
    node_release(&((struct name *)name)->node);
    free(name);
}

void node_forget_removed(struct node *folder)
{
    tdestroy(TAKE(folder->removed), free_name);
}

void node_release(struct node **node)
{
    struct node *released = TAKE(*node);

    if (!released || --released->links > 0)
        return;
    tdestroy(released->children, free_name);
    node_forget_removed(released);
    buffer_free(&released->attributes);
    free(released->target);
    free(released->content.blocks);
    free(released);
}

/* An attribute is stored as its value's size, its name with a NUL, and its value. */
int node_add_attribute(struct node *node, const struct attribute *attribute, struct error *err)
{
    struct buffer *all = &node->attributes;

    if (++node->attribute_count > IMAGE_ATTRIBUTES_MAX)
        return fail(err, ERROR_TOO_LARGE, "it has more than %d attributes", IMAGE_ATTRIBUTES_MAX);
    buffer_append(all, &attribute->size, sizeof(attribute->size));
    buffer_append(all, attribute->name, strlen(attribute->name) + 1);
    buffer_append(all, attribute->value, attribute->size);
    return 0;
}

bool node_next_attribute(const struct node *node, size_t *cursor, struct attribute *attribute)
{
    if (*cursor >= node->attributes.size)
        return false;
    const char *at = node->attributes.data + *cursor;
    memcpy(&attribute->size, at, sizeof(attribute->size));
    attribute->name = at + sizeof(attribute->size);
    attribute->value = attribute->name + strlen(attribute->name) + 1;
    *cursor += sizeof(attribute->size) + strlen(attribute->name) + 1 + attribute->size;
    return true;
}

struct listing {
    bool changes_only;
    struct name **names; /* NULL while counting */
    size_t count;
};

static void collect(const void *branch, VISIT visit, void *context)
{
    struct listing *listing = context;
    struct name *name = *(struct name *const *)branch;

    if ((visit != postorder && visit != leaf) || (listing->changes_only && !name->is_changed))
        return;
    if (listing->names)
        listing->names[listing->count] = name;
    listing->count++;
}

static int by_text(const void *first, const void *second)
{
    return strcmp((*(struct name *const *)first)->text, (*(struct name *const *)second)->text);
}

static struct name **list(const struct node *folder, bool changes_only)
{
    const void *removed = changes_only ? folder->removed : NULL;
    struct listing listing = {.changes_only = changes_only};

    twalk_r(folder->children, collect, &listing);
    twalk_r(removed, collect, &listing);
    listing.names = memory_new(listing.count + 1, sizeof(void *));
    listing.count = 0;
    twalk_r(folder->children, collect, &listing);
    twalk_r(removed, collect, &listing);
    if (removed)
        qsort(listing.names, listing.count, sizeof(void *), by_text);
    return listing.names;
}

struct name **node_list(const struct node *folder)
{
    return list(folder, false);
}

struct name **node_list_changes(const struct node *folder)
{
    return list(folder, true);
}

void node_visit(const struct node *folder, void (*visit)(struct name *name, void *context),
                void *context)
{
    SCOPED_FREE struct name **names = node_list(folder);

    for (size_t i = 0; names[i]; i++) {
        visit(names[i], context);
        if (names[i]->node->children)
            node_visit(names[i]->node, visit, context);
    }
}
