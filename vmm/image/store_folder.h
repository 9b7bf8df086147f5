/*
 * The folders of the image store, in the state folder:
 *
 *   images/blobs/HEX.sqfs    a layer or a stack file, named by its SHA-256
 *   images/names/HEX.json    a record, named by the SHA-256 of the image's name
 *   images/private/HEX.json  the same for an owner's image, by owner and name
 *   images/cache/HEX.json    the record of a build step's result, by owner and key
 *
 * A file is written under a temporary name and then renamed, the blobs before their record. Changes
 * hold a lock on the images folder. Readers take none, and an open image outlives its removal.
 */
#pragma once

#include <dirent.h>

#include "vmm/base/json.h"

#define STORE_IMAGES "images"
#define STORE_BLOBS STORE_IMAGES "/blobs"
#define STORE_NAMES STORE_IMAGES "/names"
#define STORE_PRIVATE STORE_IMAGES "/private"
#define STORE_CACHE STORE_IMAGES "/cache"

/* Opens a file, or with "" the folder itself, without making anything. Keeps errno. */
MUST_CHECK int image_folder_open(const char *folder, const char *file, struct error *err);

/* Returns the images folder, which stays locked until it is closed. */
MUST_CHECK int image_folder_lock(struct error *err);
/* For the holder of the lock: makes a file with a temporary name, and then gives it its own. */
MUST_CHECK int image_folder_begin_file(int images, struct error *err);
MUST_CHECK int image_folder_publish(int images, int file, const char *folder, const char *name,
                                    struct error *err);
/* Removes the file that was begun, unless it has been published. */
void image_folder_drop_file(int images);

/* Keeps errno. */
MUST_CHECK DIR *image_folder_list(const char *folder, struct error *err);
void image_listing_close(DIR **listing);
#define SCOPED_LISTING SCOPED(image_listing_close)
/* The next name that has `suffix` after its first 64 characters. More may follow the suffix. A NULL
 * listing is empty. */
const char *image_listing_next(DIR *listing, const char *suffix);

/* Reads a folder's records one at a time, so that they need not all fit in memory. One that cannot
 * be read is {"name", "error"}, where the name may be that of its file. */
struct record_reader {
    DIR *listing;
    const char *file;    /* the name of the current record's file */
    json_object *record; /* borrowed until the next is read */
};
MUST_CHECK int record_reader_open(struct record_reader *reader, const char *folder,
                                  struct error *err);
/* Returns false after the last. */
bool record_reader_next(struct record_reader *reader);
void record_reader_close(struct record_reader *reader);
#define SCOPED_RECORD_READER SCOPED(record_reader_close)
