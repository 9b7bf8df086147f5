/* The hosts that serve a registry's images, from containerd's and Docker's settings. */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"

#define HOSTS_MAX 16
#define HOST_NAME_SIZE 320

struct registry_host {
    char name[HOST_NAME_SIZE]; /* HOST[:PORT], as hosts_name() gives it */
    char
        *root; /* of its API, such as "https://mirror.example/v2"; NULL unless a setting names it */
    bool resolves;    /* it is trusted to say which manifest a tag means */
    bool pulls;       /* it is asked for files by their digests */
    struct buffer ca; /* further roots, as PEM */
};

struct hosts {
    struct registry_host items[HOSTS_MAX];
    size_t count;
};

/* Lists the mirrors in order, and then the registry or what replaces it. */
MUST_CHECK int hosts_find(struct hosts *hosts, const char *registry, struct error *err);
void hosts_free(struct hosts *hosts);
#define SCOPED_HOSTS SCOPED(hosts_free)

/* The name under which credentials are kept for HOST[:PORT]: in lower case, with no default port,
 * and DOCKER_HUB for any of its names. */
void hosts_name(const char *host, size_t length, bool tls, char name[HOST_NAME_SIZE]);

/* A file in $XDG_CONFIG_HOME, or else in ~/.config; NULL if neither is set. The caller frees it. */
char *user_config_path(const char *name);
