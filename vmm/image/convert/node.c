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

static void free_name(void *name)
{
    node_release(&((struct name *)name)->node);
    free(name);
}

void node_release(struct node **node)
{
    struct node *released = TAKE(*node);

    if (!released || --released->links > 0)
        return;
    tdestroy(released->children, free_name);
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
    struct name **names; /* NULL while counting */
    size_t count;
};

static void collect(const void *branch, VISIT visit, void *context)
{
    struct listing *listing = context;

    if (visit != postorder && visit != leaf)
        return;
    if (listing->names)
        listing->names[listing->count] = *(struct name *const *)branch;
    listing->count++;
}

struct name **node_list(const struct node *folder)
{
    struct listing listing = {0};

    twalk_r(folder->children, collect, &listing);
    listing = (struct listing){memory_new(listing.count + 1, sizeof(void *)), 0};
    twalk_r(folder->children, collect, &listing);
    return listing.names;
}
