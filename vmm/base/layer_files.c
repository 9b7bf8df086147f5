#include "vmm/base/layer_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"

/* A server's connections may need nearly all of this many descriptors. */
#define DESCRIPTORS_SCARCE 65536

struct file_id {
    dev_t device;
    ino_t inode;
};

struct layer_set {
    struct layer_files files;
    size_t references;
    /* A descriptor also has a path, by which it is linked. So the folder's comes first. */
    struct file_id ids[1 + LAYERS_MAX];
    bool is_listed;
    LIST_ENTRY(layer_set) link;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* The sets that layer_files_open() has made, and their descriptors. */
static LIST_HEAD(set_list, layer_set) opened;
static size_t opened_count;

static struct layer_set *set_new(void)
{
    struct layer_set *set = memory_new(1, sizeof(*set));

    set->references = 1;
    return set;
}

const struct layer_files *layer_files_hold(const struct layer_files *layers)
{
    HOLD(&mutex);

    if (layers)
        CONTAINER_OF(layers, struct layer_set, files)->references++;
    return layers;
}

/* Returns whether that was the last reference. */
static bool drop_reference(struct layer_set *set)
{
    HOLD(&mutex);

    if (--set->references > 0)
        return false;
    if (set->is_listed) {
        LIST_REMOVE(set, link);
        opened_count -= set->files.count;
    }
    return true;
}

void layer_files_release(const struct layer_files **layers)
{
    struct layer_set *set = *layers ? CONTAINER_OF(TAKE(*layers), struct layer_set, files) : NULL;

    if (!set || !drop_reference(set))
        return;
    while (set->files.count > 0)
        fd_close(&set->files.fds[--set->files.count]);
    free(set);
}

static const struct layer_files *find_opened(const struct file_id *ids, size_t count)
{
    for (struct layer_set *set = LIST_FIRST(&opened); set; set = LIST_NEXT(set, link)) {
        if (set->files.count == count && !memcmp(set->ids, ids, (1 + count) * sizeof(*ids))) {
            set->references++;
            return &set->files;
        }
    }
    return NULL;
}

static int fail_layer(const struct stack_layer *layer, struct error *err)
{
    if (errno != ENOENT)
        return fail_errno(err, "cannot open the image's layer %s", layer_name(layer).text);
    return fail(err, ERROR_IMAGE_NOT_FOUND, "the image's layer %s is missing",
                layer_name(layer).text);
}

static int identify(const struct layer_stack *stack, int folder, struct file_id *ids,
                    struct error *err)
{
    struct stat info;

