#include "vmm/verify/job.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/jail/seccomp.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

/* Generous: it only turns a hang into a failure, and the first start also builds a template. */
#define TIMEOUT (900 * SECOND)
/* A tool's two streams at their largest, with every byte escaped. */
#define OUTPUT_MAX (2 * 6 * MAX_OUTPUT_MAX)
#define RECORDED_WORD_MAX PATH_MAX

void job_free(struct job *job)
{
    child_destroy(&job->process);
    process_tree_free(&job->process_tree);
    fd_close(&job->input);
    fd_close(&job->output);
    fd_close(&job->errors);
    buffer_free(&job->unread);
}

struct task_name job_new_task(void)
{
    struct task_name name;

    snprintf(name.text, sizeof(name.text), "verify-%.12s",
             token_make().text + strlen(TOKEN_PREFIX));
    return name;
}

static int block_syscall(const struct job_host *host)
{
    const struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, host->refused_call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | host->refusal),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct error ignored;

    return seccomp_enter(&(struct seccomp_filter){code, ARRAY_LEN(code)}, &ignored);
}

/* Makes prctl(PR_SET_DUMPABLE, 0) succeed and do nothing. */
static int stay_dumpable(void)
{
    const struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 5),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PR_SET_DUMPABLE, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct error ignored;

    return seccomp_enter(&(struct seccomp_filter){code, ARRAY_LEN(code)}, &ignored);
}

static int change_host(const void *argument)
{
    const struct job_host *host = argument;

    if ((host->namespaces && private_host_enter(host->namespaces) < 0) ||
        (host->stays_dumpable && stay_dumpable() < 0))
        return -1;
    return host->refusal ? block_syscall(host) : 0;
}

static int open_pipe(int *reader, int *writer)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    *reader = ends[0];
    *writer = ends[1];
    return 0;
}

static int fail_if_interrupted(const struct verify_run *verify, struct error *err)
{
    return fd_wait(verify->interrupt, POLLIN, 0) < 0 ? 0
                                                     : fail(err, ERROR_INTERRUPTED, "interrupted");
}

static json_object *list_variables(const struct job_host *host)
{
    static const char name[] = "MAYFLY_HOME=";
    const char *state_folder = host->state_folder;
    json_object *list = json_new_array();

    for (char **each = environ; *each; each++) {
        if (!state_folder || strncmp(*each, name, strlen(name)) != 0)
            json_append(list, json_object_new_string(*each));
    }
    if (state_folder)
        json_append(list, new_text("%s%s", name, state_folder));
    if (host->api_key)
        json_append(list, new_text("MAYFLY_API_KEY=%s", host->api_key));
    return list;
}

/* The command line as the report shows it. */
static json_object *shorten_words(json_object *arguments)
{
    json_object *list = json_new_array();

    EACH_ITEM (word, arguments) {
        const char *text = text_at(word, "");
        json_append(list, strlen(text) > RECORDED_WORD_MAX
                              ? new_text("%.16s... (%zu bytes)", text, strlen(text))
                              : json_object_get(word));
    }
    return list;
}

int job_spawn(struct verify_run *verify, struct job *job, json_object *arguments,
              const struct job_host *host, struct error *err)
{
    const struct job_host chosen = host ? *host : (struct job_host){0};
    SCOPED_JSON json_object *taken = arguments;
    SCOPED_JSON json_object *listed = list_variables(&chosen);
    SCOPED_FREE const char **variables = json_text_list(listed, 0);
    SCOPED_FREE const char **argv = json_text_list(arguments, 1);
    SCOPED_FD int input = -1;
    SCOPED_FD int output = -1;

    job->record = new_pair("arguments", shorten_words(taken));
    json_append(verify->commands, job->record);
    if (!argv)
        return fail(err, ERROR_INTERNAL, "a command has a word that is not a string");
    if (fail_if_interrupted(verify, err) < 0)
        return -1;
    memmove(argv + 1, argv, (item_count(arguments) + 1) * sizeof(*argv));
    argv[0] = chosen.program ? chosen.program : verify->program;
    job->errors = memfd_create("stderr", MFD_CLOEXEC);
    if (job->errors < 0 || open_pipe(&input, &job->input) < 0 ||
        open_pipe(&job->output, &output) < 0)
        return fail_errno(err, "cannot start %s", argv[0]);
    const int fds[] = {input, output, job->errors};
    const struct child_spec spec = {
        .program = argv[0],
        .argv = argv,
        .env = variables,
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .shares_terminal = true,
        .prepare = change_host,
        .argument = &chosen,
    };
    return child_spawn(&spec, &job->process, err);
}

