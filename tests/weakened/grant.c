/* For the broker and the gateway: a grant that never changes. */
#include "vmm/egress/grant.h"
#include "tests/weakened/weakness.h"

WRAP(void, grant_set, json_object *hosts)
{
    static bool is_set;

    if (!is_set)
        __real_grant_set(hosts);
    is_set = true;
}
