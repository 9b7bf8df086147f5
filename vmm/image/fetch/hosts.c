#include "vmm/image/fetch/hosts.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/document.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/base/pathname.h"
#include "vmm/image/fetch/toml.h"
#include "vmm/image/reference.h"

#define FILE_SIZE_MAX MIB

char *user_config_path(const char *name)
{
    const char *named = getenv("XDG_CONFIG_HOME");
    const char *home = getenv("HOME");

    if (named && *named)
        return text_format("%s/%s", named, name);
    return home && *home ? text_format("%s/.config/%s", home, name) : NULL;
}

void hosts_name(const char *host, size_t length, bool tls, char name[HOST_NAME_SIZE])
{
    const char *port = tls ? ":443" : ":80";

    if (length > strlen(port) && !strncmp(host + length - strlen(port), port, strlen(port)))
        length -= strlen(port);
    if (image_registry_is_hub(host, length))
        snprintf(name, HOST_NAME_SIZE, DOCKER_HUB);
    else
        snprintf(name, HOST_NAME_SIZE, "%.*s", (int)length, host);
    for (; *name; name++)
        *name = (char)tolower((unsigned char)*name);
}

void hosts_free(struct hosts *hosts)
{
    for (size_t i = 0; i < hosts->count; i++) {
        free(hosts->items[i].root);
        buffer_free(&hosts->items[i].ca);
    }
    hosts->count = 0;
}

/* A URL with no scheme uses TLS, and its path gains "/v2" unless it `is_exact`. */
static int set_address(struct registry_host *host, const char *url, bool is_exact,
                       struct error *err)
{
    const bool tls = strncasecmp(url, "http://", strlen("http://")) != 0;
    const bool has_scheme = !tls || !strncasecmp(url, "https://", strlen("https://"));
    const char *name = has_scheme ? strstr(url, "://") + strlen("://") : url;
    const size_t length = strcspn(name, "/");
    size_t path_length = strlen(name + length);

    if (length == 0 || length >= HOST_NAME_SIZE || strpbrk(name, "@?# ") || strstr(name, "://"))
        return fail(err, ERROR_BAD_USAGE, "a host must be written as [https://]HOST[:PORT][/PATH]");
    while (path_length > 0 && name[length + path_length - 1] == '/')
        path_length--;
    is_exact |= path_length >= 3 && !strncmp(name + length + path_length - 3, "/v2", 3);
    hosts_name(name, length, tls, host->name);
    host->root =
        text_format("%s://%s%.*s%s", tls ? "https" : "http", image_registry_endpoint(host->name),
                    (int)path_length, name + length, is_exact ? "" : "/v2");
    return 0;
}

/* `names` is one file or an array of them, relative to the folder of the settings at `path`. */
static int read_roots(struct buffer *roots, json_object *names, const char *path, struct error *err)
{
    const bool is_array = json_object_is_type(names, json_type_array);

    for (size_t i = 0; names && i < (is_array ? json_length(names) : 1); i++) {
        const char *name = json_text(is_array ? json_object_array_get_idx(names, i) : names);

        if (!name)
            return fail(err, ERROR_BAD_USAGE, "'ca' must be a path, or an array of paths");
        SCOPED_FREE char *file =
            text_format("%.*s%s", *name == '/' ? 0 : (int)(pathname_last(path) - path), path, name);
        if (buffer_read_file(roots, file, FILE_SIZE_MAX, err) < 0)
            return -1;
        buffer_append(roots, "\n", 1);
    }
    return 0;
}