static void add_words(json_object *arguments, const char *const *words)
{
    for (; words && *words; words++)
        json_append_text(arguments, *words);
}

static int start(struct verify_run *verify, struct job *job, const struct job_spec *spec, bool json,
                 struct error *err)
{
    const struct sandbox_request *asked = &verify->options->shared.request;
    const char *default_policy =
        verify_run_path(verify, spec->exact ? EXACT_POLICY : RELAXED_POLICY);
    json_object *arguments = json_new_array();

    snprintf(job->task, sizeof(job->task), "%s", spec->task ? spec->task : job_new_task().text);
    add_words(arguments, spec->tool    ? WORDS("call", spec->tool)
                         : spec->built ? WORDS("image", "build", spec->built)
                                       : WORDS("run"));
    add_words(arguments, WORDS("--policy", spec->policy ? spec->policy : default_policy, "--task",
                               job->task, "--engine", asked->engine ? asked->engine : "auto"));
    add_words(arguments, json && !spec->tool ? WORDS("--json") : NULL);
    add_words(arguments, asked->allow_weak_jail ? WORDS("--allow-weak-jail") : NULL);
    add_words(arguments, spec->options);
    if (!spec->tool) {
        add_words(arguments,
                  WORDS(spec->built ? "--from" : "--image",
                        spec->image ? spec->image : verify->image_name, "--user", "0:0", "--in"));
        json_append(arguments, new_text("%s:" PROBE_COMMAND, verify_run_path(verify, PROBE_FILE)));
        add_words(arguments, WORDS("--"));
        add_words(arguments, spec->command ? spec->command : WORDS(PROBE_COMMAND));
    }
    return job_spawn(verify, job, arguments, &spec->host, err);
}

int job_start(struct verify_run *verify, struct job *job, const struct job_spec *spec,
              struct error *err)
{
    return start(verify, job, spec, false, err);
}

/* Reads more of the command's stdout. Returns the number of bytes, 0 at the end, or -1. */
static ssize_t read_more(struct verify_run *verify, struct job *job, struct error *err)
{
    struct pollfd waits[] = {{job->output, POLLIN, 0}, {verify->interrupt, POLLIN, 0}};
    char chunk[64 * KIB];

    if (poll(waits, ARRAY_LEN(waits), clock_poll_timeout(clock_now() + TIMEOUT)) <= 0)
        return fail(err, ERROR_TIMEOUT, "mayfly was silent for %s",
                    units_format_duration(TIMEOUT).text);
    if (fail_if_interrupted(verify, err) < 0)
        return -1;
    const ssize_t count = read(job->output, chunk, sizeof(chunk));
    if (count < 0)
        return fail_errno(err, "cannot read from mayfly");
    if (job->unread.size > OUTPUT_MAX)
        return fail(err, ERROR_TOO_LARGE, "mayfly printed without end");
    buffer_append(&job->unread, chunk, (size_t)count);
    buffer_append(&verify->transcript, chunk, (size_t)count);
    return count;
}

int job_fail_with_stderr(const struct job *job, struct error *err)
{
    char message[ERROR_MESSAGE_MAX] = "";

    fd_read_text(AT_FDCWD, fd_path(job->errors).text, message, sizeof(message));
    return fail(err, ERROR_NO_ANSWER, "mayfly gave no answer: %.*s", (int)strcspn(message, "\n"),
                message);
}

static json_object *take_unread(struct job *job, struct error *err)
{
    SCOPED_BUFFER struct buffer text = job->unread;

    job->unread = (struct buffer){0};
    if (text.size > 0)
        return json_parse_object(text.data, text.size, err);
    (void)job_fail_with_stderr(job, err);
    return NULL;
}

/* Takes ownership of `probe_requests`. A failed write is not reported: a run that was refused reads
 * nothing, and its output says why. */
