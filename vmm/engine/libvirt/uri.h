/*
 * Which libvirt to use. libvirt's URIs can name other hosts and commands to run, so only a few
 * forms are read, and libvirt is given one that is written afresh.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

#define LIBVIRT_PATH_MAX 1024
#define LIBVIRT_URI_MAX (3 * LIBVIRT_PATH_MAX + 64)

enum libvirt_driver {
    LIBVIRT_SYSTEM,
    LIBVIRT_SESSION,
    LIBVIRT_EMBEDDED,
};

struct libvirt_uri {
    enum libvirt_driver driver;
    char path[LIBVIRT_PATH_MAX]; /* a daemon's socket, or the embedded driver's root; or empty */
    bool is_named;               /* the user gave it by --connect or $MAYFLY_CONNECT */
};

/* Fails with ERROR_BAD_USAGE. */
MUST_CHECK int libvirt_uri_parse(struct libvirt_uri *uri, const char *text, struct error *err);
void libvirt_uri_format(const struct libvirt_uri *uri, char text[LIBVIRT_URI_MAX]);

/* Sets the URI for this whole process. It is no part of a request, so no client can choose it. */
MUST_CHECK int libvirt_uri_choose(const char *text, struct error *err);
/* The chosen URI; or $MAYFLY_CONNECT; or $LIBVIRT_DEFAULT_URI; or this user's daemon, if one
 * answers; or the embedded driver. The result never changes after the first success. */
MUST_CHECK const struct libvirt_uri *libvirt_uri_chosen(struct error *err);
