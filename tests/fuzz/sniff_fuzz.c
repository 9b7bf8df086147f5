/* The broker's reading of a client's first bytes. However they are split, the verdict is the same.
 */
#include "tests/fuzz/fuzz.h"
#include "vmm/egress/sniff.h"

bool fuzz_one(struct input *input)
{
    const size_t split = take16(input);
    const char *data = (const char *)input->data;
    const enum sniffed early = sniff(data, MIN(split, input->size));
    const enum sniffed whole = sniff(data, input->size);

    require(early == SNIFFED_NOTHING_YET || early == whole);
    return whole != SNIFFED_NOTHING_YET;
}

void fuzz_seed(void)
{
    static const char *const starts[] = {"\r\nGET / HTTP/1.1\r\n", "PRI * HTTP/2.0\r\n", "\x16\3\1",
                                         "SSH-2.0-x\r\n"};

    for (size_t i = 0; i < ARRAY_LEN(starts); i++) {
        seed_bytes("\5", 2);
        seed_bytes(starts[i], strlen(starts[i]));
        seed_end();
    }
}
