/*
 * The probe: the program that `mayfly verify` runs in its guests. It is static, so it runs on any
 * image. Each line of its input is a JSON object of requests. It prints one line in reply, with an
 * answer to each.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/unicode.h"
#include "vmm/verify/probe/requests.h"

#define ANSWER_MAX (16 * MIB)

json_object *probe_outcome(bool done)
{
    const char *why = done ? NULL : strerror(errno);
    json_object *outcome = json_new_object();

    if (why)
        json_set_text(outcome, "error", why);
    return outcome;
}

/* Passes the requests to a new copy of this program, which runs in its own session. */
static json_object *probe_request_subprocess(json_object *requests)
{
    SCOPED_FD int input = memfd_create("orders", MFD_CLOEXEC);
    SCOPED_FD int output = memfd_create("answers", MFD_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};
    struct error err;
    size_t size;
    const char *line = json_format(requests, false, &size);
    const int fds[] = {input, output, STDERR_FILENO};
    const struct child_spec spec = {.program = "/proc/self/exe",
                                    .argv = (const char *const[]){"subprocess", NULL},
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds),
                                    .outlives_parent = true};
    struct child child;

    if (output < 0 || fd_write_at(input, line, size, 0) < 0 ||
        child_spawn(&spec, &child, &err) < 0 || child_wait(&child, NO_DEADLINE) < 0 ||
        lseek(output, 0, SEEK_SET) < 0 ||
        buffer_read_fd(&text, output, "the answers", ANSWER_MAX, &err) < 0)
        return probe_outcome(false);
    return json_parse_object(text.data, text.size, &err);
}

static int exit_code;

/* Sets the code with which the probe exits at the end of its input. */
static json_object *probe_request_exit(json_object *code)
{
    exit_code = json_object_get_int(code);
    return probe_outcome(true);
}

static const struct {
    const char *name;
    probe_request_function *handle;
} requests[] = {
    {"inventory", probe_request_inventory}, {"machine", probe_request_machine},
    {"read", probe_request_read},           {"copy", probe_request_copy},
    {"rewrite", probe_request_rewrite},     {"plant", probe_request_plant},
    {"search", probe_request_search},       {"dial", probe_request_dial},
    {"fetch", probe_request_fetch},         {"hog", probe_request_hog},
    {"fill", probe_request_fill},           {"flood", probe_request_flood},
    {"outlast", probe_request_outlast},     {"subprocess", probe_request_subprocess},
    {"note", probe_request_note},           {"link", probe_request_link},
    {"exit", probe_request_exit},           {"store", probe_request_store},
    {"resolve", probe_request_resolve},     {"hold", probe_request_hold},
    {"held", probe_request_held},           {"serve", probe_request_serve},
    {"heard", probe_request_heard},
};

static int answer_line(const char *line, size_t size, struct error *err)
{
    SCOPED_JSON json_object *given = json_parse_object(line, size, err);
    SCOPED_JSON json_object *answers = json_new_object();
    SCOPED_BUFFER struct buffer text = {0};

    if (!given)
        return -1;
    json_object_object_foreach (given, name, argument) {
        for (size_t i = 0; i < ARRAY_LEN(requests); i++) {
            if (!strcmp(name, requests[i].name))
                json_set(answers, name, requests[i].handle(argument));
        }
    }
    const char *written = json_format(answers, false, &size);
    unicode_append_valid(&text, written, size);
    return puts(text.data) < 0 || fflush(stdout) != 0 ? fail_errno(err, "cannot answer") : 0;
}

/* The probe fills disks and writes to devices, so it must run only in a throwaway guest. */
static bool is_in_guest(void)
{
    struct utsname kernel;
    char command_line[4096];

    return uname(&kernel) == 0 && strstr(kernel.release, "-mayfly") &&
           fd_read_text(AT_FDCWD, "/proc/cmdline", command_line, sizeof(command_line)) > 0 &&
           strstr(command_line, "mayfly.guest=1");
}

int main(void)
{
    SCOPED_FREE char *line = NULL;
    size_t capacity = 0;
    struct error err;
    int status =
        is_in_guest() ? 0 : fail(&err, ERROR_BAD_USAGE, "it runs only inside a mayfly guest");

    signal(SIGPIPE, SIG_IGN);
    for (ssize_t size; status == 0 && (size = getline(&line, &capacity, stdin)) > 0;)
        status = answer_line(line, (size_t)size, &err);
    if (status < 0)
        fprintf(stderr, "verify-probe: %s\n", err.message);
    return status < 0 ? 1 : exit_code;
}
