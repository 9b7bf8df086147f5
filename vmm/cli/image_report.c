#include "vmm/cli/image_report.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/buffer.h"
#include "vmm/base/unicode.h"
#include "vmm/image/meter.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

#define SHORT_DIGEST ((int)strlen(DIGEST_PREFIX) + 12)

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
    return meter_format_size(json_object_get_uint64(json_get(record, "size", json_type_int)));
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

static void print_row(json_object *record, int width)
{
    const char *name = json_get_text(record, "name");
    const char *fault = json_get_text(record, "error");
    const char *origin = json_get_text(record, "origin");
    const char *created = json_get_text(record, "created");

    if (fault)
        printf("%-*s  unusable: %s\n", width, name, fault);
    else
        printf("%-*s  %.*s  %10s  %-7s  %s\n", width, name, SHORT_DIGEST,
               json_get_text(record, "digest"), size_of(record).text, origin ? origin : "-",
               created ? created : "-");
}

static void print_table(json_object *records, bool names_only)
{
    size_t count = json_object_array_length(records);
    size_t width = 0;

    for (size_t i = 0; i < count; i++) {
        const char *name = json_get_text(json_object_array_get_idx(records, i), "name");

        width = MAX(width, strlen(name));
        if (names_only)
            puts(name);
    }
    if (names_only)
        return;
    printf("%-*s  %-*s  %10s  %-7s  %s\n", (int)width, "NAME", SHORT_DIGEST, "DIGEST", "SIZE",
           "ORIGIN", "STORED");
    for (size_t i = 0; i < count; i++)
        print_row(json_object_array_get_idx(records, i), (int)width);
}

int image_report_all(struct error *err)
{
    SCOPED_JSON json_object *stored = image_store_list(err);
    SCOPED_JSON json_object *records = json_new_array();
    json_object *shipped = stored ? describe_default(err) : NULL;

    if (!shipped)
        return -1;
    json_append(records, shipped);
    for (size_t i = 0; i < json_object_array_length(stored); i++)
        json_append(records, json_object_get(json_object_array_get_idx(stored, i)));
    if (image_arguments.json)
        image_report_json(records);
    else
        print_table(records, image_arguments.quiet);
    return 0;
}
