#include "guest-agent/files/transfer.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "guest-agent/egress/egress.h"
#include "guest-agent/egress/trust.h"
#include "guest-agent/files/build_mounts.h"
#include "guest-agent/files/file_call.h"
#include "guest-agent/files/prune.h"
#include "guest-agent/files/unedited.h"
#include "guest-agent/volumes/volumes.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/tree_writer.h"

/* Makes the folders above `path`, and opens the last of them. */
static int open_parent(const char *path, const struct account *owner, const char **name)
{
    const char *slash = strrchr(path, '/');
    SCOPED_FREE char *parent = text_copy_n(path, MAX((size_t)(slash - path), 1));

    *name = slash[1] ? slash + 1 : ".";
    if (account_make_folders(owner, parent) < 0)
        return -1;
    return open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

/* An empty folder that is copied onto becomes the user's, as a new one would: Git checks that. */
static int claim_if_empty(const char *path, const struct account *owner)
{
    SCOPED_FD int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return owner->uid != 0 && tree_is_empty(folder) ? fchown(folder, owner->uid, owner->gid) : 0;
}

static int put(struct link *link, const char *path, const char *user, struct error *err)
{
    struct account owner;
    struct tree_writer writer;
    char real[PATH_MAX];
    const char *name;

    if (account_find(user ? user : "", &owner, err) < 0)
        return -1;
    SCOPED_FD int parent = open_parent(path, &owner, &name);
    if (parent < 0 || claim_if_empty(path, &owner) < 0)
        return fail_errno(err, "cannot make the folder for %s", path);

    tree_writer_init(&writer, &(struct tree_destination){.parent = parent,
                                                         .name = name,
                                                         .set_owner = owner.uid || owner.gid,
                                                         .uid = owner.uid,
                                                         .gid = owner.gid});
    int status = tree_receive(link, &(struct tree_filter){0}, &writer.sink, err);
    if (tree_writer_finish(&writer, status, err) < 0)
        return -1;
    if (!realpath(path, real))
        return fail_errno(err, "cannot find it after the copy");
    return link_send(link, FRAME_DONE, real, strlen(real), err);
}

static int get(struct link *link, const char *path, json_object *request, struct error *err)
{
    SCOPED_FREE const char **globs =
        json_text_list(json_get(request, "exclude", json_type_array), 0);
    struct tree_filter filter = {globs, json_get_flag(request, "split_links"),
                                 .skip_git = json_get_flag(request, "skip_git")};
    SCOPED(pruner_free) struct pruner pruner = {0};
    struct tree_sender sender = tree_sender(link);

    if (!globs)
        return fail(err, ERROR_BAD_REQUEST, "cannot read the globs to exclude");
    SCOPED_FD int root = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (root < 0 && (errno == ENOENT || errno == ENOTDIR))
        return fail(err, ERROR_OUTPUT_MISSING, "it does not exist");
    if (root < 0)
        return fail_errno(err, "cannot open it");
    if (!json_get_flag(request, "prune"))
        return tree_walk(root, &filter, &sender.sink, err);
    /* Only a patch prunes. */
    if (pruner_begin(&pruner, link, root, &filter, err) < 0)
        return -1;
    return unedited_walk(root, &filter, &sender.sink, err);
}

static int get_layer(struct link *link, int changes, json_object *request, struct error *err)
{
    json_object *omit = json_get(request, "omit", json_type_array);

    if (omit && build_mounts_remove())
        json_append_text(omit, "/dev");
    return layer_send(link, changes, omit, err) < 0 ? -1
                                                    : link_send(link, FRAME_DONE, NULL, 0, err);
}

static int dispatch(struct link *link, const struct frame *frame, const struct groups *groups,
                    int changes, struct error *err)
{
    SCOPED_JSON json_object *request = frame_json(frame, err);
    const char *path = json_get_text(request, "path");

    if (!request)
        return -1;
    if (frame->type == FRAME_EGRESS)
        return egress_serve(link, request, err);
    if (frame->type == FRAME_VOLUME_FILE)
        return volume_file_serve(link, request, err);
    if (frame->type == FRAME_BUILD_MOUNTS)
        return build_mounts_add(request, err) < 0 ? -1 : link_send(link, FRAME_DONE, NULL, 0, err);
    if (json_get_flag(request, "quiesce"))
        groups_quiesce(groups);
    if ((frame->type == FRAME_LAYER || json_get_flag(request, "quiesce")) &&
        trust_withdraw(frame->type == FRAME_LAYER ? changes : -1, err) < 0)
        return -1;
    if (json_get_flag(request, "sync"))
        sync();
    if (frame->type == FRAME_FILE)
        return file_call_serve(link, request, err) < 0 ? -1
                                                       : link_send(link, FRAME_DONE, NULL, 0, err);
    if (frame->type == FRAME_LAYER)
        return get_layer(link, changes, request, err);
    if (!path || *path != '/')
        return fail(err, ERROR_BAD_REQUEST, "a transfer needs an absolute path");
    if (frame->type == FRAME_PUT)
        return put(link, path, json_get_text(request, "user"), err);
    return get(link, path, request, err);
}

int transfer_serve(struct link *link, const struct frame *request, const struct groups *groups,
                   int changes)
{
    struct error failure;
    struct error err;
    struct frame unread;

    int status = dispatch(link, request, groups, changes, &failure);
    if (status < 0)
        link_put_failure(link, 0, &failure);
    if (link_flush(link, &err) < 0)
        return -1;
    /* Wait for the host to close first. It does not read the answer until it has finished
     * sending. */
    while (link_receive(link, &unread, &err) == 0)
        continue;
    return status;
}
