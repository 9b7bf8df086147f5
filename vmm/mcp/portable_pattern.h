/* Which regular expressions may be published to clients. */
#pragma once

#include <stdbool.h>

/* For a pattern that a policy has accepted: whether JavaScript with the u flag and Python both
 * compile it, and match at least all that mayfly does. If in doubt, it says no. */
bool pattern_is_portable(const char *pattern);
