#include "vmm/image/reference.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#define DIGITS "0123456789"
#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define ALPHANUMERIC DIGITS LOWER UPPER
#define HUB_LIBRARY "library/"

static bool made_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}

const char *image_digest_hex(const char *digest)
{
    if (!digest || strncmp(digest, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) != 0)
        return NULL;
    const char *hex = digest + strlen(DIGEST_PREFIX);
    return strlen(hex) == 64 && made_of(hex, DIGITS "abcdef") ? hex : NULL;
}

const char *image_registry_endpoint(const char *registry)
{
    return strcmp(registry, DOCKER_HUB) == 0 ? "registry-1.docker.io" : registry;
}

bool image_registry_is_hub(const char *registry, size_t length)
{
    static const char *const names[] = {DOCKER_HUB, "index.docker.io", "registry-1.docker.io"};

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        if (strlen(names[i]) == length && strncasecmp(registry, names[i], length) == 0)
            return true;
    }
    return false;
}

bool image_registry_is_loopback(const char *registry)
{
    bool bracketed = *registry == '[';
    const char *start = registry + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    char host[INET6_ADDRSTRLEN] = "";
    unsigned char address[sizeof(in6addr_loopback)];

    if (length >= sizeof(host))
        return false;
    memcpy(host, start, length);
    if (bracketed)
        return inet_pton(AF_INET6, host, address) == 1 &&
               memcmp(address, &in6addr_loopback, sizeof(address)) == 0;
    return strcasecmp(host, "localhost") == 0 ||
           (inet_pton(AF_INET, host, address) == 1 && address[0] == IN_LOOPBACKNET);
}

static bool is_registry(const char *text)
{
    const char *rest = text + strspn(text, ALPHANUMERIC ".-");

    if (*text == '[') {
        rest = text + 1 + strspn(text + 1, DIGITS "abcdefABCDEF:");
        if (*rest++ != ']')
            return false;
    } else if (strspn(text, ALPHANUMERIC) == 0) {
        return false;
    }
    return !*rest ||
           (*rest == ':' && made_of(rest + 1, DIGITS) && strtoul(rest + 1, NULL, 10) <= UINT16_MAX);
}

/* Words joined by "/", ".", "_", "__" or any number of "-" (OCI distribution, "Pulling"). */
static bool is_repository(const char *text, const char *letters)
{
    for (;;) {
        size_t word = strspn(text, letters);

        text += word;
        if (word == 0 || !*text)
            return word > 0;
        if (*text == '-')
            text += strspn(text, "-");
        else if (strchr("/._", *text))
            text += strncmp(text, "__", 2) == 0 ? 2 : 1;
    }
}

/* Cuts the digest and the tag off `text`. Returns what is wrong, or NULL. */
static const char *take_version(struct image_reference *reference, char *text)
{
    char *digest = strchr(text, '@');

    if (digest)
        *digest++ = '\0';
    char *tag = strrchr(text, ':');
    if (tag && strchr(tag, '/'))
        tag = NULL;
    if (tag)
        *tag++ = '\0';
    if (digest && !image_digest_hex(digest))
        return "a digest is 'sha256:' and 64 lower-case hexadecimal digits";
    if (tag && (!made_of(tag, ALPHANUMERIC "_.-") || strchr(".-", *tag) ||
                strlen(tag) >= sizeof(reference->version)))
        return "a tag is up to 128 letters, digits, '_', '.' and '-'";
    const char *version = digest ? digest : tag;
    snprintf(reference->version, sizeof(reference->version), "%s", version ? version : "latest");
    return NULL;
}

static const char *take_repository(struct image_reference *reference, char *text)
{
    const char *registry = DOCKER_HUB;
    size_t first = strcspn(text, "/");
    bool nested = text[first] == '/';

    /* The first part is a host only if it could not be a user's name. */
    if (nested && (strcspn(text, ".:") < first || strncmp(text, "localhost/", 10) == 0)) {
        text[first] = '\0';
        if (!is_registry(text))
            return "a registry is HOST or HOST:PORT, with no scheme";
        if (!image_registry_is_hub(text, first))
            registry = text;
        text += first + 1;
    }
    /* Capitals are allowed in a name of one part, which then can only be local. */
    if (!is_repository(text, nested ? DIGITS LOWER : ALPHANUMERIC))
        return "use lower-case letters and digits, joined by '.', '_', '-' or '/'";
    if (strlen(registry) + strlen(HUB_LIBRARY) + strlen(text) >= sizeof(reference->repository))
        return "it is too long";

    for (size_t i = 0; registry[i]; i++)
        reference->registry[i] = (char)(registry[i] | (strchr(UPPER, registry[i]) ? 0x20 : 0));
    bool official = strcmp(registry, DOCKER_HUB) == 0 && !strchr(text, '/');
    stpcpy(stpcpy(reference->repository, official ? HUB_LIBRARY : ""), text);
    return NULL;
}

static void shorten(struct image_reference *reference)
{
    const char *repository = reference->repository;
    size_t first = strcspn(repository, "/");
    char *end = reference->name;

    if (strcmp(reference->registry, DOCKER_HUB) != 0 || memchr(repository, '.', first) ||
        strncmp(repository, "localhost/", 10) == 0)
        end = stpcpy(stpcpy(end, reference->registry), "/");
    else if (strncmp(repository, HUB_LIBRARY, first + 1) == 0 &&
             !strchr(repository + first + 1, '/'))
        repository += first + 1;
    end = stpcpy(end, repository);
    if (strcmp(reference->version, "latest") != 0)
        stpcpy(stpcpy(end, image_digest_hex(reference->version) ? "@" : ":"), reference->version);
}

int image_reference_parse(struct image_reference *reference, const char *text, struct error *err)
{
    char copy[IMAGE_NAME_MAX];
    const char *fault = NULL;

    *reference = (struct image_reference){0};
    if (snprintf(copy, sizeof(copy), "%s", text) >= (int)sizeof(copy))
        fault = "it is too long";
    if (fault || (fault = take_version(reference, copy)) ||
        (fault = take_repository(reference, copy)))
        return fail(err, ERROR_BAD_USAGE, "'%.200s' is not an image name: %s", text, fault);
    shorten(reference);
    /* A bare digest reads as the repository "sha256", which nobody means. */
    reference->remote =
        strpbrk(text, ":@/") && !strpbrk(reference->repository, UPPER) && !image_digest_hex(text);
    return 0;
}
