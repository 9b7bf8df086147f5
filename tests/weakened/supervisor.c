/* A supervisor that starts the weakened broker and gateway. It is given no $MAYFLY_WEAKNESS. */
#include "tests/weakened/weakness.h"
#include "vmm/base/paths.h"

WRAP(int, paths_shipped, const char *name, char path[PATH_MAX], struct error *err)
{
    if (!strcmp(name, "mayfly-broker"))
        name = "../../tests/weakened-broker";
    if (!strcmp(name, "mayfly-gateway"))
        name = "../../tests/weakened-gateway";
    return __real_paths_shipped(name, path, err);
}
