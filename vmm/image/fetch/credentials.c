#include "vmm/image/fetch/credentials.h"

#include <string.h>
#include <unistd.h>

#include "vmm/base/base64.h"
#include "vmm/base/buffer.h"
#include "vmm/base/document.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/image/fetch/hosts.h"
#include "vmm/image/reference.h"

#define CONFIG_SIZE_MAX (8 * MIB)
#define SPACE " \t\r\n"

void credentials_free(struct credentials *credentials)
{
    free(credentials->user);
    free(credentials->password);
    free(credentials->identity_token);
    free(credentials->registry_token);
    *credentials = (struct credentials){0};
}

/* Docker reads its field names in any case. */
static json_object *member(json_object *object, const char *key)
{
    if (!json_object_is_type(object, json_type_object))
        return NULL;
    json_object_object_foreach (object, name, value) {
        if (strcasecmp(name, key) == 0)
            return value;
    }
    return NULL;
}

/* A blank one reads as absent. */
static const char *text_member(json_object *object, const char *key)
{
    const char *text = json_text(member(object, key));
    size_t size = text ? strlen(text) : 0;

    if (text)
        pasted_trim(text, &size);
    return size > 0 ? text : NULL;
}

static bool is_registry(const char *host, size_t length, const char *registry)
{
    if (strcmp(registry, DOCKER_HUB) == 0)
        return image_registry_is_hub(host, length);
    return strlen(registry) == length && strncasecmp(host, registry, length) == 0;
}

static bool path_covers(const char *path, size_t length, const char *repository)
{
    return strncasecmp(path, repository, length) == 0 &&
           (repository[length] == '/' || repository[length] == '\0');
}

/* A key is HOST or HOST/PATH, or a URL such as "https://index.docker.io/v1/". Returns the length of
 * its path, which is 0 for a whole registry, or -1 if it does not cover the repository. */
static ssize_t key_specificity(const char *key, const char *registry, const char *repository)
{
    size_t size = strlen(key);
    const char *start = pasted_trim(key, &size);
    const char *end = start + size;
    const char *scheme = memmem(start, size, "://", 3);
    const char *host = scheme ? scheme + 3 : start;
    const char *slash = memchr(host, '/', (size_t)(end - host));

    if (!is_registry(host, (size_t)((slash ? slash : end) - host), registry))
        return -1;
    const char *path = slash ? slash + 1 : end;
    while (end > path && end[-1] == '/')
        end--;
    /* "v1" and "v2" are roots of the registry's API, and no part of a repository's name. */
    if (scheme && end - path > 3 && strncmp(path, "v2/", 3) == 0)
        path += 3;
    const size_t length = (size_t)(end - path);
    if (length > 0 && path_covers(path, length, repository))
        return (ssize_t)length;
    const bool is_api_root = length == 2 && (!strncmp(path, "v1", 2) || !strncmp(path, "v2", 2));
    return length == 0 || is_api_root ? 0 : -1;
}

struct match {
    json_object *entry; /* NULL if there is none */
    ssize_t specificity;
};

/* Of two spellings of one key, the shorter wins. */
static struct match best_match(json_object *table, const char *registry, const char *repository)
{
    struct match best = {NULL, -1};
    size_t shortest = 0;

    if (!json_object_is_type(table, json_type_object))
        return best;
    json_object_object_foreach (table, name, value) {
        const ssize_t specificity = key_specificity(name, registry, repository);

        if (json_object_is_type(value, json_type_object) && json_object_object_length(value) == 0)
            continue;
        if (specificity > best.specificity ||
            (specificity == best.specificity && strlen(name) < shortest)) {
            best = (struct match){value, specificity};
            shortest = strlen(name);
        }
    }
    return best;
}

void credentials_set(char **member, const char *text)
{
    size_t size = text ? strlen(text) : 0;

    if (!text)
        return;
    const char *start = pasted_trim(text, &size);
    free(*member);
    *member = text_copy_n(start, size);
}

