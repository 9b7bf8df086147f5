#include "vmm/supervisor/policy_input.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/copy/collisions.h"
#include "vmm/copy/real_path.h"
#include "vmm/image/reference.h"
#include "vmm/supervisor/tool_call.h"

void survey_note_obstacle(struct survey *survey, const struct error *err)
{
    if (!survey->obstacle.code)
        survey->obstacle = *err;
}

static void survey_tool(struct survey *survey)
{
    struct task *task = survey->task;
    struct error err;

    survey->override = tool_call_override(&task->request);
    task->tool = policy_tool(task->request.policy, task->request.tool);
    if (!task->tool)
        return;
    survey->obstacle = task->input_file.error;
    survey->bad_input = survey->obstacle.code || tool_call_check_input(task, &survey->obstacle) < 0;
    if (tool_call_prepare(task, &err) < 0)
        survey_note_obstacle(survey, &err);
}

/* An engine that the policy lacks is not even probed. */
static void survey_engine(struct survey *survey)
{
    struct task *task = survey->task;
    const struct names *listed = task->request.policy ? &task->request.policy->engines : NULL;
    const char *name = task->request.engine ? task->request.engine : "auto";
    bool automatic = !strcmp(name, "auto");
    struct error err;

    if (automatic && listed && names_find(listed, "kvm") < 0) {
        name = listed->count > 0 ? listed->items[0] : name;
        automatic = false;
    }
    survey->question.engine = automatic ? "kvm" : name;
    if (listed && names_find(listed, survey->question.engine) < 0)
        return;
    if (engine_choose(name, &task->choice, &err) < 0)
        survey_note_obstacle(survey, &err);
    else
        task->result->engine = survey->question.engine = engine_name(task->choice.engine);
}

int survey_resolve_command(struct task *task, struct error *err)
{
    snprintf(task->result->image_digest, sizeof(task->result->image_digest), "%s",
             task->image.digest);
    if (task_command_resolve(&task->command, &task->request, &task->image, err) < 0)
        return -1;
    task->command.make_workdir |= task->tool != NULL;
    return 0;
}

static void survey_image(struct survey *survey)
{
    struct task *task = survey->task;
    struct sandbox_request *request = &task->request;
    struct image_reference reference;
    struct error err;
    struct error ignored;

    if (!request->image)
        request->image = IMAGE_DEFAULT;
    task->result->image = strdup(request->image);
    survey->question.image = request->image;
    survey->question.program =
        request->command && *request->command ? *request->command : "(the image's own)";
    if ((request->origin ? image_copy(&task->image, &request->origin->image, &err)
                         : image_open(&task->image, request->image, &err)) == 0 &&
        survey_resolve_command(task, &err) == 0)
        survey->question.program = task->command.argv[0];
    else if (!strcmp(err.code, "image_not_found") &&
             image_reference_parse(&reference, request->image, &ignored) == 0 && reference.remote)
        survey->question.needs_pull = true;
    else
        survey_note_obstacle(survey, &err);
}

static const char *keep_text(struct survey *survey, const char *text)
{
    json_append_text(survey->texts, text);
    return json_text(
        json_object_array_get_idx(survey->texts, json_object_array_length(survey->texts) - 1));
}

static int survey_copy(struct survey *survey, const struct place *place, struct policy_copy *copy,
                       struct error *err)
{
    char host[PATH_MAX];
    char guest[PATH_MAX];

    if (!place_real_path(place, host) || !pathname_fold(TOOL_WORKDIR, place->guest, guest))
        return fail_errno(err, "cannot tell where %s leads", place->host);
    *copy = (struct policy_copy){place->carried.is_set ? NULL : keep_text(survey, host),
                                 keep_text(survey, guest), place_is_folder(place)};
    return 0;
}

static int survey_own_place(struct survey *survey, const char *path, const char **resolved,
                            struct error *err)
{
    char real[PATH_MAX];

    if (path && !pathname_resolve(path, real))
        return fail_errno(err, "cannot tell where %s leads", path);
    *resolved = path ? keep_text(survey, real) : NULL;
    return 0;
}

static int survey_own_places(struct survey *survey, struct error *err)
{
    const struct audit *log = &survey->task->trail.log;
    struct policy_request *question = &survey->question;
    char state[PATH_MAX];

    if (paths_state(state, err) < 0 ||
        survey_own_place(survey, state, &question->state_folder, err) < 0 ||
        survey_own_place(survey, log->path, &question->audit_log, err) < 0)
        return -1;
    return survey_own_place(survey, log->settings.key_file, &question->audit_key, err);
}

