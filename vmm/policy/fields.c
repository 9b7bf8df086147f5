#include "vmm/policy/fields.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/suggest.h"
#include "vmm/engine/engine.h"

#define COUNT_MAX 1000000000

struct allocation {
    struct allocation *next;
    json_object *value;
    max_align_t memory[];
};

void *loader_allocate(struct loader *loader, size_t size)
{
    struct allocation *block = memory_new(1, sizeof(*block) + size);

    block->next = loader->policy->allocations;
    loader->policy->allocations = block;
    return block->memory;
}

void loader_keep(struct loader *loader, json_object *value)
{
    loader_allocate(loader, 0);
    loader->policy->allocations->value = value;
}

const char *loader_format(struct loader *loader, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    SCOPED_FREE char *text = text_vformat(format, args);
    va_end(args);
    const size_t size = strlen(text) + 1;
    return memcpy(loader_allocate(loader, size), text, size);
}

void allocations_free(struct allocation *allocations)
{
    for (struct allocation *next; allocations; allocations = next) {
        next = allocations->next;
        json_object_put(allocations->value);
        free(allocations);
    }
}

struct item item_member(const struct item *object, const char *key)
{
    struct item item = {.value = json_object_object_get(object->value, key),
                        .line = document_key_line(object->value, key)};

    snprintf(item.name, sizeof(item.name), "%.90s%s%.64s", object->name, *object->name ? "." : "",
             key);
    return item;
}

struct item item_element(const struct item *list, size_t index)
{
    struct item item = {.value = json_object_array_get_idx(list->value, index),
                        .line = document_item_line(list->value, index)};

    snprintf(item.name, sizeof(item.name), "%.130s[%zu]", list->name, index);
    return item;
}

struct origin item_origin(const struct loader *loader, const struct item *item)
{
    return (struct origin){loader->faults->file, item->line};
}

bool item_require(struct loader *loader, const struct item *item, bool holds, const char *what)
{
    const char *text = json_text(item->value);

    if (!holds && text)
        faults_add(loader->faults, item->line, "%s must be %s, not \"%.100s\"", item->name, what,
                   text);
    else if (!holds)
        faults_add(loader->faults, item->line, "%s must be %s", item->name, what);
    return holds;
}

bool item_is_object(struct loader *loader, const struct item *item)
{
    return item_require(loader, item, json_object_is_type(item->value, json_type_object),
                        "an object") &&
           item_require(loader, item, json_object_object_length(item->value) <= POLICY_LIST_MAX,
                        "an object of at most 10000 members");
}

bool item_is_list(struct loader *loader, const struct item *item)
{
    return item_require(loader, item, json_object_is_type(item->value, json_type_array),
                        "a list") &&
           item_require(loader, item, json_object_array_length(item->value) <= POLICY_LIST_MAX,
                        "a list of at most 10000 entries");
}

void item_needs(struct loader *loader, const struct item *object, const char *key)
{
    if (!json_object_object_get_ex(object->value, key, NULL))
        faults_add(loader->faults, object->line, "%s lacks \"%s\"", object->name, key);
}

static void report_unknown_key(struct loader *loader, const struct item *object, const char *key,
                               const struct field *fields)
{
    struct suggestion word = {key, .length = strlen(key)};

    for (; fields->key; fields++)
        suggestion_offer(&word, fields->key);
    faults_add(loader->faults, document_key_line(object->value, key),
               "unknown key \"%.100s\"%s%s%s%s%s", key, *object->name ? " in " : "", object->name,
               word.best ? ": did you mean \"" : "", word.best ? word.best : "",
               word.best ? "\"?" : "");
}

bool read_fields(struct loader *loader, const struct item *item, const struct field *fields,
                 void *target)
{
    if (!item_is_object(loader, item))
        return false;
    json_object_object_foreach (item->value, key, value) {
        const struct field *field = fields;
        const struct item member = item_member(item, key);

        (void)value;
        while (field->key && strcmp(field->key, key) != 0)
            field++;
        if (field->key)
            field->read(loader, &member, (char *)target + field->offset);
        else
            report_unknown_key(loader, item, key, fields);
    }
    return true;
}

void read_list(struct loader *loader, const struct item *item, field_reader *read,
               struct names *names)
{
    size_t count = item_is_list(loader, item) ? json_object_array_length(item->value) : 0;

    *names = (struct names){.items = loader_allocate(loader, (count + 1) * sizeof(char *))};
    for (size_t i = 0; i < count; i++) {
        const struct item element = item_element(item, i);
        read(loader, &element, &names->items[names->count]);
        names->count += names->items[names->count] != NULL;
    }
}

