#include "vmm/server/api/e2b/entries.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/buffer.h"
#include "vmm/base/pathname.h"
#include "vmm/server/api/e2b/members.h"

#define GATHERED_MAX (64 * MIB)

/* Formats the mode as Go does, since E2B's own agent is written in Go. */
static void set_permissions(json_object *message, mode_t mode)
{
    char text[] = "-rwxrwxrwx";

    for (size_t i = 1; text[i]; i++) {
        if (!(mode & (01000U >> i)))
            text[i] = '-';
    }
    if (!S_ISREG(mode))
        text[0] = (char)(S_ISDIR(mode)    ? 'd'
                         : S_ISLNK(mode)  ? 'L'
                         : S_ISFIFO(mode) ? 'p'
                         : S_ISSOCK(mode) ? 'S'
                                          : 'D');
    json_set_text(message, "permissions", text);
}

/* Nanoseconds since 1970 could not hold every year that a file may have. */
static void set_time(json_object *message, const struct file_entry *entry)
{
    const time_t seconds = entry->seconds;
    struct tm parts;
    char text[96];

    gmtime_r(&seconds, &parts);
    snprintf(text, sizeof(text), "%04d-%02d-%02dT%02d:%02d:%02d.%09" PRId64 "Z",
             parts.tm_year + 1900, parts.tm_mon + 1, parts.tm_mday, parts.tm_hour, parts.tm_min,
             parts.tm_sec, entry->nanoseconds);
    json_set_text(message, "modifiedTime", text);
}

json_object *entry_message(const struct file_entry *entry)
{
    json_object *message = json_new_object();
    char size[24];

    snprintf(size, sizeof(size), "%" PRId64, entry->size);
    json_set_text(message, "name", pathname_last(entry->path));
    json_set_text(message, "type", entry->is_folder ? "FILE_TYPE_DIRECTORY" : "FILE_TYPE_FILE");
    json_set_text(message, "path", entry->path);
    json_set_text(message, "size", size);
    json_set_int(message, "mode", entry->mode & ACCESSPERMS);
    set_permissions(message, entry->mode);
    json_set_text(message, "owner", entry->owner);
    json_set_text(message, "group", entry->group);
    set_time(message, entry);
    /* These are left out when empty, for clients that predate the fields. */
    if (entry->target) {
        json_set_text(message, "symlinkTarget", entry->target);
        json_set_flag(message, "isSymlink", true);
    }
    if (entry->metadata && json_object_object_length(entry->metadata) > 0)
        json_set(message, "metadata", json_copy(entry->metadata));
    return message;
}

json_object *change_message(const struct file_item *item)
{
    json_object *message = json_new_object();
    char type[32];

    snprintf(type, sizeof(type), "EVENT_TYPE_%s", item->change);
    for (char *each = type; *each; each++)
        *each = (char)toupper((unsigned char)*each);
    json_set_text(message, "name", item->name);
    json_set_text(message, "type", type);
    if (item->has_entry)
        json_set(message, "entry", entry_message(&item->entry));
    return message;
}

/* The messages are gathered as text, which takes far less memory than JSON objects. */
json_object *entries_gather(struct exchange *x, struct file_call *file, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    struct file_item item;
    int found;

    while ((found = file_call_next(file, &item, err)) > 0) {
        SCOPED_JSON json_object *message =
            file->is_watch ? change_message(&item) : entry_message(&item.entry);
        size_t size;
        const char *written = json_format(message, false, &size);
        if (exchange_hold(x, size, err) < 0)
            return NULL;
        buffer_printf(&text, "%c%s", text.size ? ',' : '[', written);
        if (text.size > GATHERED_MAX) {
            error_set(err, ERROR_TOO_LARGE, "the answer is over the limit of 64M: ask for less");
            return NULL;
        }
    }
    if (found < 0)
        return NULL;
    buffer_printf(&text, "%s]", text.size ? "" : "[");
    json_object *array = json_new_array();
    json_object_set_serializer(array, json_object_userdata_to_json_string, TAKE(text.data),
                               json_object_free_userdata);
    return array;
}
