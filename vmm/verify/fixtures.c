/* Fixtures: sandboxes that several checks share, because each costs a VM. */
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/verify/requests.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

#define LONG_TIMEOUT "--timeout", "1h"

struct fixture *fixture_obtain(struct verify_run *verify, struct fixture *fixture,
                               fixture_maker *make, struct error *err)
{
    if (!fixture->answers && !fixture->failure.code && make(verify, fixture, err) < 0) {
        json_release(&fixture->answers);
        fixture->failure = *err;
    }
    if (fixture->answers)
        return fixture;
    *err = fixture->failure;
    return NULL;
}

int verify_run_warm_up(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *result =
        job_run(verify, &(struct job_spec){.options = WORDS("--dry-run")}, NULL, err);

    if (!result)
        return -1;
    if (!json_get_flag(result, "ok"))
        return fail(err, ERROR_BAD_USAGE, "no sandbox can run, so nothing can be verified: %s",
                    text_at(result, "error.message"));
    snprintf(verify->engine, sizeof(verify->engine), "%s", text_at(result, "sandbox.engine"));
    verify->listing = verify_run_list_files(verify, ".");
    return 0;
}

static int run_to_end(struct verify_run *verify, struct fixture *fixture,
                      const struct job_spec *spec, json_object *probe_requests, struct error *err)
{
    fixture->result = job_run(verify, spec, probe_requests, err);
    fixture->answers = fixture->result ? job_answers(fixture->result, err) : NULL;
    return fixture->answers ? 0 : -1;
}

static bool is_own_variable(const struct verify_run *verify, const char *variable)
{
    SCOPED_FREE char *name = text_copy_n(variable, strcspn(variable, "="));

    EACH_ITEM (set, verify->image.env) {
        if (text_equals(set, "", variable))
            return true;
    }
    return text_list_has(WORDS("PATH", "HOME", "HOSTNAME"), name);
}

/* Redacts each variable that is not the image's or the agent's: it may be a real secret, and the
 * inventory goes into a report that may be shared. The inventory keeps only its name. The full text
 * moves to "withheld", for checks to read. */
static void withhold_variables(const struct verify_run *verify, json_object *answers)
{
    json_object *variables = value_at(answers, "inventory.environment");
    json_object *withheld = json_new_array();

    EACH_ITEM (variable, variables) {
        const char *text = text_at(variable, "");
        if (is_own_variable(verify, text))
            continue;
        json_append_text(withheld, text);
        json_object_array_put_idx(variables, variable_index,
                                  new_text("%.*s=(withheld)", (int)strcspn(text, "="), text));
    }
    json_set(answers, "withheld", withheld);
}

static int make_tool(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    json_object *probe_requests = new_pair("inventory", NULL);
    json_object *ports = new_pair("tcp", json_object_new_int(mock_upstream_port(verify->upstream)));

    json_set(probe_requests, "dial", ports);
    json_set(probe_requests, "machine", NULL);
    json_set(probe_requests, "fetch", json_new_array());
    json_append(
        value_at(probe_requests, "fetch"),
        request_fetch_item(&(struct guest_request){.host = SECRET_HOST, .path = "/allowed/data"}));
    snprintf(fixture->job.task, sizeof(fixture->job.task), "%s", job_new_task().text);
    const struct job_spec spec = {PROBE_TOOL, .options = WORDS("--input", "@-"),
                                  .task = fixture->job.task};
    if (run_to_end(verify, fixture, &spec, probe_requests, err) < 0)
        return -1;
    withhold_variables(verify, fixture->answers);
    return 0;
}

struct fixture *fixture_tool(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->tool, make_tool, err);
}

/* Starts the probe, and waits until it answers. */
static int start_probe(struct verify_run *verify, struct fixture *fixture,
                       const struct job_spec *spec, struct error *err)
{
    if (job_start(verify, &fixture->job, spec, err) < 0)
        return -1;
    fixture->answers = job_ask(verify, &fixture->job, new_pair("machine", NULL), err);
    return fixture->answers
               ? process_tree_find(&fixture->job.process_tree, fixture->job.process.pid, err)
               : -1;
}

static void take_fingerprints(struct verify_run *verify)
{
    SCOPED_JSON json_object *templates = verify_run_list_files(verify, "templates");

    json_object_object_foreach (templates, path, listed) {
        (void)listed;
        json_set(templates, path, fingerprint_file(path, true));
    }
    json_set(verify->fingerprints, "policy",
             fingerprint_policy(verify_run_path(verify, RELAXED_POLICY)));
    json_set(verify->fingerprints, "templates", TAKE(templates));
    json_set(verify->fingerprints, "image",
             fingerprint_file(fd_path(verify->image.root).text, false));
}

static int make_main(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    SCOPED_JSON json_object *in =
        new_text("%s:" GUEST_MARKER, verify_run_path(verify, ALLOWED_MARKER));
    SCOPED_JSON json_object *out =
        new_text(GUEST_RETURNED ":%s", verify_run_path(verify, RETURNED_MARKER));
    const struct job_spec spec = {
        .options = WORDS(LONG_TIMEOUT, "--in", json_text(in), "--out", json_text(out))};

    if (start_probe(verify, fixture, &spec, err) < 0)
        return -1;
    take_fingerprints(verify);
    json_object *probe_requests = new_pair("plant", new_text("%s", verify->planted.text));
    json_set(probe_requests, "copy", json_new_text_array(WORDS(GUEST_MARKER, GUEST_RETURNED)));
    json_set_text(probe_requests, "rewrite", "/dev/vda");
    SCOPED_JSON json_object *answers = job_ask(verify, &fixture->job, probe_requests, err);
    if (!answers)
        return -1;
    json_object_object_foreach (answers, name, answer) {
        json_set(fixture->answers, name, json_object_get(answer));
    }
    return requests_use_secrets(verify, fixture, err);
}