static int read_input_file(struct task *task, struct error *err)
{
    struct sandbox_request *request = &task->request;
    struct input_file *file = &task->input_file;
    SCOPED(survey_free) struct survey survey = {.task = task, .texts = json_new_array()};
    SCOPED(place_close) struct place place = PLACE_NONE;

    /* The descriptor that is judged is the one that is read. */
    const int opened = place_open_stored_file(&place, request->input_file, err);
    if (!(opened < 0 ? pathname_resolve(request->input_file, file->path)
                     : place_real_path(&place, file->path)))
        return fail_errno(err, "cannot tell where %s leads", request->input_file);
    if (opened < 0 || survey_own_places(&survey, err) < 0)
        return -1;
    survey.question.input_file = file->path;
    if (!policy_allows_input_file(request->policy, &survey.question))
        return fail(err, "denied", "the policy does not grant %s", request->input_file);
    if (buffer_read_fd(&file->content, place.fd, request->input_file, TOOL_INPUT_MAX, err) < 0)
        return -1;
    request->io.input_data = file->content.data;
    request->io.input_size = file->content.size;
    return 0;
}

void survey_read_input_file(struct task *task)
{
    struct error err;

    if (task->request.input_file && task->request.policy && read_input_file(task, &err) < 0)
        task->input_file.error = err;
}

static int survey_copies(struct survey *survey, struct error *err)
{
    const struct sandbox_request *request = &survey->task->request;
    struct policy_request *question = &survey->question;
    const size_t inputs = request->input_count - survey->task->own_input_count;
    const size_t count = inputs + request->output_count + (request->changes != NULL);

    if (count == 0 && !request->input_file)
        return 0;
    question->input_file = request->input_file ? survey->task->input_file.path : NULL;
    survey->copies = calloc(count + 1, sizeof(*survey->copies));
    if (!survey->copies)
        return fail_memory(err);
    question->inputs = survey->copies;
    question->input_count = inputs;
    question->outputs = survey->copies + inputs;
    question->output_count = count - inputs;
    for (size_t i = 0; i < count; i++) {
        const struct place *place = request->changes;
        if (i < inputs)
            place = &request->inputs[survey->task->own_input_count + i];
        else if (i - inputs < request->output_count)
            place = &request->outputs[i - inputs];
        if (survey_copy(survey, place, &survey->copies[i], err) < 0)
            return -1;
    }
    return survey_own_places(survey, err);
}

/* `command` is NULL if the image is not here yet. A tool's caller names each input, so not even its
 * folders merge. */
static int check_collisions(const struct sandbox_request *request,
                            const struct task_command *command, struct error *err)
{
    if (command && collisions_check_input_paths(request->inputs, request->input_count,
                                                command->workdir, !request->tool, err) < 0)
        return -1;
    return collisions_check_output_paths(request->outputs, request->output_count, request->changes,
                                         err);
}

int survey_take(struct survey *survey, struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;

    *survey = (struct survey){.task = task, .texts = json_new_array()};
    if (request->tool && !request->policy)
        return fail(err, "bad_usage",
                    "tools are defined by a policy: give --policy FILE, or set MAYFLY_POLICY");
    survey->question = (struct policy_request){.tool = request->tool,
                                               .session = request->session != NULL,
                                               .open_sessions = request->open_sessions,
                                               .builds = request->layer >= 0,
                                               .built_name = request->layer_name,
                                               .weak_jail = request->allow_weak_jail,
                                               .webhook = request->webhook,
                                               .reach = request->reach,
                                               .limits = sandbox_request_limits(request)};
    /* A terminal has no timeout of its own, so it gets all that it may. */
    if (request->policy && request->io.terminal && !request->timeout)
        survey->question.limits.of[LIMIT_OF_TIMEOUT] =
            policy_ceiling(request->policy, NULL, LIMIT_OF_TIMEOUT);
    if (request->tool)
        survey_tool(survey);
    if (request->unopened && !survey->bad_input)
        survey->obstacle = *request->unopened;
    survey_engine(survey);
    survey_image(survey);
    if (!survey->obstacle.code &&
        check_collisions(request, task->command.argv ? &task->command : NULL, err) < 0)
        survey->obstacle = *err;
    return request->policy ? survey_copies(survey, err) : 0;
}

void survey_free(struct survey *survey)
{
    free(TAKE(survey->copies));
    json_release(&survey->texts);
}
