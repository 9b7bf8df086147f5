#include "tests/unit/simulation/fixture.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/audit/verify.h"
#include "vmm/base/document.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/engine/internal.h"

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

struct fixture fixture;
static char home[] = "/tmp/mayfly-unit-XXXXXX";
static char log_path[sizeof(home) + sizeof("/audit.jsonl")];
static struct error err;

/* The descriptors that the tasks start with. */
static int lifeline;
static int launcher;
static int recorder_folder;
static int recorder_socket;
/* What the next supervisor finds in its snapshot, or NULL. */
static json_object *saved_state;

static int remove_below_home(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info;
    (void)kind;
    return walk->level > 0 ? remove(path) : 0;
}

static void empty_home(void)
{
    check(nftw(home, remove_below_home, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

static void remove_home(void)
{
    empty_home();
    rmdir(home);
}

const char *fixture_reset_home(void)
{
    if (!*log_path) {
        check(mkdtemp(home) && setenv("MAYFLY_HOME", home, 1) == 0 && atexit(remove_home) == 0);
        snprintf(log_path, sizeof(log_path), "%s/audit.jsonl", home);
    }
    empty_home();
    return home;
}

json_object *fixture_json(const char *text)
{
    SCOPED_FREE char *copy = text_copy(text);

    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_object *value = json_parse_object(copy, strlen(copy), &err);
    check(value);
    return value;
}

json_object *fixture_spec(bool is_session)
{
    json_object *spec = fixture_json(
        "{'version':1,'id':'" FIXTURE_ID "','context':{'id':'" FIXTURE_ID "'},'audit':{},"
        "'vm':{'engine':'kvm','cpus':1,'can_save':true},'snapshots':{}}");

    json_set_text(spec_part(spec, "audit"), "path", log_path);
    json_set_int(spec_part(spec, "vm"), "memory", FIXTURE_MEMORY);
    json_set_int(spec_part(spec, "vm"), "disk", FIXTURE_DISK);
    json_set_flag(spec, "session", is_session);
    json_set_int(spec, "expires_in", 86400 * SECOND);
    return spec;
}

json_object *fixture_read_log(void)
{
    SCOPED_JSON json_object *torn = json_new_array();
    SCOPED_BUFFER struct buffer text = {0};
    struct audit_verification found = {.torn = torn};
    json_object *records = json_new_array();

    if (buffer_read_file(&text, log_path, SIZE_MAX / 2, &err) < 0 || text.size == 0)
        return records;
    check(audit_verify(&(struct audit_settings){.path = log_path}, &found, &err) == 0);
    for (size_t at = 0, size; at < text.size; at += size + 1) {
        json_object *record;
        size = strcspn(text.data + at, "\n");
        check(document_parse(text.data + at, size, &record, &err) == 0);
        json_append(records, record);
    }
    check(found.records == json_length(records) && json_length(torn) == 0);
    return records;
}

/* Returns one end. */
static int make_pair(int type, int *other)
{
    int ends[2];

    check(socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends) == 0);
    *other = ends[1];
    return ends[0];
}

static int start_monitor(const struct vm_spec *spec, struct vm *vm, struct error *failure)
{
    (void)spec;
    (void)failure;
    vm->monitor.control = make_pair(SOCK_SEQPACKET, &fixture.monitor);
    vm->start_kind = "snapshot";
    return 0;
}

WRAP(struct vm *, vm_start, const struct engine *engine, const struct vm_spec *spec,
     struct error *failure)
{
    static const struct engine simulated = {"simulated", .can_save = true, .start = start_monitor};

    (void)engine;
    if (saved_state)
        buffer_printf(&fixture.supervisor.save.state, "%s", json_format(saved_state, false, NULL));
    json_release(&saved_state);
    return __real_vm_start(&simulated, spec, failure);
}

static void be_recorder(void)
{
    SCOPED_FD int folder = recorder_folder;

    recorder_serve(fixture.supervisor.spec, folder, recorder_socket, -1, (struct late_egress){0});
}

WRAP(int, recorder_start, struct recorder *recorder, json_object *spec, int folder,
     struct error *failure)
{
    (void)spec;
    (void)failure;
    recorder->link = LINK_OVER(make_pair(SOCK_STREAM, &recorder_socket), AUDIT_LINE_MAX);
    recorder->saves = make_pair(SOCK_SEQPACKET, &fixture.saves);
    recorder_folder = dup(folder);
    scheduler_start(be_recorder);
    return 0;
}

WRAP(int, paths_open_shipped, const char *name, struct error *failure)
{
    const int file = memfd_create(name, MFD_CLOEXEC);

    (void)failure;
    check(fd_write_all(file, "pass", 4) == 0);
    return file;
}

/* These two would act on the whole test program. */
WRAP(int, jail_confine_self, struct error *failure)
{
    (void)failure;
    return 0;
}

WRAP(int, chdir, const char *path)
{
    (void)path;
    return 0;
}

static void be_supervisor(void)
{
    struct supervisor *s = &fixture.supervisor;

    supervisor_serve(s, lifeline, launcher);
    fixture.ended = true;
    /* What the exit of its process would close. */
    for (struct connection *c = s->connections; c; c = c->next)
        link_close(&c->link);
    link_close(&s->lifeline);
    link_close(&s->guest.control);
    link_close(&s->save.writer);
    fd_close(&s->save.stream);
    fd_close(&s->save.image);
    fd_close(&s->launcher);
    fd_close(&s->listener);
    fd_close(&s->lock);
    fd_close(&s->signals);
    fd_close(&s->metering.file);
    if (s->is_session)
        for (size_t i = 0; i < INTERPRETER_PROGRAM_COUNT; i++)
            fd_close(&s->interpreter.sources[i]);
}

static void send_sandbox(json_object *spec)
{
    SCOPED_MESSAGE_FDS struct message_fds image = {{open("/dev/null", O_RDONLY | O_CLOEXEC)}, 1};
    struct message_fds fds = {0};
    json_object *request = json_new_object();

    json_set(request, "vm", json_copy(spec_part(spec, "vm")));
    check(supervisor_send(&fixture.handle, "boot", request, &image, &err) == 0);
    if (json_get_flag(spec, "session")) {
        check(store_create(&fixture.entry, spec, NULL, &err) == 0);
        fds = (struct message_fds){{fixture.entry.folder, fixture.entry.lock}, 2};
    }
    request = json_new_object();
    json_set(request, "spec", spec);
    check(supervisor_send(&fixture.handle, "open", request, &fds, &err) == 0);
    fd_close(&fixture.entry.lock);
}

bool fixture_open(json_object *spec, json_object *saved)
{
    const struct guest_usage boast = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    struct supervisor_handle *handle = &fixture.handle;

    fixture = (struct fixture){.handle = SUPERVISOR_NONE, .entry = SANDBOX_ENTRY_NONE, .saves = -1};
    handle->lifeline = LINK_OVER(make_pair(SOCK_STREAM, &lifeline), CONTROL_FRAME_MAX);
    handle->launcher = make_pair(SOCK_SEQPACKET, &launcher);
    fixture.agent.fd = -1;
    saved_state = saved;
    scheduler_start(be_supervisor);
    send_sandbox(spec);
    SCOPED_JSON json_object *opened = control_answer(&handle->lifeline, &err);
    check(opened);
    if (control_error_read(spec_part(opened, "error"), &fixture.refusal))
        return false;
    fixture_reconnect();
    fixture.client = (struct sandbox_client){-1, handle->launcher, .cancel = -1};
    if (!fixture.supervisor.is_session)
        return true;

    check(fixture_next(&fixture.agent).type == FRAME_USAGE);
    fixture_say(&fixture.agent, FRAME_USAGE, 0, &boast, sizeof(boast));
    check(supervisor_send(handle, "detach", NULL, NULL, &err) == 0);
    SCOPED_JSON json_object *detached = control_answer(&handle->lifeline, &err);
    fixture.client = CLIENT_OF(&fixture.entry, -1);
    return detached && !json_get_text(detached, "reason");
}

/* Frees only what the supervisor still points to, so that all else shows as a leak. */
static void free_supervisor(struct supervisor *s)
{
    for (struct connection *c; (c = s->connections); free(c))
        s->connections = c->next;
    while (s->commands)
        command_remove(s, s->commands);
    for (struct output_chunk *chunk = TAILQ_FIRST(&s->log.chunks), *next; chunk; chunk = next) {
        next = TAILQ_NEXT(chunk, link);
        free(chunk->data);
        free(chunk);
    }
    for (size_t i = 0; i < CONTROL_CONTEXTS_MAX; i++)
        free(s->interpreter.contexts[i].workdir);
    json_release(&s->save.request);
    buffer_free(&s->save.state);
    json_release(&s->save.saved);
    json_release(&s->opening);
    json_release(&s->own_env);
    json_release(&s->env);
    json_release(&s->kill);
    free(TAKE(s->waits));
    free(TAKE(s->results));
}

void fixture_close(void)
{
    sigset_t none;

    if (fixture.supervisor.detached && !fixture.supervisor.reason)
        check(client_do(&fixture.client, "kill", fixture_json("{'reason':'killed'}"), &err) == 0);
    link_close(&fixture.handle.lifeline);
    fd_close(&fixture.handle.launcher);
    scheduler_run(0);
    if (scheduler_has_tasks())
        scheduler_run(10 * SECOND);
    check(!scheduler_has_tasks());
    free_supervisor(&fixture.supervisor);
    store_close(&fixture.entry);
    link_close(&fixture.agent);
    fd_close(&fixture.monitor);
    fd_close(&fixture.saves);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

struct link fixture_accept(void)
{
    struct monitor_request request;

    scheduler_run(0);
    for (;;) {
        SCOPED_MESSAGE_FDS struct message_fds fds = {0};
        if (message_receive(fixture.monitor, &request, sizeof(request), &fds, MSG_DONTWAIT) <= 0)
            return LINK_OVER(-1, 0);
        if (request.type == MONITOR_CONNECT)
            return LINK_OVER(fd_take(&fds.fds[0]), FRAME_REQUEST_MAX);
    }
}

void fixture_reconnect(void)
{
    link_close(&fixture.agent);
    fixture.agent = fixture_accept();
    if (fixture.agent.fd < 0)
        return;
    check(fixture_next(&fixture.agent).type == FRAME_HELLO);
    fixture_say(&fixture.agent, FRAME_WELCOME, 0, &(uint32_t){PROTOCOL_VERSION}, sizeof(uint32_t));
}

struct link fixture_accept_writer(void)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char byte;

    scheduler_run(0);
    if (message_receive(fixture.saves, &byte, 1, &fds, MSG_DONTWAIT) <= 0)
        return LINK_OVER(-1, 0);
    return LINK_OVER(fd_take(&fds.fds[1]), CONTROL_FRAME_MAX);
}

struct link fixture_dial(const char *op, const char *request)
{
    struct link link;

    check(client_dial(&fixture.client, &link, op, fixture_json(request), &err) == 0);
    fixture_flush(&link);
    return link;
}

void fixture_flush(struct link *link)
{
    size_t before;

    do {
        before = fifo_size(&link->out);
        control_send_queued(link);
        scheduler_run(0);
    } while (fifo_size(&link->out) > 0 && fifo_size(&link->out) < before);
}

void fixture_say(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size)
{
    link_put(link, type, id, data, size);
    fixture_flush(link);
}

struct frame fixture_next(struct link *link)
{
    struct frame frame = {0};
    int found;

    while ((found = link_next(link, &frame, &err)) == 0) {
        const size_t before = fifo_size(&link->in);
        scheduler_run(0);
        if (link_read(link, &err) < 0 || fifo_size(&link->in) == before)
            break;
    }
    check(found >= 0);
    return frame;
}

struct frame fixture_find(struct link *link, uint32_t type)
{
    struct frame frame;

    do
        frame = fixture_next(link);
    while (frame.type && frame.type != type);
    return frame;
}

uint32_t fixture_confirm_start(void)
{
    const uint32_t process = fixture_find(&fixture.agent, FRAME_START).id;

    check(process);
    fixture_say(&fixture.agent, FRAME_STARTED, process, &(uint32_t){FIXTURE_PID}, sizeof(uint32_t));
    return process;
}
