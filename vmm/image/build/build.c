#include "vmm/image/build/build.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/image/build/builder.h"

void build_result_free(struct build_result *result)
{
    image_close(&result->image);
    json_release(&result->record);
    json_release(&result->steps);
    sandbox_result_free(&result->failed);
}

static void builder_free(struct builder *builder)
{
    for (size_t i = 0; builder->stages && i < builder->file->stage_count; i++) {
        image_close(&builder->stages[i].image);
        stage_settings_free(&builder->stages[i].settings);
    }
    while (builder->bases) {
        SCOPED_FREE struct base_image *base = builder->bases;

        builder->bases = base->next;
        image_close(&base->image);
        free(base->name);
        free(base->full_name);
    }
    free(builder->stages);
    free(builder->file_name);
    stage_settings_free(&builder->globals);
    json_release(&builder->given);
    json_release(&builder->denied);
    dockerfile_free(&builder->parsed);
    build_context_close(&builder->context);
    audit_context_close(&builder->audit);
}

static int read_arguments(struct builder *builder, struct error *err)
{
    for (const char *const *each = builder->request->arguments; each && *each; each++) {
        SCOPED_FREE char *name = text_copy_n(*each, strcspn(*each, "="));

        if (!*name || !(*each)[strlen(name)])
            return fail(err, ERROR_BAD_USAGE, "the argument '%.100s' is not NAME=VALUE", *each);
        json_set_text(builder->given, name, *each + strlen(name) + 1);
    }
    return 0;
}

static int make_image(struct builder *builder, struct error *err)
{
    struct image *image = &builder->result->image;

    if (read_arguments(builder, err) < 0 || build_open_inputs(builder, err) < 0)
        return -1;
    struct stage *target = stages_plan(builder, err);
    if (!target || stage_build(builder, target, err) < 0 ||
        step_copy_image(image, &target->image, err) < 0)
        return -1;
    return image_configure(image, target->settings.document, err);
}

/* The build is on record before its image has a name, so none is ever stored without a record. */
int build_image(const struct build_request *request, struct build_result *result, struct error *err)
{
    SCOPED(builder_free)
    struct builder builder = {request,
                              result,
                              .audit = AUDIT_CONTEXT_NONE,
                              .context = BUILD_CONTEXT_NONE,
                              .given = json_new_object(),
                              .no_cache = request->no_cache,
                              .denied = json_new_object()};
    struct error unrecorded;

    result->steps = json_new_array();
    random_hex(builder.id, 2 * SANDBOX_ID_BYTES);
    if (make_image(&builder, err) < 0) {
        (void)!build_record_end(&builder, err, &unrecorded);
        return -1;
    }
    if (build_record_end(&builder, NULL, err) < 0)
        return -1;
    if (request->is_unnamed)
        return 0;
    result->record = image_give_name(request->name, &result->image, &request->image, err);
    return result->record ? 0 : -1;
}
