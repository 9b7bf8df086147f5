/* The policy and the audit log, for the parts of a build that start no VM. builder.h declares
 * these. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/image/build/builder.h"
#include "vmm/image/reference.h"
#include "vmm/jail/jail.h"

static struct policy_request question_for(const struct builder *builder)
{
    const struct sandbox_request *caller = &builder->request->sandbox;

    /* The task's history is applied to each RUN. */
    return (struct policy_request){.is_build_step = true,
                                   .builds = true,
                                   .built_name = builder->request->name,
                                   .limits = sandbox_request_limits(caller),
                                   .requested_egress = caller->requested_egress,
                                   .passed_history = true};
}

static int decide(struct builder *builder, const struct policy_request *question, struct error *err)
{
    const struct policy *policy = builder->request->sandbox.policy;
    SCOPED_DECISION struct decision decision = {0};
    json_object *record = json_new_object();

    if (policy)
        policy_decide(policy, question, &decision);
    else
        policy_decide_without(question, &decision);
    const bool is_allowed = decision.verdict == VERDICT_ALLOW;
    json_set_text(record, "verdict", verdict_name(decision.verdict));
    json_set_text(record, "rule", decision.rule);
    json_set_text(record, "reason", is_allowed ? NULL : decision.reason.message);
    if (is_allowed)
        json_set(record, "grants", json_object_get(decision.grants));
    json_set_text(record, "policy", policy ? policy->path : NULL);
    json_set_text(record, "policy_sha256", policy ? policy->hash.hex : NULL);
    if (audit_context_write(&builder->audit, "decision", record, err) < 0)
        return -1;
    if (is_allowed)
        return 0;
    struct sandbox_result *denied = &builder->result->failed;
    error_set(err, ERROR_DENIED, "denied: %s", decision.reason.message);
    sandbox_result_init(denied);
    memcpy(denied->id, builder->id, sizeof(denied->id));
    sandbox_result_fail(denied, STATUS_DENIED, err);
    denied->denials = json_new_array();
    json_append(denied->denials, json_object_get(decision.denial));
    return -1;
}

static int record_request(struct builder *builder, json_object *paths, struct error *err)
{
    const struct build_request *request = builder->request;
    SCOPED_JSON json_object *details = json_new_object();

    if (audit_context_join(&builder->audit, &request->sandbox, builder->id, err) < 0)
        return -1;
    json_set_flag(details, "build", true);
    json_set_text(details, "build_name", request->name);
    audit_context_set_copies(details, &request->sandbox);
    json_set(details, "build_files", json_object_get(paths));
    json_set(details, "env", audit_context_variable_names(request->arguments));
    return audit_context_write(&builder->audit, "request", TAKE(details), err);
}

int build_admit(struct builder *builder, json_object *paths, struct error *err)
{
    const struct policy *policy = builder->request->sandbox.policy;
    const struct audit *log = &builder->audit.log;
    struct policy_request question = question_for(builder);
    char state[PATH_MAX];
    char own[3][PATH_MAX];

    if (record_request(builder, paths, err) < 0 || paths_state(state, err) < 0)
        return -1;
    if (json_length(paths) > 0 &&
        (!pathname_resolve(state, own[0]) || !pathname_resolve(log->path, own[1]) ||
         (log->settings.key_file && !pathname_resolve(log->settings.key_file, own[2]))))
        return fail_errno(err, "cannot tell where the state folder and the audit log are");
    if (json_length(paths) > 0) {
        question.read_files = paths;
        question.state_folder = own[0];
        question.audit_log = own[1];
        question.audit_key = log->settings.key_file ? own[2] : NULL;
    }
    question.image = builder->request->name;
    question.is_own_image = true;
    if (decide(builder, &question, err) < 0)
        return -1;
    return policy ? jail_require(policy->jail, err) : 0;
}

/* As under Docker, a name that is not here is pulled even if it has no tag. */
static int find_image(const struct builder *builder, struct base_image *base, struct error *err)
{
    const struct build_hooks *hooks = &builder->request->hooks;
    struct image_reference reference;
    struct error ignored;

    if (!strcmp(base->name, SCRATCH)) {
        base->is_own = true;
        return 0;
    }
    const int found = hooks->open_private
                          ? hooks->open_private(hooks->context, base->name, &base->image, err)
                          : 0;
    base->is_own = found > 0;
    if (found != 0 || image_open(&base->image, base->name, err) == 0)
        return MIN(found, 0);
    if (err->code != ERROR_IMAGE_NOT_FOUND)
        return -1;
    if (!strpbrk(base->name, ":@/")) {
        free(base->full_name);
        base->full_name = text_format("%s:latest", base->name);
    }
    base->needs_pull =
        image_reference_parse(&reference, base->full_name, &ignored) == 0 && reference.remote;
    return base->needs_pull ? 0 : -1;
}

struct base_image *build_admit_image(struct builder *builder, const char *name, struct error *err)
{
    struct policy_request question = question_for(builder);
    struct base_image *base = builder->bases;
    struct error missing;

    for (; base; base = base->next) {
        if (!strcmp(base->name, name))
            return base;
    }
    base = memory_new(1, sizeof(*base));
    *base = (struct base_image){text_copy(name), text_copy(name), .image = IMAGE_NONE,
                                .next = builder->bases};
    builder->bases = base;
    /* A denial is reported first, since it reveals nothing about what this host has. */
    const int status = find_image(builder, base, &missing);
    question.image = base->full_name;
    question.is_own_image = base->is_own;
    question.needs_pull = base->needs_pull;
    if (decide(builder, &question, err) < 0)
        return NULL;
    if (status < 0)
        *err = missing;
    return status < 0 ? NULL : base;
}

int build_record_end(struct builder *builder, const struct error *failure, struct error *err)
{
    const struct build_result *result = builder->result;
    int64_t cached = 0;

    if (!builder->audit.context)
        return 0;
    for (size_t i = 0; i < json_length(result->steps); i++)
        cached += !strcmp(json_get_text(json_object_array_get_idx(result->steps, i), "outcome"),
                          "cached");
    json_object *details = json_new_object();
    json_set_text(details, "name", builder->request->name);
    json_set_text(details, "status", failure ? "failed" : "built");
    json_set_text(details, "digest", failure ? NULL : result->image.digest);
    json_set_text(details, "error", failure ? error_code_name(failure->code) : NULL);
    json_set_text(details, "dockerfile_sha256",
                  *builder->file_hash.hex ? builder->file_hash.hex : NULL);
    json_set_int(details, "steps", (int64_t)json_length(result->steps));
    json_set_int(details, "cached", cached);
    if (audit_context_write(&builder->audit, "build", details, err) < 0)
        return -1;
    return audit_sync(&builder->audit.log, err);
}
