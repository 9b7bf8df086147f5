/* mayfly-serve: what `mayfly serve` runs. */
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/pasted.h"
#include "vmm/jail/jail.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/run.h"
#include "vmm/server/api/native/run_store.h"
#include "vmm/server/audit_logs.h"
#include "vmm/server/capacity.h"
#include "vmm/server/cgroups.h"
#include "vmm/server/confine.h"
#include "vmm/server/connections.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/keys.h"
#include "vmm/server/keys_watch.h"
#include "vmm/server/listener.h"
#include "vmm/server/log.h"
#include "vmm/server/options.h"
#include "vmm/server/pool.h"
#include "vmm/server/ports/ports.h"
#include "vmm/server/priming.h"
#include "vmm/server/private.h"
#include "vmm/server/server.h"
#include "vmm/server/sessions.h"
#include "vmm/server/usage.h"

#define PEM_MAX (1 * MIB)
#define TICK (1 * SECOND)
#define DRAIN_TICK (20 * MILLISECOND)
/* How long stopped sandboxes get to write their audit records and answer their clients. */
#define STOP_GRACE_TIME (10 * SECOND)
/* How long a drain waits for the streams of sessions that will outlive it. Quick commands finish.
 */
#define STREAM_GRACE_TIME (2 * SECOND)

const struct front *const fronts[] = {&front_native, &front_e2b, &front_ports, NULL};

static sigset_t signals;

/* Call before any thread exists, so that all threads inherit the signal mask. */
static void configure_process(void)
{
    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    /* Requests and results can be large, so freed memory must not linger. */
    mallopt(M_ARENA_MAX, 2);
    mallopt(M_MMAP_THRESHOLD, 1 * MIB);
    mallopt(M_TRIM_THRESHOLD, 4 * MIB);
}

/* Removes MAYFLY_API_KEY from the environment, which hooks and helper programs inherit. */
static int load_keys(struct key_sources *sources, struct error *err)
{
    static char default_path[PATH_MAX];
    char *env_key = getenv("MAYFLY_API_KEY");
    size_t size = env_key ? strlen(env_key) : 0;
    const char *trimmed = pasted_trim(env_key, &size);

    if (env_key && size > 0) {
        sources->env_key = sha256_of(trimmed, size);
        explicit_bzero(env_key, strlen(env_key));
        unsetenv("MAYFLY_API_KEY");
    } else if (!sources->keys_file && !*sources->private_key.hex &&
               keys_default_path(default_path, err) == 0 && !access(default_path, F_OK)) {
        sources->keys_file = default_path;
    }
    keys_watch_begin(sources);
    if (tenants_load(sources, err) < 0)
        return -1;
    SCOPED_TENANT struct tenant *first = tenants_at(0);
    return first ? 0
                 : fail(err, ERROR_BAD_USAGE,
                        "there is no API key: run 'mayfly key create NAME', or set MAYFLY_API_KEY");
}

/* "auto" is kept only where a request may have either engine. */
static int choose_engine(const struct serve_options *options, const struct listener *listener,
                         struct error *err)
{
    const bool may_emulate = listener_is_local(listener) || options->expose_emulation;
    struct engine_choice choice;

    service.engine = service.engine ? service.engine : "auto";
    if (engine_choose(service.engine, &choice, err) < 0)
        return -1;
    if (engine_is_emulated(choice.engine) && !may_emulate)
        return fail(err, ERROR_BAD_USAGE,
                    "%s is not a loopback address, and the %s engine emulates, so QEMU's "
                    "confinement is the only boundary: --expose-emulation accepts that",
                    options->listen, engine_name(choice.engine));
    if (choice.fell_back || !may_emulate)
        service.engine = engine_name(choice.engine);
    return 0;
}

static void log_pool_failure(const struct error *err)
{
    log_failure("pool_failed", err);
}

static int start_serving(const struct serve_options *options, struct listener *listener,
                         struct error *err)
{
    static struct buffer certificate;
    static struct buffer key;
    char address[256];

    if (options->tls_key &&
        (buffer_read_file(&certificate, options->tls_certificate, PEM_MAX, err) < 0 ||
         buffer_read_file(&key, options->tls_key, PEM_MAX, err) < 0))
        return -1;
    if (cgroups_begin(options->cgroup, options->disk_rate, err) < 0 || usage_open(err) < 0)
        return -1;
    host_memory_configure(options->memory, options->overcommit, options->memory_floor);
    capacity_configure(options->queue, options->queue_timeout, service.stored_max);
    exchange_configure(service.body_max);
    share_configure(RESOURCE_AUDIT, options->audit_rate);
    share_configure(RESOURCE_LOG, LOG_REQUESTS_PER_MINUTE);
    front_tick();
    const struct server_settings settings = {listener_open(listener, err), options->client_timeout,
                                             options->connections, certificate.data, key.data};
    /* No thread may start before this. */
    const int layers = settings.listener < 0 ? -1 : server_confine(&options->keys, listener, err);
    if (layers < 0 || (options->pool && !(service.pool = pool_create((unsigned)options->pool,
                                                                     log_pool_failure, err))))
        return -1;
    ports_choose_domain(listener);
    if (sessions_begin(&options->keys, options->listen, err) < 0 || audit_logs_watch(err) < 0 ||
        runs_begin(err) < 0 || usage_start(err) < 0 || cgroups_start(err) < 0 ||
        server_start(&settings, err) < 0)
        return -1;
    priming_refresh();

