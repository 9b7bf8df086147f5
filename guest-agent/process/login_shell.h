/* E2B's clients run every command as "/bin/bash -l", whatever the image holds. */
#pragma once

#include <stdbool.h>

/* Whether `argv` is such a shell. */
bool login_shell_matches(char *const *argv);
/* The image's bash, wherever `path` has it, or else its sh. The caller frees the result. */
char *login_shell_find(const char *path);
/* As root: sets up vmm/protocol/login_path.h. Fails if the image has no place for it. */
int login_shell_install_profile(void);
