#include "vmm/image/settings.h"

#include <string.h>

#include "vmm/base/memory.h"

enum setting_kind {
    VARIABLES, /* an array of "NAME=VALUE" */
    LIST,      /* an array of strings */
    TEXT,
    FOLDER, /* a path, which is made absolute */
    LABELS, /* an object of strings */
    SET,    /* an object whose values are empty objects */
    HEALTHCHECK,
    HISTORY,
};

/* Where an OCI config has a setting. */
enum setting_place {
    NOWHERE,
    AT_TOP,
    IN_CONFIG,
};

static const struct setting {
    const char *key;
    const char *oci_key;
    enum setting_place place;
    enum setting_kind kind;
    bool is_needed; /* to run the image */
} settings[] = {
    {"env", "Env", IN_CONFIG, VARIABLES, true},
    {"entrypoint", "Entrypoint", IN_CONFIG, LIST, true},
    {"warm_up", NULL, NOWHERE, LIST, true},
    {"warm_imports", NULL, NOWHERE, TEXT, true},
    {"cmd", "Cmd", IN_CONFIG, LIST, true},
    {"user", "User", IN_CONFIG, TEXT, true},
    {"workdir", "WorkingDir", IN_CONFIG, FOLDER, true},
    {"labels", "Labels", IN_CONFIG, LABELS, false},
    {"exposed_ports", "ExposedPorts", IN_CONFIG, SET, false},
    {"volumes", "Volumes", IN_CONFIG, SET, false},
    {"shell", "Shell", IN_CONFIG, LIST, false},
    {"stop_signal", "StopSignal", IN_CONFIG, TEXT, false},
    {"healthcheck", "Healthcheck", IN_CONFIG, HEALTHCHECK, false},
    {"on_build", "OnBuild", IN_CONFIG, LIST, false},
    {"author", "author", AT_TOP, TEXT, false},
    {"history", "history", AT_TOP, HISTORY, false},
};

static bool is_text_list(json_object *value)
{
    if (!json_object_is_type(value, json_type_array))
        return false;
    for (size_t i = 0; i < json_object_array_length(value); i++) {
        if (!json_text(json_object_array_get_idx(value, i)))
            return false;
    }
    return true;
}

/* An entry that is not NAME=VALUE sets nothing, as under Docker. */
static void index_variables(json_object *by_name, json_object *list)
{
    for (size_t i = 0; list && i < json_object_array_length(list); i++) {
        const char *variable = json_text(json_object_array_get_idx(list, i));
        size_t length = strcspn(variable, "=");
        SCOPED_FREE char *name = text_copy_n(variable, length);

        if (length > 0 && variable[length])
            json_set_text(by_name, name, variable);
    }
}

static json_object *merge_variables(json_object *earlier, json_object *later)
{
    SCOPED_JSON json_object *by_name = json_new_object();
    json_object *merged = json_new_array();

    index_variables(by_name, earlier);
    index_variables(by_name, later);
    json_object_object_foreach (by_name, name, variable) {
        (void)name;
        json_append(merged, json_object_get(variable));
    }
    return merged;
}

static json_object *copy_map(json_object *map, enum setting_kind kind)
{
    json_object *copy = json_new_object();

    json_object_object_foreach (map, key, value) {
        if (kind == SET)
            json_set(copy, key, json_new_object());
        else if (json_text(value))
            json_set_text(copy, key, json_text(value));
    }
    return copy;
}

static json_object *copy_healthcheck(json_object *check)
{
    static const char *const numbers[] = {"Interval", "Timeout", "StartPeriod", "StartInterval",
                                          "Retries"};
    json_object *test = json_object_object_get(check, "Test");
    json_object *copy = json_new_object();
    int64_t number;

    if (is_text_list(test))
        json_set(copy, "Test", json_copy(test));
    for (size_t i = 0; i < ARRAY_LEN(numbers); i++) {
        if (json_get_int(check, numbers[i], 0, INT64_MAX, &number))
            json_set_int(copy, numbers[i], number);
    }
    return copy;
}

