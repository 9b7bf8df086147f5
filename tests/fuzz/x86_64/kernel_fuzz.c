/* The kernel loader. It writes only above the first MiB, and its entry point is in the kernel. */
#include <elf.h>
#include <sanitizer/asan_interface.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/monitor/x86_64/layout.h"
#include "vmm/monitor/x86_64/pvh.h"

#define ROOM (16 * KIB)

static uint8_t ram[HIGH_MEMORY_ADDRESS + ROOM];
static int file;

void fuzz_set_up(void)
{
    file = memory_file();
    ASAN_POISON_MEMORY_REGION(ram, HIGH_MEMORY_ADDRESS);
}

bool fuzz_one(struct input *input)
{
    const struct guest_memory memory = {.regions = {{{0}, sizeof(ram), ram}}, .count = 1};
    struct pvh_kernel kernel;
    struct error err = {0};

    fill_file(file, input->data, input->size);
    if (pvh_load(file, &memory, &kernel, &err) < 0)
        return refused(&err, ERROR_HOST_ERROR);
    require(kernel.entry >= HIGH_MEMORY_ADDRESS && kernel.entry < kernel.end.value &&
            kernel.end.value <= sizeof(ram));
    return true;
}

void fuzz_seed(void)
{
    const struct image {
        Elf64_Ehdr header;
        Elf64_Phdr segments[2];
        Elf64_Nhdr other;
        Elf64_Nhdr note;
        char owner[4];
        uint32_t entry;
    } image = {
        .header = {.e_ident = ELFMAG "\2",
                   .e_machine = EM_X86_64,
                   .e_phnum = 2,
                   .e_phoff = sizeof(Elf64_Ehdr),
                   .e_phentsize = sizeof(Elf64_Phdr)},
        .segments = {{PT_LOAD, .p_paddr = HIGH_MEMORY_ADDRESS, .p_filesz = 64, .p_memsz = ROOM},
                     {PT_NOTE, .p_offset = offsetof(struct image, other), .p_filesz = 32}},
        .note = {4, 4, 18},
        .owner = "Xen",
        .entry = HIGH_MEMORY_ADDRESS,
    };

    seed_bytes(&image, sizeof(image));
    seed_end();
}
