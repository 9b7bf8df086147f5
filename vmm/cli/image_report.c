#include "vmm/cli/image_report.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/image/garbage.h"
#include "vmm/image/meter.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

#define SHORT_DIGEST ((int)strlen(DIGEST_PREFIX) + 12)
#define TIME_WIDTH ((int)strlen("2000-01-01T00:00:00Z"))

void image_report_json(json_object *value)
{
    SCOPED_BUFFER struct buffer valid = {0};
    size_t size;
    const char *text = json_format(value, true, &size);

    unicode_append_valid(&valid, text, size);
    puts(valid.data);
}

static struct meter_size size_of(json_object *record)
{
    return meter_format_size(image_record_size(record));
}

void image_report_stored(json_object *record)
{
    if (image_arguments.json)
        image_report_json(record);
    else if (!image_arguments.quiet)
        printf("%s  %s  %s\n", json_get_text(record, "name"), json_get_text(record, "digest"),
               size_of(record).text);
}

static json_object *describe_default(struct error *err)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct stat info = {0};

    if (image_open(&image, IMAGE_DEFAULT, err) < 0)
        return NULL;
    fstat(image.root, &info);
    json_set_text(image.record, "name", IMAGE_DEFAULT);
    json_set_text(image.record, "origin", "shipped");
    json_set_int(image.record, "size", info.st_size);
    return TAKE(image.record);
}

/* For each file, the digest of the one image that uses it; or "" if different images do. */
static json_object *find_users(json_object *records)
{
    json_object *users = json_new_object();

    for (size_t i = 0; i < json_length(records); i++) {
        json_object *record = json_object_array_get_idx(records, i);
        const char *digest = json_get_text(record, "digest");
        SCOPED_JSON json_object *files = json_new_object();

        image_usage_add(files, record);
        json_object_object_foreach (files, file, size) {
            const char *user = json_get_text(users, file);

            (void)size;
            json_set_text(users, file, user && strcmp(user, digest) != 0 ? "" : digest);
        }
    }
    return users;
}

/* Gives "shared_size" to each image that has layers in common with another. Returns whether any
 * has. */
static bool add_shared_sizes(json_object *records)
{
    SCOPED_JSON json_object *users = find_users(records);
    bool has_any = false;

    for (size_t i = 0; i < json_length(records); i++) {
        json_object *record = json_object_array_get_idx(records, i);
        SCOPED_JSON json_object *files = json_new_object();
        int64_t shared = 0;

        image_usage_add(files, record);
        json_object_object_foreach (files, file, size) {
            shared += *json_get_text(users, file) ? 0 : json_object_get_int64(size);
        }
        if (shared > 0)
            json_set_int(record, "shared_size", shared);
        has_any |= shared > 0;
    }
    return has_any;
}

static char *shown_name(json_object *record)
{
    const char *name = json_get_text(record, "name");
    const char *owner = json_get_text(record, "owner");

    return owner ? text_format("%s (key %s)", name, owner) : text_copy(name);
}

static void print_row(json_object *record, int width, bool shows_shared)
{
    SCOPED_FREE char *name = shown_name(record);
    const char *fault = json_get_text(record, "error");
    const char *origin = json_get_text(record, "origin");
    const char *created = json_get_text(record, "created");
    json_object *shared = json_get(record, "shared_size", json_type_int);

    if (fault) {
        printf("%-*s  unusable: %s\n", width, name, fault);
        return;
    }
    printf("%-*s  %.*s  %10s  %-7s  %-*s", width, name, SHORT_DIGEST,
           json_get_text(record, "digest"), size_of(record).text, origin ? origin : "-",
           shows_shared ? TIME_WIDTH : 0, created ? created : "-");
    if (shows_shared)
        printf("  %10s", shared ? meter_format_size(json_object_get_uint64(shared)).text : "-");
    putchar('\n');
}

static void print_table(json_object *records, bool shows_shared)
{
    size_t width = 0;

    for (size_t i = 0; i < json_length(records); i++) {
        SCOPED_FREE char *name = shown_name(json_object_array_get_idx(records, i));

        width = MAX(width, strlen(name));
    }
    printf("%-*s  %-*s  %10s  %-7s  %-*s%s\n", (int)width, "NAME", SHORT_DIGEST, "DIGEST", "SIZE",
           "ORIGIN", shows_shared ? TIME_WIDTH : 0, "STORED", shows_shared ? "      SHARED" : "");
    for (size_t i = 0; i < json_length(records); i++)
        print_row(json_object_array_get_idx(records, i), (int)width, shows_shared);
}

/* Only the names that other commands take with no --key. */
static void print_names(json_object *records)
{
    for (size_t i = 0; i < json_length(records); i++) {
        json_object *record = json_object_array_get_idx(records, i);

        if (!json_get_text(record, "owner"))
            puts(json_get_text(record, "name"));
    }
}

static void append_all(json_object *records, json_object *more)
{
    for (size_t i = 0; i < json_length(more); i++)
        json_append(records, json_object_get(json_object_array_get_idx(more, i)));
}

int image_report_all(struct error *err)
{
    SCOPED_JSON json_object *stored = image_store_list(err);
    SCOPED_JSON json_object *private = stored ? image_store_list_private(NULL, err) : NULL;
    SCOPED_JSON json_object *records = json_new_array();
    json_object *shipped = private ? describe_default(err) : NULL;

    if (!shipped)
        return -1;
    json_append(records, shipped);
    append_all(records, stored);
    append_all(records, private);
    const bool shows_shared = add_shared_sizes(records);
    if (image_arguments.json)
        image_report_json(records);
    else if (image_arguments.quiet)
        print_names(records);
    else
        print_table(records, shows_shared);
    return 0;
}
