#include "vmm/cli/run_console.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include "vmm/cli/display.h"
#include "vmm/cli/resume.h"
#include "vmm/cli/run_hints.h"
#include "vmm/sandbox/exec.h"
#include "vmm/supervisor/supervisor.h"

#define DENIALS_SHOWN 5
#define SKIPPED_SHOWN 100

/* What signal handlers need. The descriptors stay open until the process ends. */
static int cancel_event = -1;
static int resize_event = -1;
static volatile sig_atomic_t fatal_signal;
static volatile sig_atomic_t is_raw;
static struct termios saved_modes;

static void restore_terminal(void)
{
    if (is_raw)
        tcsetattr(STDIN_FILENO, TCSANOW, &saved_modes);
    is_raw = false;
}

/* Re-raises the signal. A shell stops its script only if the command was killed by the signal, not
 * if it exited. */
static void die_of_signal(int alarm_signal)
{
    (void)alarm_signal;
    restore_terminal();
    signal(fatal_signal, SIG_DFL);
    raise(fatal_signal);
    _exit(128 + fatal_signal);
}

static void notify(int event)
{
    const uint64_t one = 1;
    int saved = errno;

    if (write(event, &one, sizeof(one)) < 0)
        errno = saved;
}

static void on_fatal_signal(int number)
{
    if (fatal_signal)
        return;
    fatal_signal = number;
    notify(cancel_event);
    /* Die after 1 s if the current step cannot be cancelled. The VM dies with this process. */
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = die_of_signal}, NULL);
    alarm(1);
}

static void on_resize(int number)
{
    (void)number;
    notify(resize_event);
}

static void handle(int number, void (*handler)(int))
{
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

static int catch_signals(struct sandbox_request *request, struct error *err)
{
    struct sigaction hang_up;
    sigset_t none;

    request->cancel = cancel_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (request->io.window >= 0) {
        request->io.resized = resize_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        handle(SIGWINCH, on_resize);
    }
    if (cancel_event < 0)
        return fail_errno(err, "cannot watch for signals");
    handle(SIGPIPE, SIG_IGN);
    handle(SIGINT, on_fatal_signal);
    handle(SIGTERM, on_fatal_signal);
    handle(SIGQUIT, on_fatal_signal);
    /* Leave SIGHUP ignored if it already is, as under nohup. */
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        handle(SIGHUP, on_fatal_signal);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    return 0;
}

/* The guest's terminal does the echoing and the editing, and gets Ctrl-C as a key. */
static void enter_raw_mode(const struct process_io *io)
{
    if (!io->terminal || io->input < 0 || tcgetattr(STDIN_FILENO, &saved_modes) < 0)
        return;
    struct termios raw = saved_modes;
    cfmakeraw(&raw);
    is_raw = true;
    tcsetattr(STDIN_FILENO, TCSANOW, &raw);
}

static bool outputs_are_one_file(void)
{
    struct stat out;
    struct stat err;

    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
           out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

static void connect_streams(struct run_options *options)
{
    struct sandbox_request *request = &options->request;
    struct process_io *io = &request->io;
    bool interactive = isatty(STDIN_FILENO);

    if (!options->no_stdin && !request->tool && (io->terminal || !interactive))
        io->input = STDIN_FILENO;
    if (io->terminal)
        io->window = interactive ? STDIN_FILENO : isatty(STDOUT_FILENO) ? STDOUT_FILENO : -1;
    request->show_progress = true;
    if (options->json)
        return;
    io->outputs[0] = STDOUT_FILENO;
    io->outputs[1] = STDERR_FILENO;
    io->merge_stderr = outputs_are_one_file();
}

int run_console_prepare(struct run_options *options, struct error *err)
{
    struct sandbox_request *request = &options->request;

    connect_streams(options);
    if (run_options_open(options, err) < 0 || catch_signals(request, err) < 0)
        return -1;
    if (request->session.origin)
        return sandbox_check_policy(request->session.snapshot, request->policy, err);
    return request->within ? resume_wake(request->within, request->policy, request->cancel, err)
                           : 0;
}

static void run_sandbox(const struct run_options *options, struct supervisor_handle *supervisor,
                        struct sandbox_result *result)
{
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&options->request, supervisor, result);

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_AWAITING_APPROVAL && isatty(STDERR_FILENO))
            fprintf(stderr, "mayfly: waiting for 'mayfly approvals allow %s'\n", result->id);
        if (stage == SANDBOX_ADMITTED && result->fallback.code && !options->json)
            fprintf(stderr, "mayfly: using the slower qemu engine (--engine qemu hides this): %s\n",
                    result->fallback.message);
        if (stage == SANDBOX_STARTED)
            enter_raw_mode(&options->request.io);
    }
}

void run_console_within(const struct run_options *options, struct sandbox_result *result)
{
    run_sandbox(options, NULL, result);
}

/* A run's supervisor is a copy of this process, made before it reads the policy or the audit key.
 * It costs no exec, dies with this process, and needs no folder. A session's must outlive it. */