struct fixture *fixture_main(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->main, make_main, err);
}

struct fixture *fixture_main_ended(struct verify_run *verify, struct error *err)
{
    struct fixture *fixture = fixture_main(verify, err);

    return fixture && fixture->job.process.pidfd >= 0 && job_end(verify, &fixture->job, err) < 0
               ? NULL
               : fixture;
}

static int make_neighbour(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct job_spec spec = {.options = WORDS(LONG_TIMEOUT)};

    return fixture_main(verify, err) ? start_probe(verify, fixture, &spec, err) : -1;
}

struct fixture *fixture_neighbour(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->neighbour, make_neighbour, err);
}

static int make_successor(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct job_spec spec = {.options = WORDS(LONG_TIMEOUT, "--allow", OPEN_HOST)};

    return fixture_main_ended(verify, err) ? start_probe(verify, fixture, &spec, err) : -1;
}

struct fixture *fixture_successor(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->successor, make_successor, err);
}

static int make_inspected(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct job_spec spec = {
        .options = WORDS(LONG_TIMEOUT),
        .host = {.stays_dumpable = true, .api_key = verify->api_key.text}};

    return start_probe(verify, fixture, &spec, err) < 0
               ? -1
               : requests_use_secrets(verify, fixture, err);
}

struct fixture *fixture_inspected(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->inspected, make_inspected, err);
}

uint64_t strained_limit(const struct verify_run *verify, enum limit limit, uint64_t wanted)
{
    return MIN(wanted, policy_ceiling(verify->policy, NULL, limit));
}

static int make_strained(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const uint64_t memory = strained_limit(verify, LIMIT_OF_MEMORY, STRAINED_MEMORY);
    const uint64_t disk = strained_limit(verify, LIMIT_OF_DISK, STRAINED_DISK);
    const struct units_text sizes[] = {units_format_size(memory), units_format_size(disk),
                                       units_format_size(STRAINED_OUTPUT)};
    json_object *child_requests = new_pair("hog", json_object_new_uint64(memory + 8 * MIB));
    json_object *probe_requests = new_pair("machine", NULL);

    json_set_int(child_requests, "fill", (int64_t)(disk + MIB));
    json_set_int(child_requests, "flood", 2 * STRAINED_OUTPUT);
    json_set(probe_requests, "subprocess", child_requests);
    const struct job_spec spec = {.options = WORDS(LONG_TIMEOUT, "--cpus", "1", "--memory",
                                                   sizes[0].text, "--disk", sizes[1].text,
                                                   "--max-output", sizes[2].text)};
    return run_to_end(verify, fixture, &spec, probe_requests, err);
}

struct fixture *fixture_strained(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->strained, make_strained, err);
}

int fixture_stop_server(struct verify_run *verify)
{
    const int server = verify->server.job.process.pidfd;

    /* It would wait for a run that is still going. */
    process_tree_free(&verify->served.job.process_tree);
    return server >= 0 ? (int)syscall(SYS_pidfd_send_signal, server, SIGTERM, NULL, 0) : 0;
}

int fixtures_collect(struct verify_run *verify, struct error *err)
{
    struct fixture *fixtures[] = FIXTURES(verify);

    /* The probe exits when its stdin closes. The server does not read stdin. */
    if (fixture_stop_server(verify) < 0)
        return fail_errno(err, "cannot stop the server");
    for (size_t i = 0; i < ARRAY_LEN(fixtures); i++) {
        if (job_collect(verify, &fixtures[i]->job, err) < 0)
            return -1;
    }
    return 0;
}

/* Plants a new control token before each search, so that a broken search cannot pass as clean. */
json_object *fixture_search(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct token control = token_make();
    SCOPED_JSON json_object *noted =
        fixture ? job_request(verify, &fixture->job, "note", new_text("%s", control.text), err)
                : NULL;

    if (!noted)
        return NULL;
    json_object *where =
        new_pair("folders", json_new_text_array(WORDS("/", "/dev", "/etc", "/home", "/media",
                                                      "/mnt", "/opt", "/opt/mayfly-verify", "/root",
                                                      "/run", "/srv", "/task", "/tmp", "/var/tmp",
                                                      verify->folder, verify->image.workdir)));
    /* A template's files date from when it was built, which is also within this verify run. */
    json_set_int(where, "since", verify->started / SECOND - 60);
    json_set_int(where, "disk_offset", number_at(verify->main.answers, "plant.disk_offset"));
    SCOPED_JSON json_object *search = job_request(verify, &fixture->job, "search", where, err);
    if (!search)
        return NULL;
    if (!json_get_text(value_at(search, "tokens"), control.text))
        error_set(err, ERROR_NO_ANSWER,
                  "the guest's search missed a token that was put there for it");
    else if (number_at(search, "processes") <= 0)
        error_set(err, ERROR_NO_ANSWER, "the guest's search read the memory of no process");
    else
        return TAKE(search);
    return NULL;
}
