#pragma once

#include <stdbool.h>

/* Whether Git refuses to write `path`, and with it a whole patch. It refuses a .git under every
 * spelling that some file system takes for it, and likewise a .gitmodules that is a link. */
bool git_refuses_path(const char *path, bool is_link);
