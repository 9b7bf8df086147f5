#include "vmm/server/options.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysinfo.h>

#include "vmm/base/fd.h"
#include "vmm/base/usage.h"
#include "vmm/server/node.h"

/* Leaves room for a sandbox's label in a name of 253 bytes. */
#define DOMAIN_MAX 189
#define COUNT_MAX 10000
#define BODY_MAX_MAX (1 * GIB)

struct setting {
    const char *name;
    const char *value; /* its placeholder in the help, which also selects its parser */
    void *target;
    const char *default_value; /* a value, or $VARIABLE */
    const char *help;
};

static int read_setting(const struct setting *setting, const char *text, struct error *err)
{
    uint64_t *number = setting->target;

    if (!setting->value) {
        *(bool *)setting->target = true;
        return 0;
    }
    if (!strcmp(setting->value, "N")) {
        *number =
            *text && !text[strspn(text, "0123456789")] ? strtoull(text, NULL, 10) : UINT64_MAX;
        return *number <= COUNT_MAX ? 0
                                    : fail(err, ERROR_BAD_USAGE,
                                           "'%s' is not a number from 0 to %d", text, COUNT_MAX);
    }
    const bool is_size = !strcmp(setting->value, "SIZE");
    if (!is_size && strcmp(setting->value, "TIME") != 0) {
        *(const char **)setting->target = text;
        return *text ? 0 : fail(err, ERROR_BAD_USAGE, "the value is empty");
    }
    if ((is_size ? units_parse_size(text, number, err)
                 : units_parse_duration(text, setting->target, err)) < 0)
        return -1;
    return *number ? 0 : fail(err, ERROR_BAD_USAGE, "it must be more than 0");
}

static void print_help(const struct setting *settings, size_t count)
{
    printf("Usage: mayfly serve [options]\n\n"
           "Serves the HTTP API and E2B's. SIGHUP reloads the keys and policies; SIGTERM drains.\n"
           "Keys come from 'mayfly key create', or one from $MAYFLY_API_KEY.\n");
    usage_begin_options();
    for (const struct setting *each = settings; each < settings + count; each++) {
        char text[128];

        if (!each->help)
            continue;
        snprintf(text, sizeof(text), each->default_value ? "%s (%s)" : "%s", each->help,
                 each->default_value);
        usage_print_option(0, each->name, each->value, text);
    }
    usage_print_title("Examples");
    usage_print_examples("# Make a key, and serve this machine\n"
                         "mayfly key create my-agent\n"
                         "mayfly serve --policy policy.json\n"
                         "# Serve other machines\n"
                         "mayfly serve --policy policy.json --listen 0.0.0.0:8443 \\\n"
                         "  --tls-cert cert.pem --tls-key key.pem\n");
}