    if (fstat(folder, &info) < 0)
        return fail_errno(err, "cannot open the image's layers");
    *ids++ = (struct file_id){info.st_dev, info.st_ino};
    for (const struct stack_layer *each = stack->layers; each < stack->layers + stack->count;
         each++) {
        if (fstatat(folder, layer_name(each).text, &info, 0) < 0)
            return fail_layer(each, err);
        if ((uint64_t)info.st_size != each->size)
            return fail(err, ERROR_BAD_IMAGE, "the image's layer %s is damaged",
                        layer_name(each).text);
        *ids++ = (struct file_id){info.st_dev, info.st_ino};
    }
    return 0;
}

/* A file may have been replaced since it was identified, so its descriptor has the last word. */
static int open_each(struct layer_set *set, const struct layer_stack *stack, int folder,
                     struct error *err)
{
    for (size_t i = 0; i < stack->count; i++) {
        SCOPED_FD int fd = openat(folder, layer_name(&stack->layers[i]).text, O_RDONLY | O_CLOEXEC);
        struct stat info;

        if (fd < 0 || fstat(fd, &info) < 0)
            return fail_layer(&stack->layers[i], err);
        set->ids[1 + i] = (struct file_id){info.st_dev, info.st_ino};
        set->files.fds[set->files.count++] = fd_take(&fd);
    }
    return 0;
}

/* A sixteenth of the process's descriptors, but enough for three images, and half of those that are
 * not scarce. Under systemd's usual limit, that is more than a server's queues can hold. */
static uint64_t descriptors_for_layers(void)
{
    struct rlimit descriptors = {0};

    getrlimit(RLIMIT_NOFILE, &descriptors);
    const uint64_t limit = descriptors.rlim_cur;
    return MAX(limit / 16, 3 * LAYERS_MAX) + (limit - MIN(limit, DESCRIPTORS_SCARCE)) / 2;
}

/* The lock is held while the files are opened, so that a burst of requests opens them once. */
static int find_or_open(const struct layer_files **layers, struct layer_set *fresh,
                        const struct layer_stack *stack, int folder, struct error *err)
{
    HOLD(&mutex);

    if ((*layers = find_opened(fresh->ids, stack->count)))
        return 0;
    if (opened_count + stack->count > descriptors_for_layers())
        return fail(err, ERROR_OVERLOADED,
                    "too many images with layers are in use: try again shortly, or raise the limit "
                    "on open files");
    if (open_each(fresh, stack, folder, err) < 0)
        return -1;
    LIST_INSERT_HEAD(&opened, fresh, link);
    opened_count += stack->count;
    fresh->is_listed = true;
    fresh->references++;
    *layers = &fresh->files;
    return 0;
}

int layer_files_open(const struct layer_files **layers, int root, int folder, struct error *err)
{
    struct layer_stack stack;

    *layers = NULL;
    if (layer_stack_read(&stack, root, err) < 0)
        return -1;
    if (stack.count == 0)
        return 0;
    struct layer_set *fresh = set_new();
    const struct layer_files *own = &fresh->files;
    const int status = identify(&stack, folder, fresh->ids, err) < 0
                           ? -1
                           : find_or_open(layers, fresh, &stack, folder, err);
    layer_files_release(&own);
    return status;
}

/* The byte of each message is the number of layers. */
int layer_files_send(int socket, const struct message_fds *fds, const struct layer_files *layers)
{
    const uint8_t count = (uint8_t)layer_files_count(layers);

    if (message_send(socket, &count, 1, fds, 0) < 0)
        return -1;
    for (size_t sent = 0; sent < count; sent += MESSAGE_FDS_MAX) {
        struct message_fds batch = {.count = MIN(count - sent, MESSAGE_FDS_MAX)};

        memcpy(batch.fds, layers->fds + sent, batch.count * sizeof(*batch.fds));
        if (message_send(socket, &count, 1, &batch, 0) < 0)
            return -1;
    }
    return 0;
}

static int receive_one(int socket, uint8_t *count, struct message_fds *fds)
{
    const ssize_t size = message_receive(socket, count, 1, fds, 0);

    if (size <= 0 || *count > LAYERS_MAX) {
        errno = size < 0 ? errno : size == 0 ? EPIPE : EBADMSG;
        return -1;
    }
    return 0;
}

int layer_files_receive(int socket, struct message_fds *fds, const struct layer_files **layers)
{
    uint8_t count;

    *layers = NULL;
    if (receive_one(socket, &count, fds) < 0)
        return -1;
    if (count == 0)
        return 0;
    struct layer_files *files = &set_new()->files;
    SCOPED_LAYERS const struct layer_files *own = files;
    while (files->count < count) {
        SCOPED_MESSAGE_FDS struct message_fds batch = {0};
        uint8_t repeated;

        if (receive_one(socket, &repeated, &batch) < 0)
            return -1;
        if (repeated != count || batch.count != MIN(count - files->count, MESSAGE_FDS_MAX)) {
            errno = EBADMSG;
            return -1;
        }
        for (size_t i = 0; i < batch.count; i++)
            files->fds[files->count++] = fd_take(&batch.fds[i]);
    }
    *layers = TAKE(own);
    return 0;
}
