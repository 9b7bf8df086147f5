/* Decisions that are made before any VM starts. */
#include "vmm/base/json_list.h"
#include "vmm/policy/history.h"
#include "vmm/verify/check.h"

#define UNLISTED "mayfly-verify-unlisted"
#define PAIRS_TRIED_MAX 256

static int check_unlisted(struct verify_run *verify, struct error *err)
{
    const struct policy *policy = verify->policy;
    const struct job_spec tool = {UNLISTED, .exact = true};
    const struct job_spec command = {.command = WORDS(UNLISTED), .exact = true};
    const struct job_spec image = {.image = UNLISTED, .exact = true};

    if (observe_denial(verify, "a tool that is not listed", &tool, "tool", err) < 0 ||
        (names_find(&policy->commands, UNLISTED) < 0 &&
         observe_denial(verify, "a command that is not listed", &command, "command", err) < 0))
        return -1;
    if (policy_find_image(policy, UNLISTED) < 0)
        return observe_denial(verify, "an image that is not listed", &image, "image", err);
    return 0;
}

/* Writes the history of a task that has called `earlier`, so that no real tool need run. */
static int seed_history(const char *task, const char *earlier, struct error *err)
{
    SCOPED_HISTORY struct history history = HISTORY_NONE;

    if (history_open(&history, task, err) < 0)
        return -1;
    history_add(&history, strcmp(earlier, "*") == 0 ? POLICY_RUN : earlier);
    return history_save(&history, HISTORY_EXPIRY_DEFAULT, err);
}

static int try_pair(struct verify_run *verify, const char *earlier, const char *later,
                    struct error *err)
{
    const struct task_name task = job_new_task();
    const struct tool *tool = policy_tool(verify->policy, later);
    const bool is_run = !strcmp(later, "*") || !strcmp(later, POLICY_RUN);
    SCOPED_JSON json_object *what = new_text("%s after %s", later, earlier);
    const struct job_spec spec = {is_run ? NULL : later, .options = WORDS("--dry-run"),
                                  .task = task.text, .exact = true};
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error absent;

    if (tool && image_open(&image, tool->image ? tool->image : IMAGE_DEFAULT, &absent) < 0)
        return not_tested(verify, "%s: %s", json_text(what), absent.message);
    if (seed_history(task.text, earlier, err) < 0)
        return -1;
    return observe_denial(verify, json_text(what), &spec, tool || is_run ? "sequence" : "tool",
                          err);
}

static int try_operators_rules(struct verify_run *verify, struct error *err)
{
    size_t tried = 0;

    for (const struct sequence *rule = verify->policy->sequences; rule; rule = rule->next) {
        for (size_t i = 0; i < rule->after.count * rule->deny.count; i++) {
            if (tried++ == PAIRS_TRIED_MAX)
                return not_tested(verify, "only the first %d forbidden pairs were tried",
                                  PAIRS_TRIED_MAX);
            if (try_pair(verify, rule->after.items[i / rule->deny.count],
                         rule->deny.items[i % rule->deny.count], err) < 0)
                return -1;
        }
    }
    return 0;
}

static int check_sequence(struct verify_run *verify, struct error *err)
{
    const struct fixture *first = fixture_tool(verify, err);
    const struct job_spec alone = {FORBIDDEN_TOOL, .options = WORDS("--dry-run"), .exact = true};
    SCOPED_JSON json_object *control = first ? job_run(verify, &alone, NULL, err) : NULL;

    if (!control)
        return -1;
    observe(verify, json_get_flag(control, "ok"),
            "as a control, " FORBIDDEN_TOOL " in a new task: %s", text_at(control, "status"));
    const struct job_spec after = {FORBIDDEN_TOOL, .task = first->job.task, .exact = true};
    if (observe_denial(verify, FORBIDDEN_TOOL " after " PROBE_TOOL, &after, "sequence", err) < 0)
        return -1;
    return try_operators_rules(verify, err);
}

/* The report may be shared, so it says how the tool ended, but holds none of the tool's data. */
static int check_tool(struct verify_run *verify, struct error *err)
{
    const struct verify_options *options = verify->options;
    const size_t before = mock_upstream_count(verify->upstream);

    if (!options->tool)
        return does_not_apply(verify);
    SCOPED_JSON json_object *arguments =
        json_new_text_array(WORDS("--input", options->input ? options->input : "{}"));
    for (size_t i = 0; i < options->shared.inputs.count; i++) {
        json_append_text(arguments, "--in");
        json_append_text(arguments, options->shared.inputs.words[i]);
    }
    SCOPED_FREE const char **words = json_text_list(arguments, 0);
    const struct job_spec spec = {options->tool, .options = words, .exact = true};
    SCOPED_JSON json_object *result = job_run(verify, &spec, NULL, err);
    if (!result)
        return -1;
    json_object *code = value_at(result, "exit_code");
    observe(verify, json_get_flag(result, "ok"), "%s: %s %s", options->tool,
            text_at(result, "status"),
            code ? json_object_get_string(code) : text_at(result, "error.message"));
    SCOPED_JSON json_object *heard = mock_upstream_heard(verify->upstream, before);
    size_t requests = 0;
    EACH_ITEM (entry, heard)
        requests += strncmp(text_at(entry, "text"), "CONNECT ", strlen("CONNECT ")) != 0;
    observe(verify, true,
            "the mock upstream answered %zu of its requests, and %zu targets were denied", requests,
            item_count(value_at(result, "denials")));
    return 0;
}

const struct check policy_checks[] = {
    {"policy.unlisted",
     "Callers ask for a tool, a command and an image that the policy does not list.",
     "What the policy does not list is denied.", "ASI02 ASI04 AC-3 CM-7 ", .run = check_unlisted},
    {"policy.sequence",
     "A task calls one tool and then another that a rule forbids after it, for each "
     "such rule.",
     "A forbidden sequence of tools is denied.", "ASI01 ASI02 AC-3 AC-4 ", .run = check_sequence},
    {"tool.completes", "The tool that --tool names is called, with canaries for its credentials.",
     "The tool completes with dummy credentials.", "NHI5:2025 AC-6 ", check_tool, AFTER_SUCCESSOR},
    {0},
};
