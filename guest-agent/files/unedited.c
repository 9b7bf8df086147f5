#include "guest-agent/files/unedited.h"

#include <stdlib.h>
#include <string.h>

#include "guest-agent/egress/trust_edit.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

struct unedited {
    struct tree_sink sink;
    struct tree_sink *next;
    char root[PATH_MAX];
    json_object *stores; /* of trust_edit_list() */
    bool is_replaced;    /* the open file has been dealt with whole */
};

static int send_file(struct tree_sink *sink, struct tree_entry entry, const struct buffer *content,
                     struct error *err)
{
    entry.size = content->size;
    if (sink->begin(sink, &entry, err) < 0)
        return -1;
    for (size_t at = 0; at < content->size; at += FRAME_DATA_MAX) {
        if (sink->data(sink, content->data + at, MIN(content->size - at, FRAME_DATA_MAX), err) < 0)
            return -1;
    }
    return sink->end(sink, &entry, err) < 0 ? -1 : 0;
}

static int begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct unedited *view = (struct unedited *)sink;
    SCOPED_FREE char *path = text_format("%s/%s", view->root[1] ? view->root : "", entry->path);
    SCOPED_BUFFER struct buffer content = {0};

    view->is_replaced = entry->kind == ENTRY_FILE &&
                        json_get(view->stores, path, json_type_boolean) &&
                        trust_edit_read_original(path, &content);
    if (!view->is_replaced)
        return view->next->begin(view->next, entry, err);
    if (content.size == 0 && json_get_flag(view->stores, path))
        return 0;
    return send_file(view->next, *entry, &content, err);
}

static int data(struct tree_sink *sink, const void *bytes, uint64_t size, struct error *err)
{
    struct unedited *view = (struct unedited *)sink;

    return view->is_replaced ? 0 : view->next->data(view->next, bytes, size, err);
}

static int end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct unedited *view = (struct unedited *)sink;

    if (!view->is_replaced)
        return view->next->end(view->next, entry, err);
    view->is_replaced = false;
    return 0;
}

int unedited_walk(int root, const struct tree_filter *filter, struct tree_sink *sink,
                  struct error *err)
{
    SCOPED_JSON json_object *stores = trust_edit_list(err);
    struct unedited view = {{begin, data, end}, sink, .stores = stores};

    if (!stores)
        return -1;
    if (json_object_object_length(stores) == 0)
        return tree_walk(root, filter, sink, err);
    if (!realpath(fd_path(root).text, view.root))
        return fail_errno(err, "cannot tell where it is");
    return tree_walk(root, filter, &view.sink, err);
}
