#include "vmm/engine/check_stamp.h"

#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <zlib.h>

#include "vmm/base/clock.h"
#include "vmm/engine/kvm_host.h"

#define LIFETIME_SECONDS 86400

/* Returns -1 if the boot's id is not known. It is never 0, which a coarse file system stores. */
static long nanoseconds_for(const struct stat *info, time_t seconds, uint32_t checksum)
{
    const uint64_t identity[] = {info->st_dev, info->st_ino, (uint64_t)info->st_size,
                                 (uint64_t)seconds, checksum};
    char boot[BOOT_ID_SIZE];
    struct error ignored;

    if (kvm_host_boot_id(boot, &ignored) < 0)
        return -1;
    const uLong hash = crc32_z(crc32_z(0, (const Bytef *)boot, strlen(boot)),
                               (const Bytef *)identity, sizeof(identity));
    return 1 + (long)(hash % (SECOND - 1));
}

void check_stamp_set(int file, uint32_t checksum)
{
    struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = time(NULL)}};
    struct stat info;

    if (fstat(file, &info) == 0 &&
        (times[1].tv_nsec = nanoseconds_for(&info, times[1].tv_sec, checksum)) >= 0)
        futimens(file, times);
}

bool check_stamp_holds(int file, uint32_t checksum)
{
    const time_t now = time(NULL);
    struct stat info;

    return fstat(file, &info) == 0 && info.st_mtime <= now &&
           info.st_mtime > now - LIFETIME_SECONDS &&
           info.st_mtim.tv_nsec == nanoseconds_for(&info, info.st_mtime, checksum);
}
