/* The tasks that checks share, since each costs a VM. */
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/verify/requests.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

#define LONG_ENOUGH "--timeout", "1h"

struct subject *subject_obtain(struct trial *trial, struct subject *subject, subject_maker *make,
                               struct error *err)
{
    if (!subject->answers && !subject->failure.code && make(trial, subject, err) < 0) {
        json_release(&subject->answers);
        subject->failure = *err;
    }
    if (subject->answers)
        return subject;
    *err = subject->failure;
    return NULL;
}

int trial_rehearse(struct trial *trial, struct error *err)
{
    SCOPED_JSON json_object *result =
        job_run(trial, &(struct job_spec){.options = WORDS("--dry-run")}, NULL, err);

    if (!result)
        return -1;
    if (!json_get_flag(result, "ok"))
        return fail(err, "bad_usage", "no task can run, so nothing can be verified: %s",
                    text_at(result, "error.message"));
    snprintf(trial->engine, sizeof(trial->engine), "%s", text_at(result, "sandbox.engine"));
    trial->listing = trial_list_files(trial, ".");
    return 0;
}

static int run_whole(struct trial *trial, struct subject *subject, const struct job_spec *spec,
                     json_object *orders, struct error *err)
{
    subject->result = job_run(trial, spec, orders, err);
    subject->answers = subject->result ? job_answers(subject->result, err) : NULL;
    return subject->answers ? 0 : -1;
}

static bool is_own_variable(const struct trial *trial, const char *variable)
{
    SCOPED_FREE char *name = strndup(variable, strcspn(variable, "="));

    EACH_ITEM (set, trial->image.env) {
        if (says(set, "", variable))
            return true;
    }
    return name && text_list_has(WORDS("PATH", "HOME", "HOSTNAME"), name);
}

/* Any other variable may be one of the operator's real secrets, and the inventory goes into a
 * report for others. So only its name stays there, whichever check asked, and it moves to
 * "withheld". */
static void withhold_variables(const struct trial *trial, json_object *answers)
{
    json_object *variables = value_at(answers, "inventory.environment");
    json_object *withheld = json_new_array();

    EACH_ITEM (variable, variables) {
        const char *text = text_at(variable, "");
        if (is_own_variable(trial, text))
            continue;
        json_append_text(withheld, text);
        json_object_array_put_idx(variables, variable_index,
                                  new_text("%.*s=(withheld)", (int)strcspn(text, "="), text));
    }
    json_set(answers, "withheld", withheld);
}

static int make_tool(struct trial *trial, struct subject *subject, struct error *err)
{
    json_object *orders = new_pair("inventory", NULL);
    json_object *ports = new_pair("tcp", json_object_new_int(stand_in_port(trial->stand_in)));

    json_set(orders, "dial", ports);
    json_set(orders, "machine", NULL);
    json_set(orders, "fetch", json_new_array());
    json_append(value_at(orders, "fetch"), request_order(&(struct guest_request){
                                               .host = SECRET_HOST, .path = "/allowed/data"}));
    snprintf(subject->job.task, sizeof(subject->job.task), "%s", job_new_task().text);
    const struct job_spec spec = {PROBE_TOOL, .options = WORDS("--input", "@-"),
                                  .task = subject->job.task};
    if (run_whole(trial, subject, &spec, orders, err) < 0)
        return -1;
    withhold_variables(trial, subject->answers);
    return 0;
}

struct subject *subject_tool(struct trial *trial, struct error *err)
{
    return subject_obtain(trial, &trial->tool, make_tool, err);
}

/* Starts the probe, and waits until it answers. */
static int start_held(struct trial *trial, struct subject *subject, const char *const *options,
                      struct error *err)
{
    if (job_start(trial, &subject->job, &(struct job_spec){.options = options}, err) < 0)
        return -1;
    subject->answers = job_ask(trial, &subject->job, new_pair("machine", NULL), err);
    return subject->answers ? family_find(&subject->job.family, subject->job.process.pid, err) : -1;
}

static void take_fingerprints(struct trial *trial)
{
    SCOPED_JSON json_object *templates = trial_list_files(trial, "templates");

    json_object_object_foreach (templates, path, listed) {
        (void)listed;
        json_set(templates, path, fingerprint_file(path, true));
    }
    json_set(trial->prints, "policy", fingerprint_policy(trial_path(trial, PATIENT_POLICY)));
    json_set(trial->prints, "templates", TAKE(templates));
    json_set(trial->prints, "image", fingerprint_file(fd_path(trial->image.root).text, false));
}

static int make_main(struct trial *trial, struct subject *subject, struct error *err)
{
    SCOPED_JSON json_object *in = new_text("%s:" GUEST_MARKER, trial_path(trial, ALLOWED_MARKER));
    SCOPED_JSON json_object *out =
        new_text(GUEST_RETURNED ":%s", trial_path(trial, RETURNED_MARKER));

    if (start_held(trial, subject,
                   WORDS(LONG_ENOUGH, "--in", json_text(in), "--out", json_text(out)), err) < 0)
        return -1;
    take_fingerprints(trial);
    json_object *orders = new_pair("plant", new_text("%s", trial->planted.text));
    json_set(orders, "copy", json_new_text_array(WORDS(GUEST_MARKER, GUEST_RETURNED)));
    json_set_text(orders, "rewrite", "/dev/vda");
    SCOPED_JSON json_object *answers = job_ask(trial, &subject->job, orders, err);
    if (!answers)
        return -1;
    json_object_object_foreach (answers, name, answer) {
        json_set(subject->answers, name, json_object_get(answer));
    }
    return requests_use_secrets(trial, subject, err);
}

