/* A gateway whose identity tokens last five minutes, and which does not kill the processes that a
 * secret's from_command leaves behind. */
#include "vmm/egress/gateway/gateway.h"
#include "tests/weakened/weakness.h"
#include "vmm/base/calendar.h"
#include "vmm/base/clock.h"
#include "vmm/base/reaper.h"

WRAP(int, identity_sign, json_object *settings, const char *audience, int64_t expiry,
     struct buffer *token, struct error *err)
{
    (void)expiry;
    return __real_identity_sign(settings, audience, calendar_now() + 300 * SECOND, token, err);
}

WRAP(int, reaper_enter, pid_t parent)
{
    (void)parent;
    return 0;
}
