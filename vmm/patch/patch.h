/*
 * A patch for `git apply`, from a baseline to what the guest now has. The guest sends plain files,
 * and the host compares them and writes the patch. So the guest needs no Git, and cannot choose a
 * patch's text.
 */
#pragma once

#include "vmm/patch/baseline.h"

/* A baseline, narrowed to the folder that a patch is for. */
struct patch_base {
    struct file_set files; /* with paths from `root` */
    char root[PATH_MAX];   /* in the guest */
    char only[PATH_MAX];   /* the part of it that was asked for; "" for all */
};

void patch_base_free(struct patch_base *base);

/*
 * `path` is absolute in the guest. If it is in a folder that was copied in, the patch is for that
 * folder, and has only what is at `path`. Otherwise something must have been copied to below it.
 * NULL stands for the one folder that was copied in, or else for /task.
 */
MUST_CHECK int patch_base_open(struct patch_base *base, const struct baseline *baseline,
                               const char *path, struct error *err);

/* Reads the guest's folder, and writes the patch to `output`. `manifest` gets the patch, the folder
 * as its root, and what was left out. */
MUST_CHECK int patch_collect(const struct patch_base *base, const struct copier *copier,
                             const struct copy_path *output, struct manifest *manifest,
                             struct error *err);