/* "auth" is USER:PASSWORD in base64, which `base64` and `echo` leave line ends in. */
static int decode_auth(struct credentials *credentials, const char *auth, struct error *err)
{
    SCOPED_BUFFER struct buffer pair = {0};
    size_t size = strlen(auth);
    const char *start = pasted_trim(auth, &size);
    char *colon = NULL;

    if (base64_decode(&pair, start, size, err) == 0 && pair.data) {
        pair.data[pasted_clean(pair.data, pair.size)] = '\0';
        colon = strchr(pair.data, ':');
    }
    if (!colon)
        return fail(err, ERROR_BAD_USAGE, "its \"auth\" is not USER:PASSWORD in base64");
    *colon = '\0';
    credentials_set(&credentials->user, pair.data);
    credentials_set(&credentials->password, colon + 1);
    return 0;
}

/* A credential helper covers a whole registry, so an "auths" entry for a longer path takes
 * precedence. */
static const char *choose_helper(json_object *config, struct match named, struct match auths)
{
    const char *name = json_text(named.entry);

    if (auths.specificity > MAX(named.specificity, 0))
        return NULL;
    if (!name)
        return text_member(config, "credsStore");
    /* An empty name for this registry turns the general helper off. */
    return *name ? name : NULL;
}

int credentials_from_config(struct credentials *credentials, json_object *config,
                            const char *registry, const char *repository, const char **helper,
                            struct error *err)
{
    const struct match auths = best_match(member(config, "auths"), registry, repository);
    json_object *entry = auths.entry;
    const char *auth = text_member(entry, "auth");

    *helper = choose_helper(config, best_match(member(config, "credHelpers"), registry, repository),
                            auths);
    credentials_set(&credentials->user, text_member(entry, "username"));
    credentials_set(&credentials->password, text_member(entry, "password"));
    credentials_set(&credentials->identity_token, text_member(entry, "identitytoken"));
    credentials_set(&credentials->registry_token, text_member(entry, "registrytoken"));
    if (auth && decode_auth(credentials, auth, err) < 0)
        return fail_within(err, "the entry for %s", registry);
    return 0;
}

static json_object *parse_config(const struct buffer *text, struct error *err)
{
    SCOPED_JSON json_object *config = NULL;

    if (strspn(text->data, SPACE) == text->size)
        return json_new_object();
    if (document_parse(text->data, text->size, &config, err) < 0)
        return NULL;
    if (json_object_is_type(config, json_type_object))
        return TAKE(config);
    error_set(err, ERROR_BAD_USAGE, "it is not a JSON object");
    return NULL;
}

static int read_config(struct credentials *credentials, const char *path, const char *registry,
                       const char *repository, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    const char *helper;

    if (buffer_read_file(&text, path, CONFIG_SIZE_MAX, err) < 0)
        return -1;
    SCOPED_JSON json_object *config = parse_config(&text, err);
    if (!config ||
        credentials_from_config(credentials, config, registry, repository, &helper, err) < 0 ||
        (helper && credentials_from_helper(credentials, helper, registry, err) < 0)) {
        err->code = ERROR_BAD_USAGE;
        return fail_within(err, "%s", path);
    }
    return 0;
}

/* NULL if the variable is not set. */
static char *path_from(const char *variable, const char *rest)
{
    const char *start = getenv(variable);

    return start && *start ? text_format("%s%s", start, rest) : NULL;
}

bool credentials_are_set(const struct credentials *credentials)
{
    return credentials->user || credentials->identity_token || credentials->registry_token;
}

int credentials_find(struct credentials *credentials, const char *registry, const char *repository,
                     struct error *err)
{
    char *const paths[] = {
        path_from("REGISTRY_AUTH_FILE", ""),
        path_from("DOCKER_CONFIG", "/config.json") ?: path_from("HOME", "/.docker/config.json"),
        path_from("XDG_RUNTIME_DIR", "/containers/auth.json")
            ?: text_format("/run/containers/%u/auth.json", getuid()),
        user_config_path("containers/auth.json"),
    };
    struct error later;
    bool has_fault = false;

    for (size_t i = 0; i < ARRAY_LEN(paths); i++) {
        SCOPED_FREE char *path = paths[i];

        if (!path || credentials_are_set(credentials) || access(path, F_OK) < 0)
            continue;
        credentials_free(credentials);
        has_fault |=
            read_config(credentials, path, registry, repository, has_fault ? &later : err) < 0;
    }
    return has_fault ? -1 : 0;
}
