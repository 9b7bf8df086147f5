#include "vmm/server/api/e2b/templates/record.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/templates/store.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-_."
/* Of the builds that have no tag and are not running. */
#define HISTORY_MAX 20
/* How long a client may take to upload its files, as in the SDKs. */
#define WAITING_TIME (3600 * SECOND)

char *record_fold_name(const char *text, size_t length)
{
    char *name = text_copy_n(text, length);

    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return name;
}

int record_check_name(const char *folded, const char *noun, struct error *err)
{
    if (*folded && *folded != '.' && strlen(folded) <= TEMPLATE_NAME_MAX &&
        !folded[strspn(folded, NAME_CHARACTERS)])
        return 0;
    return fail(err, ERROR_BAD_REQUEST,
                "'%.140s' is not a template's %s: use 1 to %d letters, digits, '-', '_' and '.'",
                folded, noun, TEMPLATE_NAME_MAX);
}

size_t record_build_count(json_object *template)
{
    return json_length(json_get(template, "builds", json_type_array));
}

json_object *record_build_at(json_object *template, size_t index)
{
    return json_object_array_get_idx(json_get(template, "builds", json_type_array), index);
}

bool record_has_status(json_object *build, const char *status)
{
    return !strcmp(json_get_text(build, "status"), status);
}

json_object *record_find_build(json_object *template, const char *id, struct error *err)
{
    for (size_t i = 0; i < record_build_count(template); i++) {
        if (!strcmp(json_get_text(record_build_at(template, i), "id"), id))
            return record_build_at(template, i);
    }
    error_set(err, ERROR_NOT_FOUND, "the build '%.80s' was not found", id);
    return NULL;
}

json_object *record_tags_of(json_object *template, json_object *build)
{
    json_object *tags = json_new_array();

    json_object_object_foreach (spec_part(template, "tags"), name, tag) {
        if (!strcmp(json_get_text(tag, "build"), json_get_text(build, "id")))
            json_append_text(tags, name);
    }
    return tags;
}

static bool has_tag(json_object *template, json_object *build)
{
    SCOPED_JSON json_object *tags = record_tags_of(template, build);

    return json_length(tags) > 0;
}

json_object *record_find_tagged(json_object *template, const char *word, struct error *err)
{
    const char *given = strchr(word, ':') ? strchr(word, ':') + 1 : TEMPLATE_DEFAULT_TAG;
    SCOPED_FREE char *tag = record_fold_name(given, strlen(given));
    const char *id = json_get_text(spec_part(spec_part(template, "tags"), tag), "build");
    json_object *build = record_find_build(template, id ? id : tag, err);

    if (build && has_tag(template, build))
        return build;
    error_set(err, ERROR_NOT_FOUND, "the template '%s' has no finished build with the tag '%.140s'",
              json_get_text(template, "name"), tag);
    return NULL;
}

bool record_is_in_use(json_object *template)
{
    for (size_t i = 0; i < record_build_count(template); i++) {
        json_object *build = record_build_at(template, i);

        if (record_has_status(build, BUILD_STATUS_BUILDING) ||
            (record_has_status(build, BUILD_STATUS_WAITING) &&
             calendar_now() - spec_number(build, "created") < WAITING_TIME))
            return true;
    }
    return json_object_object_length(spec_part(template, "tags")) > 0;
}

static void forget_old_builds(json_object *template)
{
    for (size_t i = record_build_count(template), kept = 0; i-- > 0;) {
        json_object *build = record_build_at(template, i);

        if (!record_has_status(build, BUILD_STATUS_BUILDING) && !has_tag(template, build) &&
            ++kept > HISTORY_MAX)
            json_object_array_del_idx(json_get(template, "builds", json_type_array), i, 1);
    }
}

json_object *record_add_build(json_object *template, json_object *tags)
{
    json_object *build = json_new_object();
    char hex[33];

    /* The Python SDK reads the id as a UUID. */
    random_hex(hex, sizeof(hex) - 1);
    SCOPED_FREE char *id =
        text_format("%.8s-%.4s-4%.3s-8%.3s-%.12s", hex, hex + 8, hex + 13, hex + 17, hex + 20);
    json_set_text(build, "id", id);
    json_set(build, "tags", json_copy(tags));
    json_set_int(build, "created", calendar_now());
    record_set_status(build, BUILD_STATUS_WAITING);
    json_append(json_get(template, "builds", json_type_array), build);
    json_set_int(template, "build_count", spec_number(template, "build_count") + 1);
    forget_old_builds(template);
    return build;
}

void record_set_status(json_object *build, const char *status)
{
    json_set_text(build, "status", status);
    json_set_int(build, "updated", calendar_now());
}

json_object *record_new_reason(const char *message, const char *step)
{
    json_object *reason = json_new_object();

    json_set_text(reason, "message", message);
    if (step)
        json_set_text(reason, "step", step);
    return reason;
}

void record_finish(json_object *template, json_object *build, json_object *reason)
{
    record_set_status(build, reason ? BUILD_STATUS_ERROR : BUILD_STATUS_READY);
    json_set_int(build, "finished", calendar_now());
    json_set(build, "reason", reason);
    if (!reason)
        record_set_tags(template, build, json_get(build, "tags", json_type_array));
}

int record_check_tag_count(json_object *template, json_object *tags, struct error *err)
{
    json_object *present = spec_part(template, "tags");
    int count = json_object_object_length(present);

    for (size_t i = 0; i < json_length(tags); i++)
        count += !spec_part(present, json_text(json_object_array_get_idx(tags, i)));
    if (count <= TEMPLATE_TAGS_MAX)
        return 0;
    return fail(err, ERROR_QUOTA_EXCEEDED, "a template has at most %d tags: remove some",
                TEMPLATE_TAGS_MAX);
}

void record_set_tags(json_object *template, json_object *build, json_object *tags)
{
    for (size_t i = 0; i < json_length(tags); i++) {
        json_object *tag = json_new_object();

        json_set_text(tag, "build", json_get_text(build, "id"));
        json_set_int(tag, "created", calendar_now());
        json_set(spec_part(template, "tags"), json_text(json_object_array_get_idx(tags, i)), tag);
    }
}
