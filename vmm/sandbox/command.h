/* The command to run: the request's settings, completed from the image's. */
#pragma once

#include "vmm/image/image.h"
#include "vmm/sandbox/request.h"

/* The strings are borrowed from the request and the image. */
struct sandbox_command {
    const char **argv;
    const char *user; /* NULL for root */
    char workdir[PATH_MAX];
    bool make_workdir; /* it is the image's own, which need not exist yet */
};

MUST_CHECK int sandbox_command_resolve(struct sandbox_command *command,
                                       const struct sandbox_request *request,
                                       const struct image *image, struct error *err);
void sandbox_command_free(struct sandbox_command *command);

/* Makes a guest path absolute, from `folder`, with no slash at its end. */
MUST_CHECK int guest_path_join(const char *folder, const char *path, char absolute[PATH_MAX],
                               struct error *err);

/*
 * Where a "login" command (control.h) starts, given the working directory of its image or sandbox.
 * NULL stands for the user's home: "/" and "/task" are defaults, which nobody has chosen.
 */
const char *login_start_folder(const char *workdir);
/* A path for such a command or a file call. If it is still relative, it starts at the home. */
MUST_CHECK int login_path_resolve(const char *workdir, const char *path, char resolved[PATH_MAX],
                                  struct error *err);