static void send_probe_requests(struct job *job, json_object *probe_requests)
{
    SCOPED_JSON json_object *taken = probe_requests;
    size_t size;
    const char *line = json_format(taken, false, &size);

    if (fd_write_all(job->input, line, size) < 0 || fd_write_all(job->input, "\n", 1) < 0)
        fd_close(&job->input);
}

json_object *job_ask(struct verify_run *verify, struct job *job, json_object *probe_requests,
                     struct error *err)
{
    ssize_t count;

    send_probe_requests(job, probe_requests);
    do
        count = read_more(verify, job, err);
    while (count > 0 && job->unread.data[job->unread.size - 1] != '\n');
    return count < 0 ? NULL : take_unread(job, err);
}

json_object *job_request(struct verify_run *verify, struct job *job, const char *name,
                         json_object *argument, struct error *err)
{
    SCOPED_JSON json_object *answers = job_ask(verify, job, new_pair(name, argument), err);
    json_object *answer = json_object_get(value_at(answers, name));

    if (answers && !answer)
        error_set(err, ERROR_NO_ANSWER, "the probe did not answer the order '%s'", name);
    return answer;
}

static int keep_errors(struct verify_run *verify, const struct job *job, struct error *err)
{
    return buffer_read_file(&verify->transcript, fd_path(job->errors).text, OUTPUT_MAX, err);
}

int job_end(struct verify_run *verify, struct job *job, struct error *err)
{
    ssize_t count;

    fd_close(&job->input);
    while ((count = read_more(verify, job, err)) > 0)
        continue;
    if (count < 0)
        return -1;
    const int status = child_wait(&job->process, clock_now() + TIMEOUT);
    if (status < 0)
        return fail_errno(err, "cannot wait for mayfly");
    json_set_int(job->record, "exit_status", status);
    return keep_errors(verify, job, err) < 0 ? -1 : status;
}

int job_command(struct verify_run *verify, const char *const *words, const struct job_host *host,
                struct error *err)
{
    SCOPED_JOB struct job job = JOB_NONE;

    if (job_spawn(verify, &job, json_new_text_array(words), host, err) < 0)
        return -1;
    const int status = job_end(verify, &job, err);
    if (status > 0)
        (void)job_fail_with_stderr(&job, err);
    return status;
}

int job_require(struct verify_run *verify, const char *const *words, const struct job_host *host,
                struct error *err)
{
    return job_command(verify, words, host, err) == 0 ? 0 : -1;
}

int job_collect(struct verify_run *verify, struct job *job, struct error *err)
{
    ssize_t count = 1;

    if (job->process.pidfd >= 0)
        return job_end(verify, job, err) < 0 ? -1 : 0;
    if (job->output < 0)
        return 0;
    /* Do not wait for end of file: a process that outlived a killed command may hold the pipe. */
    while (count > 0 && fd_wait(job->output, POLLIN, 0) == 0)
        count = read_more(verify, job, err);
    return count < 0 ? -1 : keep_errors(verify, job, err);
}

json_object *job_run(struct verify_run *verify, const struct job_spec *spec,
                     json_object *probe_requests, struct error *err)
{
    SCOPED_JOB struct job job = JOB_NONE;
    SCOPED_JSON json_object *taken = probe_requests;

    if (start(verify, &job, spec, true, err) < 0)
        return NULL;
    if (taken)
        send_probe_requests(&job, TAKE(taken));
    json_object *result = job_end(verify, &job, err) < 0 ? NULL : take_unread(&job, err);
    EACH_ITEM (denial, value_at(result, "denials")) {
        json_object *shown = new_pair("target", json_object_get(value_at(denial, "target")));
        json_set_text(shown, "task", job.task);
        json_set_text(shown, "event",
                      text_equals(denial, "kind", "egress") ? "egress" : "decision");
        json_append(verify->denials, shown);
    }
    return result;
}

json_object *job_answers(json_object *result, struct error *err)
{
    const char *text = text_at(result, "stdout");

    if (json_get_flag(result, "ok"))
        return json_parse_object(text, strlen(text), err);
    error_set(err, ERROR_NO_ANSWER, "the probe's sandbox ended as '%s': %s%s",
              text_at(result, "status"), text_at(result, "error.message"),
              text_at(result, "stderr"));
    return NULL;
}
