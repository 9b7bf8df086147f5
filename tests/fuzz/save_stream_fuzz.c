/* snapshot_receive(), on the stream of a monitor that a guest has taken over. The input is the
 * records without their bytes. Whatever is stored must pass as a sound snapshot. */
#include <sys/socket.h>
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/engine/snapshot.h"
#include "vmm/monitor/control.h"

#define DIGEST "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define DISK (8 * MIB)
#define STATE_START (DISK + 64 * MIB)

bool fuzz_one(struct input *input)
{
    static uint8_t sent[64 * KIB];
    const struct snapshot_source source = {
        {STATE_START - DISK, DISK, 1}, DIGEST, take8(input) & 1, .base = -1};
    size_t size = 0;

    memset(sent, 'x', sizeof(sent));
    while (input->size && size + sizeof(struct save_record) <= sizeof(sent)) {
        struct save_record record;

        take_copy(input, &record, sizeof(record));
        memcpy(sent + size, &record, sizeof(record));
        size = MIN(size + sizeof(record) + record.size, sizeof(sent));
    }
    SCOPED_FD int peer = -1;
    SCOPED_FD int stream = socket_holding((struct input){sent, size}, &peer);
    SCOPED_FD int file = memory_file();
    struct error err = {0};
    struct snapshot_info info;

    if (snapshot_receive(stream, file, &source, &err) < 0)
        return refused(&err, ERROR_NOT_SAVED);
    require(futimens(file, NULL) == 0 &&
            snapshot_check(&(struct vm_snapshot){file, -1, false}, &err) == 0);
    require(snapshot_describe(file, &info, &err) == 0 && info.has_memory == !source.disk_only);
    return true;
}

void fuzz_seed(void)
{
    static const uint64_t offsets[] = {0, DISK - SAVE_PAGE, DISK, STATE_START - SAVE_PAGE,
                                       STATE_START};

    for (uint64_t disk_only = 0; disk_only < 2; disk_only++) {
        seed_number(disk_only, 1);
        for (size_t i = 0; i < (disk_only ? 2 : ARRAY_LEN(offsets)); i++)
            seed_bytes(&(struct save_record){offsets[i], SAVE_PAGE, 0}, sizeof(struct save_record));
        seed_bytes(&(struct save_record){0}, sizeof(struct save_record));
        seed_end();
    }
}
