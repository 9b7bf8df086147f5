/*
 * The image store, in the state folder:
 *
 *   images/blobs/HEX.sqfs  a root file system, named by its SHA-256
 *   images/names/HEX.json  a record, named by the SHA-256 of the image's name
 *
 * Files are written with no name and renamed into place, the blob before its record. Changes hold
 * a lock on the images folder. Readers take none, and an open image outlives its removal.
 * Names here are in their shortest spelling (vmm/image/reference.h).
 */
#pragma once

#include "vmm/image/image.h"

#define IMAGE_RECORD_VERSION 1

/* Fails with ERROR_IMAGE_NOT_FOUND, and creates nothing. */
MUST_CHECK int image_store_open(struct image *image, const char *name, struct error *err);

/* Reads the whole image, and says whether it still has its digest. */
bool image_store_intact(const struct image *image);

/* An empty file with no name, on the store's file system. */
MUST_CHECK int image_store_scratch(struct error *err);

/* Keeps the scratch file `root` under the record's "name", and adds "version", "digest", "size" and
 * "created" to the record. Frees what the name held before. */
MUST_CHECK int image_store_commit(int root, json_object *record, struct error *err);

/* Frees the blob and its templates too, if no other name uses them. */
MUST_CHECK int image_store_remove(const char *name, struct error *err);

/* An array of every record, by name. One that cannot be read is {"name", "error"}, where the name
 * may be that of its file. */
MUST_CHECK json_object *image_store_list(struct error *err);
