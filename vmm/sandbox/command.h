/* The command to run: the request's settings, completed from the image's. */
#pragma once

#include "vmm/image/image.h"
#include "vmm/sandbox/request.h"

/* The strings are borrowed from the request and the image. */
struct sandbox_command {
    const char **argv;
    const char **env;
    const char *user; /* NULL for root */
    char workdir[PATH_MAX];
    bool make_workdir; /* it is the image's own, which need not exist yet */
};

MUST_CHECK int sandbox_command_resolve(struct sandbox_command *command,
                                       const struct sandbox_request *request,
                                       const struct image *image, struct error *err);
/* Adds variables that override the image's, but not the request's. `variables` may be NULL. */
MUST_CHECK int sandbox_command_add_env(struct sandbox_command *command,
                                       const struct sandbox_request *request,
                                       const struct image *image, const char *const *variables,
                                       struct error *err);
void sandbox_command_free(struct sandbox_command *command);

/* The command's variables, overridden by `extra` (or NULL). free() the list; its strings are
 * borrowed. */
MUST_CHECK const char **sandbox_command_env(const struct sandbox_command *command,
                                            const char *const *extra, struct error *err);

/* Makes a guest path absolute, with no slash at its end. */
MUST_CHECK int sandbox_command_path(const struct sandbox_command *command, const char *path,
                                    char absolute[PATH_MAX], struct error *err);