void run_console_start(struct run_options *options, struct sandbox_result *result)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    struct sandbox_request *request = &options->request;
    struct error err;

    request->unlisted = !request->session.wanted;
    if ((request->unlisted && supervisor_fork(&supervisor, supervisor_main, &err) < 0) ||
        run_console_prepare(options, &err) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &err);
    else
        run_sandbox(options, &supervisor, result);
    restore_terminal();
    run_hints_add(options, result);
}

static void print_limit(const struct sandbox_result *result)
{
    const uint64_t *limits = result->limits.of;
    struct units_text memory = limit_format(LIMIT_OF_MEMORY, limits[LIMIT_OF_MEMORY]);
    struct units_text timeout = limit_format(LIMIT_OF_TIMEOUT, limits[LIMIT_OF_TIMEOUT]);
    struct units_text cpu_time = limit_format(LIMIT_OF_CPU_TIME, limits[LIMIT_OF_CPU_TIME]);

    if (result->status == STATUS_OUT_OF_MEMORY)
        fprintf(stderr, "mayfly: the command ran out of memory (--memory %s)\n", memory.text);
    else if (result->status == STATUS_TIMED_OUT && result->process.limit == LIMIT_CPU_TIME)
        fprintf(stderr, "mayfly: the command used up its CPU time (--cpu-time %s)\n",
                cpu_time.text);
    else if (result->status == STATUS_TIMED_OUT)
        fprintf(stderr, "mayfly: the command timed out (--timeout %s)\n", timeout.text);
    else if (result->process.oom_kills > 0 && !sandbox_result_is_ok(result))
        fprintf(stderr, "mayfly: a process was killed for lack of memory (--memory %s)\n",
                memory.text);
}

static void print_decision(json_object *decision)
{
    json_object *grants = json_get(decision, "grants", json_type_array);
    json_object *limits = json_get(decision, "limits", json_type_object);

    printf("%s (%s)\n", json_get_text(decision, "verdict"), json_get_text(decision, "rule"));
    for (size_t i = 0; grants && i < json_object_array_length(grants); i++) {
        json_object *grant = json_object_array_get_idx(grants, i);
        printf("  %-10s ", json_get_text(grant, "kind"));
        display_value(json_get(grant, "target", json_type_string));
        printf(" (%s)\n", json_get_text(grant, "rule"));
    }
    if (!limits)
        return;
    json_object_object_foreach (limits, name, value) {
        printf("  %-10s %s\n", name, json_text(value));
    }
}

/* Prints the egress denials of a command that failed, because HTTP clients often hide the proxy's
 * reason. */
static void print_denials(const struct sandbox_result *result)
{
    const size_t count = result->denials ? json_object_array_length(result->denials) : 0;

    if (!result->process.started_at || sandbox_result_is_ok(result))
        return;
    for (size_t i = 0; i < MIN(count, DENIALS_SHOWN); i++) {
        json_object *denial = json_object_array_get_idx(result->denials, i);
        fprintf(stderr, "mayfly: denied egress to %s: %s\n", json_get_text(denial, "target"),
                json_get_text(denial, "reason"));
    }
}

static void print_skipped_path(void *context, const struct skipped_path *skipped)
{
    const bool needs_slash = *skipped->path && skipped->root[strlen(skipped->root) - 1] != '/';
    struct error line;

    (void)context;
    error_set(&line, ERROR_SKIPPED, "skipped %.300s%s%.500s: %s", skipped->root,
              needs_slash ? "/" : "", skipped->path, skip_reason_text(skipped->reason));
    display_error(&line);
}

void run_console_print_skipped(const struct run_options *options,
                               const struct sandbox_result *result)
{
    /* The JSON result has the same list, so omit these lines in two cases. After an error of
     * mayfly's own, the JSON is the only report. With 2>&1, they would corrupt the JSON. */
    if (options->json && (sandbox_result_has_error(result) || outputs_are_one_file()))
        return;
    size_t more = sandbox_result_each_skipped(result, SKIPPED_SHOWN, print_skipped_path, NULL);
    if (more > 0)
        fprintf(stderr, "mayfly: skipped %zu more paths\n", more);
}

static void print_messages(const struct sandbox_result *result)
{
    bool has_error = sandbox_result_has_error(result);

    if (result->decision)
        print_decision(result->decision);
    print_denials(result);
    print_limit(result);
    if (has_error)
        display_error(&result->error);
    for (size_t i = 0; i < result->output_count; i++) {
        const struct error *error = &result->outputs[i].error;
        if (error->code && !(has_error && !strcmp(error->message, result->error.message)))
            display_error(error);
    }
}

void run_console_die_if_signalled(void)
{
    if (!fatal_signal)
        return;
    fflush(stdout);
    die_of_signal(0);
}

int run_console_report(const struct run_options *options, const struct sandbox_result *result)
{
    restore_terminal();
    if (!fatal_signal)
        run_console_print_skipped(options, result);
    if (options->json) {
        SCOPED_JSON json_object *document = sandbox_result_json(result);
        if (isatty(STDOUT_FILENO))
            display_json_indented(document);
        else
            puts(json_format(document, false, NULL));
    } else if (!fatal_signal) {
        print_messages(result);
    }
    run_console_die_if_signalled();
    return sandbox_result_exit_status(result);
}
