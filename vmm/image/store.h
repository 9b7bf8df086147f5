/* The image store. store_folder.h says how it is laid out. */
#pragma once

#include "vmm/image/files.h"

/* Where a record is kept. */
struct image_place {
    const char
        *name; /* in its shortest spelling (reference.h), or a step's key; NULL for nowhere */
    const char *owner; /* or NULL */
    bool is_cache;
};

/* Fails with ERROR_IMAGE_NOT_FOUND, and creates nothing. */
MUST_CHECK int image_store_open(struct image *image, const struct image_place *place,
                                struct error *err);
/* Opens the files that image->record names. One that is missing leaves errno at ENOENT. */
MUST_CHECK int image_store_open_files(struct image *image, struct error *err);

/* Reads the whole image, and says whether it still has its digest. */
bool image_store_intact(const struct image *image);

/* An empty file with no name, on the store's file system. */
MUST_CHECK int image_store_scratch(struct error *err);
/* The same in another folder of the state folder, for a process that may not write the store. */
MUST_CHECK int image_scratch_in(const char *folder, struct error *err);

struct image_commit {
    struct image_place place;
    const struct image_files *files;
    json_object
        *record;    /* gains "version", "name", "owner", "created", and what `files` describes */
    uint64_t quota; /* the owner's, or 0 */
    struct image *opened; /* if set, the stored image is opened as this */
};
/* Copies in the files that the store lacks, and checks their hashes as it does. Frees what the name
 * held before. */
MUST_CHECK int image_store_commit(const struct image_commit *commit, struct error *err);

/* Frees the layers and templates too, unless something else uses them. */
MUST_CHECK int image_store_remove(const struct image_place *place, struct error *err);

struct image_pruned {
    size_t steps; /* of the build cache */
    uint64_t bytes;
};
/* Empties the build cache, and frees the layers that no image uses. */
MUST_CHECK int image_store_prune(struct image_pruned *pruned, struct error *err);

/* An array of the records that have no owner, by name. One that cannot be read is {"name",
 * "error"}, where the name may be that of its file. */
MUST_CHECK json_object *image_store_list(struct error *err);
/* The same, for the images of `owner`, or of all owners if that is NULL. */
MUST_CHECK json_object *image_store_list_private(const char *owner, struct error *err);
