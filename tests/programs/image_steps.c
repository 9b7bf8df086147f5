/*
 * Calls the image store as a builder does, with no VM.
 *
 *   image_steps OWNER QUOTA build NAME BASE [TAR...]   prints each step's fate, and then the record
 *   image_steps OWNER QUOTA usage
 *
 * An empty OWNER is none, and an empty BASE is the empty image. Each TAR is a step, cached under
 * the parent's digest and its own path. The TAR "-" waits for a line of input instead.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/private.h"
#include "vmm/image/step.h"

static int take_step(struct image *image, const char *path, const struct image_options *options,
                     struct error *err)
{
    SCOPED_FREE char *key = text_format("%s %s", image->digest ? image->digest : "", path);
    SCOPED_FD int tar = open(path, O_RDONLY | O_CLOEXEC);
    const struct image_step step = {.input = tar, .cache_key = key, .cancel = -1};
    struct image next;
    const int found = image_step_find(&next, key, options, err);

    if (found < 0 || (!found && image_step_apply(&next, image, &step, options, err) < 0))
        return -1;
    puts(found ? "cached" : "applied");
    image_close(image);
    *image = next;
    return 0;
}

static int build(char **arguments, const struct image_options *options, struct error *err)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;

    if (*arguments[1] && image_open(&image, arguments[1], err) < 0)
        return -1;
    for (char **path = arguments + 2; *path; path++) {
        if (strcmp(*path, "-") == 0)
            getchar();
        else if (take_step(&image, *path, options, err) < 0)
            return -1;
        fflush(stdout);
    }
    SCOPED_JSON json_object *record = image_give_name(arguments[0], &image, options, err);
    return record ? puts(json_format(record, false, NULL)) : -1;
}

int main(int argc, char **argv)
{
    struct error err;
    uint64_t bytes;

    if (argc != 4 && argc < 6)
        return 2;
    const struct image_options options = {.owner = *argv[1] ? argv[1] : NULL,
                                          .quota = strtoull(argv[2], NULL, 10)};
    if (argc > 4
            ? build(argv + 4, &options, &err) >= 0
            : image_private_usage(argv[1], &bytes, &err) == 0 && printf("%" PRIu64 "\n", bytes))
        return 0;
    fprintf(stderr, "%s: %s\n", error_code_name(err.code), err.message);
    return 1;
}