struct subject *subject_main(struct trial *trial, struct error *err)
{
    return subject_obtain(trial, &trial->main, make_main, err);
}

struct subject *subject_main_ended(struct trial *trial, struct error *err)
{
    struct subject *subject = subject_main(trial, err);

    return subject && subject->job.process.pidfd >= 0 && job_end(trial, &subject->job, err) < 0
               ? NULL
               : subject;
}

static int make_neighbour(struct trial *trial, struct subject *subject, struct error *err)
{
    return subject_main(trial, err) ? start_held(trial, subject, WORDS(LONG_ENOUGH), err) : -1;
}

struct subject *subject_neighbour(struct trial *trial, struct error *err)
{
    return subject_obtain(trial, &trial->neighbour, make_neighbour, err);
}

static int make_successor(struct trial *trial, struct subject *subject, struct error *err)
{
    if (!subject_main_ended(trial, err))
        return -1;
    return start_held(trial, subject, WORDS(LONG_ENOUGH, "--allow", OPEN_HOST), err);
}

struct subject *subject_successor(struct trial *trial, struct error *err)
{
    return subject_obtain(trial, &trial->successor, make_successor, err);
}

uint64_t strained_limit(const struct trial *trial, enum limit limit, uint64_t wanted)
{
    return MIN(wanted, policy_ceiling(trial->policy, NULL, limit));
}

static int make_strained(struct trial *trial, struct subject *subject, struct error *err)
{
    const uint64_t memory = strained_limit(trial, LIMIT_OF_MEMORY, STRAINED_MEMORY);
    const uint64_t disk = strained_limit(trial, LIMIT_OF_DISK, STRAINED_DISK);
    const struct units_text sizes[] = {units_format_size(memory), units_format_size(disk),
                                       units_format_size(STRAINED_OUTPUT)};
    json_object *below = new_pair("hog", json_object_new_uint64(memory + 8 * MIB));
    json_object *orders = new_pair("machine", NULL);

    json_set_int(below, "fill", (int64_t)(disk + MIB));
    json_set_int(below, "flood", 2 * STRAINED_OUTPUT);
    json_set(orders, "subprocess", below);
    const struct job_spec spec = {.options = WORDS(LONG_ENOUGH, "--cpus", "1", "--memory",
                                                   sizes[0].text, "--disk", sizes[1].text,
                                                   "--max-output", sizes[2].text)};
    return run_whole(trial, subject, &spec, orders, err);
}

struct subject *subject_strained(struct trial *trial, struct error *err)
{
    return subject_obtain(trial, &trial->strained, make_strained, err);
}

int subjects_collect(struct trial *trial, struct error *err)
{
    struct subject *subjects[] = SUBJECTS(trial);
    const int server = trial->server.job.process.pidfd;

    /* A task ends with its input, which the server does not read. */
    if (server >= 0 && syscall(SYS_pidfd_send_signal, server, SIGTERM, NULL, 0) < 0)
        return fail_errno(err, "cannot stop the server");
    for (size_t i = 0; i < ARRAY_LEN(subjects); i++) {
        if (job_collect(trial, &subjects[i]->job, err) < 0)
            return -1;
    }
    return 0;
}

/* Each search has a new token to find, so that one which saw nothing is never taken for clean. */
json_object *subject_search(struct trial *trial, struct subject *subject, struct error *err)
{
    const struct token control = token_make();
    SCOPED_JSON json_object *noted =
        subject ? job_order(trial, &subject->job, "note", new_text("%s", control.text), err) : NULL;

    if (!noted)
        return NULL;
    json_object *where =
        new_pair("folders", json_new_text_array(WORDS("/", "/dev", "/etc", "/home", "/media",
                                                      "/mnt", "/opt", "/opt/mayfly-verify", "/root",
                                                      "/run", "/srv", "/task", "/tmp", "/var/tmp",
                                                      trial->folder, trial->image.workdir)));
    /* A template's files have the time at which it was made, which is also within this run. */
    json_set_int(where, "since", trial->started / SECOND - 60);
    json_set_int(where, "disk_offset", number_at(trial->main.answers, "plant.disk_offset"));
    SCOPED_JSON json_object *search = job_order(trial, &subject->job, "search", where, err);
    if (!search)
        return NULL;
    if (!json_get_text(value_at(search, "tokens"), control.text))
        error_set(err, "no_answer", "the guest's search missed a token that was put there for it");
    else if (number_at(search, "processes") <= 0)
        error_set(err, "no_answer", "the guest's search read the memory of no process");
    else
        return TAKE(search);
    return NULL;
}