void read_flag(struct loader *loader, const struct item *item, void *target)
{
    if (item_require(loader, item, json_object_is_type(item->value, json_type_boolean),
                     "true or false"))
        *(bool *)target = json_object_get_boolean(item->value);
}

static bool is_number(json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

void read_count(struct loader *loader, const struct item *item, void *target)
{
    double number = is_number(item->value) ? json_object_get_double(item->value) : 0;

    if (item_require(loader, item,
                     number >= 1 && number <= COUNT_MAX && number == (double)(uint64_t)number,
                     "a whole number from 1 to 1000000000"))
        *(uint64_t *)target = (uint64_t)number;
}

static const char *quantity_text(json_object *value)
{
    const char *text = is_number(value) ? json_object_get_string(value) : json_text(value);

    return text ? text : "";
}

void read_size(struct loader *loader, const struct item *item, void *target)
{
    struct error ignored;
    uint64_t size = 0;
    bool valid = units_parse_size(quantity_text(item->value), &size, &ignored) == 0;

    if (item_require(loader, item, valid && size > 0, "a size above 0, such as \"512M\""))
        *(uint64_t *)target = size;
}

void read_duration(struct loader *loader, const struct item *item, void *target)
{
    struct error ignored;
    int64_t time = 0;
    bool valid = units_parse_duration(quantity_text(item->value), &time, &ignored) == 0;

    if (item_require(loader, item, valid && time > 0,
                     "a duration above 0, such as \"90s\", \"5m\" or \"7d\""))
        *(uint64_t *)target = (uint64_t)time;
}

void read_text(struct loader *loader, const struct item *item, void *target)
{
    *(const char **)target = json_text(item->value);
    item_require(loader, item, json_text(item->value), "a string with no NUL");
}

void read_word(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);

    *(const char **)target =
        item_require(loader, item, text && *text, "a string that is not empty") ? text : NULL;
}

void read_variable(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);

    if (item_require(loader, item,
                     text && *text && !isdigit((unsigned char)*text) &&
                         !text[strspn(text, ASCII_WORD "_")],
                     "the name of an environment variable"))
        *(const char **)target = text;
}

void read_path(struct loader *loader, const struct item *item, void *target)
{
    char resolved[PATH_MAX];
    const char *path;

    read_word(loader, item, &path);
    if (!path ||
        !item_require(loader, item, *path != '~', "a path without '~', which is for shells"))
        return;
    if (*path != '/')
        path = loader_format(loader, "%s/%s", loader->folder, path);
    if (!item_require(loader, item, pathname_resolve(path, resolved), "a shorter path"))
        return;
    *(const char **)target = loader_format(loader, "%s", resolved);
    loader_trace(loader, path);
}

void read_own_path(struct loader *loader, const struct item *item, void *target)
{
    read_path(loader, item, target);
    if (*(const char **)target)
        json_append_text(loader->own_files, *(const char **)target);
}

void read_words(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_word, target);
}

void read_command(struct loader *loader, const struct item *item, void *target)
{
    const struct names *command = target;
    size_t errors = loader->faults->errors;

    read_list(loader, item, read_text, target);
    if (loader->faults->errors == errors)
        item_require(loader, item, command->count > 0 && *command->items[0],
                     "a program and its arguments");
}

static void require_at_least(struct loader *loader, const struct item *item,
                             const struct limits *limits, enum limit limit, uint64_t least)
{
    const struct item member = item_member(item, limit_kinds[limit].name);

    if (member.value && limits->of[limit] != LIMIT_UNSET && limits->of[limit] < least)
        faults_add(loader->faults, member.line, "%s is %s, and a VM needs at least %s", member.name,
                   limit_format(limit, limits->of[limit]).text, limit_format(limit, least).text);
}

void read_limits(struct loader *loader, const struct item *item, void *target)
{
    static field_reader *const readers[] = {[LIMIT_IN_TIME] = read_duration,
                                            [LIMIT_IN_BYTES] = read_size,
                                            [LIMIT_IN_NUMBER] = read_count};
    struct field fields[LIMIT_COUNT + 1] = {0};

    for (size_t i = 0; i < LIMIT_COUNT; i++)
        fields[i] = (struct field){limit_kinds[i].name, readers[limit_kinds[i].unit],
                                   offsetof(struct limits, of) + i * sizeof(uint64_t)};
    if (!read_fields(loader, item, fields, target))
        return;
    require_at_least(loader, item, target, LIMIT_OF_MEMORY, VM_MEMORY_MIN);
    require_at_least(loader, item, target, LIMIT_OF_DISK, VM_DISK_MIN);
}