    json_object *details = json_new_object();
    listener_describe(listener, address, sizeof(address));
    json_set_text(details, "address", address);
    if (service.node)
        json_set_text(details, "node", service.node);
    json_set_flag(details, "tls", options->tls_key);
    json_set_flag(details, "landlock", layers & JAIL_LANDLOCK);
    json_set_text(details, "engine", service.engine);
    json_set_text(details, "max_memory", units_format_size(options->memory).text);
    cgroups_describe(details);
    log_event("listening", details);
    return 0;
}

/* Does the periodic work, then waits up to `span` for a signal. Returns false on one to stop. */
static bool tick_and_wait(const struct serve_options *options, int64_t span)
{
    const struct timespec timeout = {span / SECOND, span % SECOND};

    connections_sweep();
    /* First, so that the fronts end the work of a revoked key in this same round. */
    keys_watch_poll(&options->keys);
    front_tick();
    sessions_tick();
    for (const struct front *const *front = fronts; *front; front++) {
        if ((*front)->tick)
            (*front)->tick();
    }
    const int received = sigtimedwait(&signals, NULL, &timeout);
    if (received == SIGHUP)
        keys_watch_reload();
    return received != SIGINT && received != SIGTERM;
}

static void await_idle(const struct serve_options *options, int64_t span, int64_t cut_streams_at)
{
    const int64_t deadline = clock_now() + span;
    size_t busy;

    do {
        const size_t cut = clock_now() < cut_streams_at ? 0 : sessions_stream_count();
        const size_t requests = exchange_count();

        busy = requests - MIN(cut, requests) + sessions_busy() +
               (service.pool ? pool_busy(service.pool) : 0);
        for (const struct front *const *front = fronts; *front; front++)
            busy += (*front)->busy ? (*front)->busy() : 0;
    } while (busy > 0 && clock_now() < deadline && tick_and_wait(options, DRAIN_TICK));
}

/* The port stays open, so that results can be fetched. Another signal cuts each wait short. */
static void drain(const struct serve_options *options)
{
    const int64_t cut_streams_at =
        service.on_stop == ON_STOP_KILL ? NO_DEADLINE : clock_now() + STREAM_GRACE_TIME;
    const int64_t session_time = service.on_stop == ON_STOP_KEEP ? 0 : options->drain_timeout;

    capacity_drain();
    runs_drain();
    log_event("draining", NULL);
    await_idle(options, options->drain_timeout, cut_streams_at);
    if (service.pool)
        pool_close(service.pool);
    sessions_stop();
    for (const struct front *const *front = fronts; *front; front++) {
        if ((*front)->stop)
            (*front)->stop();
    }
    await_idle(options, session_time + STOP_GRACE_TIME, cut_streams_at);
    cgroups_remove_empty();
    log_event("stopped", NULL);
}

static int serve(struct serve_options *options, char **argv, struct error *err)
{
    struct listener listener;

    if (serve_options_parse(options, argv, err) < 0)
        return -1;
    if (options->help)
        return fflush(stdout);
    configure_process();
    if ((options->is_private && private_configure(options, err) < 0) ||
        load_keys(&options->keys, err) < 0 ||
        (options->is_private && private_start_watchdog(options, run_store_delete, err) < 0) ||
        listener_parse(&listener, options->listen, err) < 0 ||
        choose_engine(options, &listener, err) < 0 || start_serving(options, &listener, err) < 0)
        return -1;
    if (options->is_private)
        private_report_ready(&listener);
    while (tick_and_wait(options, TICK)) {
        if (server_check_spawner(err) < 0)
            return -1;
    }
    drain(options);
    listener_remove(&listener);
    return 0;
}

int main(int argc, char **argv)
{
    struct serve_options options = {0};
    struct error err = {0};

    (void)argc;
    const int status = serve(&options, argv, &err);
    if (status < 0 && options.is_private)
        private_report_failure(&err);
    if (status < 0)
        fprintf(stderr, "mayfly: %s\n", err.message);
    /* Skip exit handlers, since remaining threads may still use the libraries. */
    _exit(status < 0 ? EXIT_MAYFLY : 0);
}
