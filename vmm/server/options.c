#include "vmm/server/options.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysinfo.h>

#include "vmm/base/fd.h"
#include "vmm/base/options.h"
#include "vmm/server/node.h"

/* Leaves room for a sandbox's label in a name of 253 bytes. */
#define DOMAIN_MAX 189
#define DEFAULT_LISTEN "127.0.0.1:8080"
#define COUNT_MAX 10000
#define OVERCOMMIT_MAX 1000
#define BODY_MAX_MAX (1 * GIB)

static int read_count(void *count, const char *value, struct error *err)
{
    return option_parse_number(value, 0, COUNT_MAX, count, err);
}

static int read_on_stop(void *target, const char *value, struct error *err)
{
    static const char *const words[] = {"keep", "pause", "kill"};

    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        if (!strcasecmp(value, words[i])) {
            *(enum on_stop *)target = (enum on_stop)i;
            return 0;
        }
    }
    return fail(err, ERROR_BAD_USAGE, "'%.80s' is not keep, pause or kill", value);
}

static int read_overcommit(void *times, const char *value, struct error *err)
{
    return option_parse_number(value, 1, OVERCOMMIT_MAX, times, err);
}

static uint64_t lower_by_file(uint64_t size, const char *path)
{
    char text[32] = "";

    fd_read_text(AT_FDCWD, path, text, sizeof(text));
    const uint64_t limit = strtoull(text, NULL, 10);
    return limit ? MIN(size, limit) : size;
}

/* The host's memory, or less in a container or a service with a limit. */
static uint64_t usable_memory(void)
{
    struct sysinfo host = {0};
    char groups[4096] = "";
    char path[PATH_MAX + 64];

    sysinfo(&host);
    uint64_t size = lower_by_file((uint64_t)host.totalram * host.mem_unit,
                                  "/sys/fs/cgroup/memory/memory.limit_in_bytes");
    fd_read_text(AT_FDCWD, "/proc/self/cgroup", groups, sizeof(groups));
    char *group = strstr(groups, "0::/");
    for (char *end = group ? strchrnul(group, '\n') : NULL; end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof(path), "/sys/fs/cgroup%s/memory.max", group + strlen("0::"));
        size = lower_by_file(size, path);
    }
    return size;
}

static bool is_domain(const char *text)
{
    const char *rest = text + strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789-.");
    const size_t digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;

    return rest > text && !rest[digits ? 1 + digits : 0] && strlen(text) <= DOMAIN_MAX;
}

static int finish_options(struct serve_options *options, struct error *err)
{
    if (!options->listen && !options->is_private)
        options->listen = DEFAULT_LISTEN;
    if (options->is_private && service.node)
        return fail(err, ERROR_BAD_USAGE, "a server cannot be both --private and a --node");
    if (!options->memory)
        options->memory = usable_memory() / 4 * 3 / MIB * MIB;
    if (service.body_max > BODY_MAX_MAX)
        return fail(err, ERROR_BAD_USAGE, "--max-body is at most 1G");
    if (!options->tls_certificate != !options->tls_key)
        return fail(err, ERROR_BAD_USAGE, "TLS needs both --tls-cert and --tls-key");
    service.has_tls = options->tls_key;
    if (service.node && node_check_name(service.node, err) < 0)
        return fail_within(err, "--node");
    if (service.sandbox_domain && !is_domain(service.sandbox_domain))
        return fail(err, ERROR_BAD_USAGE,
                    "--sandbox-domain is a host name in lower case, and may have a port: at most "
                    "%d bytes, such as sandboxes.example.org:8443",
                    DOMAIN_MAX);
    return 0;
}

