/* The calls of a FILE request. They run as root, and the request's user owns what they create. */
#pragma once

#include <sys/stat.h>

#include "guest-agent/process/account.h"
#include "vmm/protocol/link.h"

struct file_call {
    struct link *link;
    json_object *request;
    struct account account;
    char path[PATH_MAX]; /* absolute and folded */
};

/* Performs the request and sends its answer, except for the final DONE or FAILED. */
MUST_CHECK int file_call_serve(struct link *link, json_object *request, struct error *err);
/* Sets `err` from errno, with the code that the protocol has for it. Returns -1. */
int file_call_fail(struct error *err, const char *action, const char *path);
MUST_CHECK int file_call_send(struct file_call *call, json_object *item, struct error *err);

/* file_entry.c: an entry as the protocol has it; NULL, with errno, if it cannot be examined. */
json_object *file_entry_describe(const char *path);
/* Replaces a file's metadata with an object of strings, which may be NULL. Fails with errno. */
MUST_CHECK int file_entry_set_metadata(int fd, json_object *metadata);

/*
 * alias.c: the call "alias" {source, replace, mount} makes `path` a second name for `source`: a
 * symbolic link or, for a folder with `mount`, a bind mount. What is at `path` stays, unless
 * `replace` is set. If it made the name, it answers with an ITEM: the path, without links above it.
 */
MUST_CHECK int file_alias(struct file_call *call, struct error *err);

/* file_watch.c: reports changes until the host closes the connection. */
MUST_CHECK int file_watch(struct file_call *call, struct error *err);
