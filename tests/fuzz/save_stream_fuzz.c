/* snapshot_receive(), on the stream of a monitor that a guest has taken over. The first byte says
 * whether the file is on a tmpfs with a limit. */
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/engine/engine.h"
#include "vmm/monitor/control.h"

#define STATE_START (4 * MIB)

static const struct vm_size vm_size = {.disk = MIB, .memory = STATE_START - MIB};
static bool has_limit;

int __wrap_fstatfs(int fd, struct statfs *info);
int __wrap_fstatfs(int fd, struct statfs *info)
{
    (void)fd;
    *info = (struct statfs){
        .f_type = TMPFS_MAGIC, .f_frsize = MIB, .f_blocks = has_limit ? 64 : 0, .f_bavail = 64};
    return 0;
}

bool fuzz_one(struct input *input)
{
    has_limit = take8(input) & 1;
    SCOPED_FD int peer = -1;
    SCOPED_FD int stream = socket_holding(*input, &peer);
    SCOPED_FD int file = memory_file();
    struct error err = {0};
    struct stat info;
    const int status = snapshot_receive(stream, file, &vm_size, &err);

    require(fstat(file, &info) == 0 && (uint64_t)info.st_size <= STATE_START + SNAPSHOT_STATE_MAX);
    if (status < 0)
        return refused(&err, ERROR_NOT_SAVED);
    require((uint64_t)info.st_size > STATE_START);
    return true;
}

void fuzz_seed(void)
{
    static const uint64_t offsets[] = {0, MIB, STATE_START - SAVE_PAGE, STATE_START};

    for (uint64_t limited = 0; limited < 2; limited++) {
        seed_number(limited, 1);
        for (size_t i = 0; i < ARRAY_LEN(offsets); i++) {
            seed_bytes(&(struct save_record){offsets[i], 4, 0}, sizeof(struct save_record));
            seed_bytes("data", 4);
        }
        seed_bytes(&(struct save_record){0}, sizeof(struct save_record));
        seed_end();
    }
}