int serve_options_parse(struct serve_options *options, char **argv, struct error *err)
{
    const struct option_row table[] = {
        {"--listen ADDRESS", option_once, &options->listen,
         "HOST:PORT or unix:PATH (" DEFAULT_LISTEN ")", NULL},
        {"--private", option_flag, &options->is_private,
         "serve only the parent program, and end with it", NULL},
        {"--policy FILE", option_once, &options->keys.policy_file,
         "for keys that have none of their own", "$MAYFLY_POLICY"},
        {"--keys FILE", option_once, &options->keys.keys_file,
         "the keys, if not those in the state folder", "$MAYFLY_KEYS"},
        {"--tls-cert FILE", option_once, &options->tls_certificate,
         "serve HTTPS, with this PEM chain", NULL},
        {"--tls-key FILE", option_once, &options->tls_key, "and this PEM key", NULL},
        {"--node NAME", option_once, &service.node, "begin ids with this, for a cluster's proxy",
         NULL},
        {"--sandbox-domain DOMAIN", option_once, &service.sandbox_domain,
         "of sandboxes' host names (on loopback, mayfly.localhost:PORT)", NULL},
        {"--engine NAME", option_once, &service.engine, "as for 'mayfly run' ($MAYFLY_ENGINE)",
         NULL},
        {"--connect URI", option_once, &options->connect, "as for 'mayfly run'", NULL},
        {"--expose-emulation", option_flag, &options->expose_emulation,
         "serve other machines even where guests are emulated", NULL},
        {"--allow-weak-jail", option_flag, &service.allow_weak_jail, "as for 'mayfly run'", NULL},
        {"--audit FILE", option_once, &service.audit_file, "one audit log for every key",
         "$MAYFLY_AUDIT"},
        {"--audit-key FILE", option_once, &service.audit_key_file, "a key for the log's chain",
         "$MAYFLY_AUDIT_KEY_FILE"},
        {"--pool N", read_count, &options->pool, "VMs kept ready, of each image and size in use",
         "4"},
        {"--max-memory SIZE", option_size, &options->memory,
         "that VMs may use in all (three quarters of the host's)", NULL},
        {"--overcommit N", read_overcommit, &options->overcommit,
         "their sizes may add up to N times that", "4"},
        {"--memory-floor SIZE", option_size, &options->memory_floor,
         "the least that an idle VM counts as using", "32M"},
        {"--cgroup FOLDER", option_once, &options->cgroup,
         "the cgroup to put sandboxes below; or auto, or none", "$MAYFLY_CGROUP"},
        {"--max-disk-rate SIZE", option_size, &options->disk_rate,
         "that each sandbox may read, and write, in a second", NULL},
        {"--queue N", read_count, &options->queue, "requests that may wait for memory", "256"},
        {"--queue-timeout TIME", option_duration, &options->queue_timeout, "how long they may wait",
         "5m"},
        {"--max-connections N", read_count, &options->connections,
         "that keys may hold (8192, if there are the descriptors)", NULL},
        {"--audit-rate SIZE", option_size, &options->audit_rate,
         "that requests may add to the audit log in a minute", "64M"},
        {"--max-body SIZE", option_size, &service.body_max,
         "of a request, and of a run's files back", "64M"},
        {"--client-timeout TIME", option_duration, &options->client_timeout, "for a silent client",
         "30s"},
        {"--retention TIME", option_duration, &service.retention, "of results and idempotency keys",
         "1h"},
        {"--max-stored SIZE", option_size, &service.stored_max, "of each key's stored results",
         "256M"},
        {"--drain-timeout TIME", option_duration, &options->drain_timeout,
         "for running work, on SIGTERM", "1m"},
        {"--on-stop WORD", read_on_stop, &service.on_stop,
         "what SIGTERM does to sandboxes: keep, pause or kill", "keep"},
        {0},
    };
    const struct command command = {
        .name = "serve",
        .description =
            "Serves the HTTP API and E2B's. SIGHUP reloads the keys and policies; SIGTERM drains.\n"
            "Keys come from 'mayfly key create', or one from $MAYFLY_API_KEY.\n",
        .examples = "# Make a key, and serve this machine\n"
                    "mayfly key create my-agent\n"
                    "mayfly serve --policy policy.json\n"
                    "# Serve other machines\n"
                    "mayfly serve --policy policy.json --listen 0.0.0.0:8443 \\\n"
                    "  --tls-cert cert.pem --tls-key key.pem\n",
        .options = table,
    };
    struct arguments arguments;

    if (options_parse(&command, argv, &arguments, err) < 0)
        return -1;
    options->help = arguments.help;
    /* --connect wins over $MAYFLY_ENGINE. */
    if (options->connect && engine_connect(options->connect, &service.engine, err) < 0)
        return -1;
    if (!service.engine)
        service.engine = option_from_environment("MAYFLY_ENGINE");
    return options->help ? 0 : finish_options(options, err);
}
