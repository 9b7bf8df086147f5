#include "vmm/server/host_memory.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/fd.h"

/* The host is short when less than this is available. */
#define SPARE_FRACTION 32
#define SPARE_MAX (2 * GIB)

static uint64_t use_max;
static uint64_t promise_max;
static uint64_t count_min;
static atomic_bool is_short;

void host_memory_configure(uint64_t max, unsigned overcommit, uint64_t least)
{
    use_max = max;
    if (__builtin_mul_overflow(max, overcommit, &promise_max))
        promise_max = UINT64_MAX;
    count_min = least;
}

uint64_t host_memory_max(void)
{
    return use_max;
}

uint64_t host_memory_promise_max(void)
{
    return promise_max;
}

uint64_t host_memory_free(uint64_t in_use)
{
    return is_short ? 0 : use_max - MIN(in_use, use_max);
}

uint64_t host_memory_count(uint64_t size, uint64_t resident)
{
    return MIN(MAX(resident, count_min), size);
}

static uint64_t read_field(const char *text, const char *name)
{
    const char *found = strstr(text, name);

    return found ? strtoull(found + strlen(name), NULL, 10) * KIB : 0;
}

bool host_memory_check_short(void)
{
    char text[256] = "";

    fd_read_text(AT_FDCWD, "/proc/meminfo", text, sizeof(text));
    const uint64_t spare = MIN(read_field(text, "MemTotal:") / SPARE_FRACTION, SPARE_MAX);
    is_short = read_field(text, "MemAvailable:") < spare;
    return is_short;
}