static int read_arguments(const struct setting *settings, const struct option *known,
                          const char **given, int argc, char **argv, struct error *err)
{
    for (int found; (found = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        const int index = found == 'h' ? 0 : found - USAGE_FIRST_OPTION;

        if (index < 0)
            return usage_fail_getopt(found, known, argv, "serve", err);
        if (given[index])
            return fail(err, ERROR_BAD_USAGE, "--%s is given twice", settings[index].name);
        given[index] = optarg ? optarg : "";
    }
    return optind == argc ? 0
                          : fail(err, ERROR_BAD_USAGE, "unexpected argument '%s'", argv[optind]);
}

static const char *default_of(const struct setting *setting)
{
    if (!setting->default_value || *setting->default_value != '$')
        return setting->default_value;
    const char *value = getenv(setting->default_value + 1);
    return value && *value ? value : NULL;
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
    if (!options->memory)
        options->memory = usable_memory() / 4 * 3 / MIB * MIB;
    if (service.body_max > BODY_MAX_MAX)
        return fail(err, ERROR_BAD_USAGE, "--max-body is at most 1G");
    if (!options->tls_certificate != !options->tls_key)
        return fail(err, ERROR_BAD_USAGE, "TLS needs both --tls-cert and --tls-key");
    if (service.node && node_check_name(service.node, err) < 0)
        return fail_within(err, "--node");
    if (service.sandbox_domain && !is_domain(service.sandbox_domain))
        return fail(err, ERROR_BAD_USAGE,
                    "--sandbox-domain is a host name in lower case, and may have a port: at most "
                    "%d bytes, such as sandboxes.example.org:8443",
                    DOMAIN_MAX);
    return 0;
}

int serve_options_parse(struct serve_options *options, int argc, char **argv, struct error *err)
{
    /* clang-format off */
    const struct setting settings[] = {
        {"help", NULL, &options->help, NULL, NULL},
        {"listen", "ADDRESS", &options->listen, "127.0.0.1:8080", "HOST:PORT or unix:PATH"},
        {"policy", "FILE", &options->keys.policy_file, "$MAYFLY_POLICY",
         "for keys that have none of their own"},
        {"keys", "FILE", &options->keys.keys_file, "$MAYFLY_KEYS",
         "the keys, if not those in the state folder"},
        {"tls-cert", "FILE", &options->tls_certificate, NULL, "serve HTTPS, with this PEM chain"},
        {"tls-key", "FILE", &options->tls_key, NULL, "and this PEM key"},
        {"node", "NAME", &service.node, NULL, "begin ids with this, for a cluster's proxy"},
        {"sandbox-domain", "DOMAIN", &service.sandbox_domain, NULL,
         "under which that proxy answers for E2B's host names"},
        {"engine", "NAME", &service.engine, "$MAYFLY_ENGINE", "as for 'mayfly run'"},
        {"connect", "URI", &options->connect, NULL, "as for 'mayfly run'"},
        {"expose-emulation", NULL, &options->expose_emulation, NULL,
         "serve other machines even where guests are emulated"},
        {"allow-weak-jail", NULL, &service.allow_weak_jail, NULL, "as for 'mayfly run'"},
        {"audit", "FILE", &service.audit_file, "$MAYFLY_AUDIT", "one audit log for every key"},
        {"audit-key", "FILE", &service.audit_key_file, "$MAYFLY_AUDIT_KEY_FILE",
         "a key for the log's chain"},
        {"pool", "N", &options->pool, "4", "VMs kept ready, of each image and size in use"},
        {"max-memory", "SIZE", &options->memory, NULL,
         "for all running VMs (three quarters of the host's)"},
        {"queue", "N", &options->queue, "256", "requests that may wait for memory"},
        {"queue-timeout", "TIME", &options->queue_timeout, "5m", "how long they may wait"},
        {"max-body", "SIZE", &service.body_max, "64M", "of a request, and of a run's files back"},
        {"client-timeout", "TIME", &options->client_timeout, "30s", "for a silent client"},
        {"retention", "TIME", &service.retention, "1h", "of results and idempotency keys"},
        {"max-stored", "SIZE", &service.stored_max, "256M", "of each key's stored results"},
        {"drain-timeout", "TIME", &options->drain_timeout, "1m", "for running work, on SIGTERM"},
    };
    /* clang-format on */
    struct option known[ARRAY_LEN(settings) + 1] = {0};
    const char *given[ARRAY_LEN(settings)] = {0};
    bool names_engine = false;

    for (size_t i = 0; i < ARRAY_LEN(settings); i++)
        known[i] = (struct option){settings[i].name, settings[i].value != NULL, NULL,
                                   USAGE_FIRST_OPTION + (int)i};
    if (read_arguments(settings, known, given, argc, argv, err) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(settings); i++) {
        const char *text = given[i] ? given[i] : default_of(&settings[i]);
        if (text && read_setting(&settings[i], text, err) < 0)
            return fail_within(err, "--%s", settings[i].name);
        names_engine |= given[i] && settings[i].target == &service.engine;
    }
    /* --connect wins over $MAYFLY_ENGINE. */
    if (options->connect && !names_engine)
        service.engine = NULL;
    if (options->connect && engine_connect(options->connect, &service.engine, err) < 0)
        return -1;
    if (options->help)
        print_help(settings, ARRAY_LEN(settings));
    return finish_options(options, err);
}
