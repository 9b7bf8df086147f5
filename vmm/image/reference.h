/* Image names, which follow Docker's rules: [REGISTRY/]REPOSITORY[:TAG][@DIGEST]. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"
#include "vmm/image/limits.h"

#define DOCKER_HUB "docker.io"
#define DIGEST_PREFIX "sha256:"
#define DIGEST_TEXT_SIZE (sizeof(DIGEST_PREFIX) + 64)

struct image_reference {
    char registry[256];   /* HOST[:PORT] in lower case; DOCKER_HUB under any of its names */
    char repository[256]; /* as the registry knows it: "library/python" */
    char version[129];    /* the digest if there is one, else the tag, else "latest" */
    /* The shortest spelling, under which the store keeps the image: "python" for
     * "docker.io/library/python:latest". */
    char name[IMAGE_NAME_MAX];
    bool remote; /* it was written with a tag, a digest or a slash, and a registry could have it */
};

/* Fails with ERROR_BAD_USAGE. */
MUST_CHECK int image_reference_parse(struct image_reference *reference, const char *text,
                                     struct error *err);

/* The HOST[:PORT] that serves a registry's API. */
const char *image_registry_endpoint(const char *registry);
/* Whether HOST[:PORT], of `length` bytes, is one of Docker Hub's names. */
bool image_registry_is_hub(const char *registry, size_t length);
/* Whether HOST[:PORT] is "localhost" or a loopback address. No name is looked up. */
bool image_registry_is_loopback(const char *registry);

/* The 64 lower-case digits of "sha256:...", or NULL if `digest` is anything else. */
const char *image_digest_hex(const char *digest);