static json_object *copy_history(json_object *history)
{
    static const char *const texts[] = {"created", "created_by", "author", "comment"};
    json_object *copy = json_new_array();

    for (size_t i = 0; i < json_length(history); i++) {
        json_object *given = json_object_array_get_idx(history, i);
        json_object *entry = json_new_object();

        for (size_t j = 0; j < ARRAY_LEN(texts); j++) {
            if (json_get_text(given, texts[j]))
                json_set_text(entry, texts[j], json_get_text(given, texts[j]));
        }
        if (json_get_flag(given, "empty_layer"))
            json_set_flag(entry, "empty_layer", true);
        json_append(copy, entry);
    }
    return copy;
}

static json_object *copy_text(const char *text, enum setting_kind kind)
{
    SCOPED_FREE char *whole =
        text_format("%s%s", kind == FOLDER && *text && *text != '/' ? "/" : "", text);
    json_object *copy = json_object_new_string(whole);

    memory_require(copy);
    return copy;
}

/* A new value that holds only what its kind allows, or NULL if `value` is of another kind. */
static json_object *copy_checked(enum setting_kind kind, json_object *value, json_object *earlier)
{
    const bool is_object = json_object_is_type(value, json_type_object);

    switch (kind) {
    case VARIABLES:
        return is_text_list(value) ? merge_variables(earlier, value) : NULL;
    case LIST:
        return is_text_list(value) ? json_copy(value) : NULL;
    case TEXT:
    case FOLDER:
        return json_text(value) ? copy_text(json_text(value), kind) : NULL;
    case LABELS:
    case SET:
        return is_object ? copy_map(value, kind) : NULL;
    case HEALTHCHECK:
        return is_object ? copy_healthcheck(value) : NULL;
    case HISTORY:
        return json_object_is_type(value, json_type_array) ? copy_history(value) : NULL;
    }
    return NULL;
}

static bool is_empty(json_object *value)
{
    if (json_object_is_type(value, json_type_object))
        return json_object_object_length(value) == 0;
    return json_text(value) ? !*json_text(value) : json_length(value) == 0;
}

int image_record_apply(json_object *record, json_object *from, struct error *err)
{
    for (const struct setting *each = settings; each < settings + ARRAY_LEN(settings); each++) {
        json_object *given = json_object_object_get(from, each->key);
        SCOPED_JSON json_object *value =
            copy_checked(each->kind, given, json_get(record, each->key, json_type_array));

        if (given && !value && each->is_needed)
            return fail(err, ERROR_BAD_IMAGE, "the image's %s is not %s", each->key,
                        each->kind <= LIST ? "a list of strings" : "a string");
        if (value && is_empty(value) && each->kind != VARIABLES)
            json_object_object_del(record, each->key);
        else if (value)
            json_set(record, each->key, TAKE(value));
    }
    return 0;
}

void image_settings_clear(json_object *record)
{
    for (const struct setting *each = settings; each < settings + ARRAY_LEN(settings); each++) {
        if (each->place != NOWHERE)
            json_object_object_del(record, each->key);
    }
}

/* Docker reads keys in any case, and takes a lone string for a list of one. */
static void take_members(json_object *found, json_object *object, enum setting_place place)
{
    json_object_object_foreach (object, key, value) {
        for (const struct setting *each = settings; each < settings + ARRAY_LEN(settings); each++) {
            if (!value || each->place != place || strcasecmp(key, each->oci_key) != 0)
                continue;
            json_object *kept = json_object_get(value);
            if (each->kind <= LIST && json_object_is_type(value, json_type_string)) {
                kept = json_new_array();
                json_append(kept, value);
            }
            json_set(found, each->key, kept);
        }
    }
}

json_object *image_settings_from_config(json_object *config)
{
    json_object *inner = json_get(config, "config", json_type_object);
    json_object *found = json_new_object();

    take_members(found, config, AT_TOP);
    if (inner)
        take_members(found, inner, IN_CONFIG);
    return found;
}

json_object *image_settings_to_config(json_object *record)
{
    json_object *config = json_new_object();
    json_object *inner = json_new_object();

    json_set(config, "config", inner);
    json_set(config, "history", json_new_array());
    for (const struct setting *each = settings; each < settings + ARRAY_LEN(settings); each++) {
        json_object *value =
            each->place == NOWHERE
                ? NULL
                : copy_checked(each->kind, json_object_object_get(record, each->key), NULL);

        if (value)
            json_set(each->place == AT_TOP ? config : inner, each->oci_key, value);
    }
    return config;
}
