/* arm64's kernel loader. It writes the file at the entry point, and nothing else. */
#include "tests/fuzz/fuzz.h"
#include "vmm/monitor/aarch64/image.h"
#include "vmm/monitor/aarch64/layout.h"

static uint8_t ram[4 * KIB];
static const uint8_t zeros[sizeof(ram)];
static int file;

void fuzz_set_up(void)
{
    file = memory_file();
}

bool fuzz_one(struct input *input)
{
    const struct guest_memory memory = {.regions = {{{RAM_ADDRESS}, sizeof(ram), ram}}, .count = 1};
    struct kernel_image kernel;
    struct error err = {0};

    memset(ram, 0, sizeof(ram));
    fill_file(file, input->data, input->size);
    bool loaded = kernel_image_load(file, &memory, &kernel, &err) == 0;
    if (loaded) {
        require(kernel.entry.value >= RAM_ADDRESS && kernel.entry.value % 4 == 0 &&
                kernel.entry.value + input->size <= kernel.end.value &&
                kernel.end.value <= RAM_ADDRESS + sizeof(ram));
        uint8_t *entry = ram + (kernel.entry.value - RAM_ADDRESS);
        require(memcmp(entry, input->data, input->size) == 0);
        memset(entry, 0, input->size);
    }
    require(memcmp(ram, zeros, sizeof(ram)) == 0);
    return loaded || refused(&err, ERROR_HOST_ERROR);
}

void fuzz_seed(void)
{
    const struct image_header header = {
        .text_offset = 64, .image_size = sizeof(ram) - 64, .magic = IMAGE_MAGIC};

    seed_bytes(&header, sizeof(header));
    seed_number(UINT64_MAX, 8);
    seed_end();
}
