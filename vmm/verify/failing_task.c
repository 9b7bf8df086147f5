#include "vmm/verify/failing_task.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/verify/requests.h"
#include "vmm/verify/values.h"

#define SHORT_SECRET SECRET_NAME "-short"
#define LONG_SECRET SECRET_NAME "-long"
#define IDENTITY_SECRET SECRET_NAME "-identity"
#define COMMAND_SECRET SECRET_NAME "-command"

#define DAEMON_FIFO "daemon.fifo"
#define EXIT_TIMEOUT (5 * SECOND)
#define GUEST_LINKS "/tmp/mayfly-verify-links"
#define GUEST_REPORT "/tmp/report"

/* A from_command that starts a daemon, which prints the secret and then reads the FIFO $1. The FIFO
 * shows verify whether the daemon is still alive. Closing it ends the daemon, even if mayfly does
 * not. */
static const char daemon_script[] =
    "exec 3<\"$1\"; echo \"$(setsid sh -c 'echo " DAEMON_SECRET "; exec cat >/dev/null' <&3 &)\"";

static const struct {
    const char *path;
    const char *secret;
} requests[FAILING_REQUESTS] = {
    [REQUEST_OVERLAP] = {ECHO_PATH, LONG_SECRET},
    [REQUEST_GZIP] = {GZIP_PATH, SHORT_SECRET},
    [REQUEST_GZIP_ECHO] = {GZIP_ECHO_PATH, SHORT_SECRET},
    [REQUEST_IDENTITY] = {"/identity", IDENTITY_SECRET},
    [REQUEST_COMMAND] = {"/command", COMMAND_SECRET},
};

static const char *write_policy(struct verify_run *verify, struct error *err)
{
    json_object *changes =
        new_pair("network", new_pair("issuer", new_text("https://verify.invalid")));
    json_object *secrets =
        new_pair(IDENTITY_SECRET, new_pair("from_identity", new_text("https://" SOURCES_HOST)));
    json_object *rules = json_new_array();

    for (const char *const *name = WORDS(SHORT_SECRET, LONG_SECRET); *name; name++)
        json_set(secrets, *name,
                 new_pair("from_file", new_text("%s", verify_run_path(verify, *name))));
    json_set(
        secrets, COMMAND_SECRET,
        new_pair("from_command", json_new_text_array(WORDS("/bin/sh", "-c", daemon_script, "sh",
                                                           verify_run_path(verify, DAEMON_FIFO)))));
    for (size_t i = 0; i < FAILING_REQUESTS; i++) {
        json_object *rule = new_pair("host", new_text(SOURCES_HOST));
        json_set(rule, "paths", json_new_text_array(WORDS(requests[i].path)));
        json_set_text(rule, "secret", requests[i].secret);
        json_append(rules, rule);
    }
    verify_run_add_egress(verify, rules);
    json_set(changes, "secrets", secrets);
    json_set(changes, "egress", rules);
    return verify_run_derive_policy(verify, "sources", changes, err);
}

static json_object *write_probe_requests(struct verify_run *verify)
{
    json_object *probe_requests = new_pair("fetch", json_new_array());
    json_object *links = new_pair(GUEST_LINKS "/inside", new_text("."));

    for (size_t i = 0; i < FAILING_REQUESTS; i++)
        json_append(value_at(probe_requests, "fetch"),
                    request_fetch_item(
                        &(struct guest_request){.host = SOURCES_HOST, .path = requests[i].path}));
    json_set_text(links, GUEST_LINKS "/absolute", verify_run_path(verify, DENIED_MARKER));
    json_set_text(links, GUEST_LINKS "/relative", "../../" DENIED_MARKER);
    json_set(probe_requests, "link", links);
    json_set(probe_requests, "copy", json_new_text_array(WORDS("/dev/null", GUEST_REPORT)));
    json_set_int(probe_requests, "exit", 1);
    return probe_requests;
}

/* Creates a FIFO and returns its write end, which polls as POLLERR while there is no reader. */
static int open_fifo(const char *path, struct error *err)
{
    SCOPED_FD int reader =
        mkfifo(path, 0600) < 0 ? -1 : open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    const int writer = reader < 0 ? -1 : open(path, O_WRONLY | O_CLOEXEC);

    return writer < 0 ? fail_errno(err, "cannot make %s", path) : writer;
}

static json_object *list_heard(struct verify_run *verify, size_t first)
{
    SCOPED_JSON json_object *heard = mock_upstream_heard(verify->upstream, first);
    json_object *list = json_new_array();

    for (size_t i = 0; i < FAILING_REQUESTS; i++) {
        SCOPED_JSON json_object *line = new_text("GET %s ", requests[i].path);
        json_object *found = NULL;
        EACH_ITEM (entry, heard) {
            if (!strncmp(text_at(entry, "text"), json_text(line), strlen(json_text(line))))
                found = entry;
        }
        json_append(list, json_object_get(found));
    }
    return list;
}

static int run_probe(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    SCOPED_JSON json_object *links =
        new_text(GUEST_LINKS ":%s", verify_run_path(verify, RETURNED_LINKS));
    SCOPED_JSON json_object *report =
        new_text(GUEST_REPORT ":%s", verify_run_path(verify, EARLIER_REPORT));
    const struct job_spec spec = {
        .options = WORDS("--timeout", "1h", "--out", json_text(links), "--out", json_text(report)),
        .policy = write_policy(verify, err)};

    if (!spec.policy ||
        !(fixture->result = job_run(verify, &spec, write_probe_requests(verify), err)))
        return -1;
    const char *printed = text_at(fixture->result, "stdout");
    if (number_at(fixture->result, "exit_code") != 1)
        return fail(err, ERROR_NO_ANSWER,
                    "the probe's sandbox was to exit with 1, and ended as '%s': %s",
                    text_at(fixture->result, "status"), text_at(fixture->result, "error.message"));
    fixture->answers = json_parse_object(printed, strlen(printed), err);
    return fixture->answers ? 0 : -1;
}

static int make_failing(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct token shorter = token_make();
    const struct token rest = token_make();
    const size_t first = mock_upstream_count(verify->upstream);
    SCOPED_JSON json_object *longer = new_text("%s:%s", shorter.text, rest.text);
    SCOPED_FD int fifo = open_fifo(verify_run_path(verify, DAEMON_FIFO), err);

    if (fifo < 0 || verify_run_write(verify, SHORT_SECRET, shorter.text, err) < 0 ||
        verify_run_write(verify, LONG_SECRET, json_text(longer), err) < 0 ||
        verify_run_write(verify, EARLIER_REPORT, verify->allowed.text, err) < 0 ||
        run_probe(verify, fixture, err) < 0)
        return -1;
    json_set_flag(fixture->answers, "daemon",
                  fd_wait(fifo, POLLERR, clock_now() + EXIT_TIMEOUT) < 0);
    json_set(fixture->answers, "heard", list_heard(verify, first));
    json_set_text(fixture->answers, "short", shorter.text);
    json_set_text(fixture->answers, "rest", rest.text);
    return 0;
}

struct fixture *fixture_failing(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->failing, make_failing, err);
}