/* `url` is NULL for the registry itself. `settings` is its table in the file at `path`, or NULL. */
static int add_host(struct hosts *hosts, const char *registry, const char *url,
                    json_object *settings, const char *path, struct error *err)
{
    json_object *listed = json_object_object_get(settings, "capabilities");
    const bool is_array = json_object_is_type(listed, json_type_array);
    SCOPED_FREE const char **capabilities = is_array ? json_text_list(listed, 0) : NULL;

    if (listed && !capabilities)
        return fail(err, ERROR_BAD_USAGE, "'capabilities' must be an array of strings");
    if (hosts->count == HOSTS_MAX)
        return fail(err, ERROR_BAD_USAGE, "it names more than %d mirrors", HOSTS_MAX - 1);
    struct registry_host *host = &hosts->items[hosts->count++];
    const bool has_all = text_list_length(capabilities) == 0;
    *host = (struct registry_host){.resolves = has_all || text_list_has(capabilities, "resolve"),
                                   .pulls = has_all || text_list_has(capabilities, "pull")};
    snprintf(host->name, sizeof(host->name), "%s", registry);
    if (url && set_address(host, url, json_get_flag(settings, "override_path"), err) < 0)
        return -1;
    return read_roots(&host->ca, json_object_object_get(settings, "ca"), path, err);
}

static int read_containerd(struct hosts *hosts, const char *registry, const char *path,
                           struct buffer *text, struct error *err)
{
    text->data[pasted_clean(text->data, text->size)] = '\0';
    SCOPED_JSON json_object *settings = toml_parse(text->data, err);
    json_object *mirrors = json_get(settings, "host", json_type_object);

    if (!settings)
        return -1;
    if (mirrors) {
        json_object_object_foreach (mirrors, url, mirror) {
            if (add_host(hosts, registry, url, mirror, path, err) < 0)
                return -1;
        }
    }
    const char *server = json_get_text(settings, "server");
    return add_host(hosts, registry, server && *server ? server : NULL, settings, path, err);
}

static int read_docker(struct hosts *hosts, const char *registry, const char *path,
                       struct buffer *text, struct error *err)
{
    SCOPED_JSON json_object *settings = NULL;

    if (text->data[strspn(text->data, " \t\r\n")] &&
        document_parse(text->data, text->size, &settings, err) < 0)
        return -1;
    json_object *mirrors = json_get(settings, "registry-mirrors", json_type_array);
    for (size_t i = 0; i < json_length(mirrors); i++) {
        const char *url = json_text(json_object_array_get_idx(mirrors, i));

        if (add_host(hosts, registry, url ? url : "", NULL, path, err) < 0)
            return -1;
    }
    return add_host(hosts, registry, NULL, NULL, path, err);
}

typedef int settings_reader(struct hosts *hosts, const char *registry, const char *path,
                            struct buffer *text, struct error *err);

/* Does nothing if an earlier file has listed the hosts. */
static int try_file(struct hosts *hosts, const char *registry, bool is_users, const char *name,
                    settings_reader *reader, struct error *err)
{
    SCOPED_FREE char *path = is_users ? user_config_path(name) : text_format("/etc/%s", name);
    SCOPED_BUFFER struct buffer text = {0};

    if (hosts->count > 0 || !path || access(path, R_OK) < 0)
        return 0;
    if (buffer_read_file(&text, path, FILE_SIZE_MAX, err) < 0)
        return -1;
    return reader(hosts, registry, path, &text, err) < 0 ? fail_within(err, "%s", path) : 0;
}

static int try_folder(struct hosts *hosts, const char *registry, bool is_users, struct error *err)
{
    const char *colon = strrchr(registry, ':');
    SCOPED_FREE char *portable =
        colon ? text_format("%.*s_%s_", (int)(colon - registry), registry, colon + 1)
              : text_copy(registry);
    const char *const names[] = {portable, registry, "_default"};

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        SCOPED_FREE char *name = text_format("containerd/certs.d/%s/hosts.toml", names[i]);

        if (try_file(hosts, registry, is_users, name, read_containerd, err) < 0)
            return -1;
    }
    if (strcmp(registry, DOCKER_HUB) != 0)
        return 0;
    return try_file(hosts, registry, is_users, "docker/daemon.json", read_docker, err);
}

int hosts_find(struct hosts *hosts, const char *registry, struct error *err)
{
    if (try_folder(hosts, registry, true, err) < 0 || try_folder(hosts, registry, false, err) < 0)
        return -1;
    return hosts->count > 0 ? 0 : add_host(hosts, registry, NULL, NULL, "", err);
}
