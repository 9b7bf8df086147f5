#include "vmm/monitor/x86_64/pvh.h"

#include <elf.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/x86_64/layout.h"

#define SEGMENTS_MAX 32
#define NOTES_SIZE_MAX 4096
#define NOTE_ALIGNMENT UINT64_C(4)
#define XEN_NOTE_PHYS32_ENTRY 18

static int bad_kernel(const char *why, struct error *err)
{
    return fail(err, ERROR_HOST_ERROR, "cannot load the guest kernel: %s", why);
}

static int find_entry(int fd, const Elf64_Phdr *segment, uint32_t *entry, struct error *err)
{
    uint8_t notes[NOTES_SIZE_MAX];
    uint64_t size = segment->p_filesz;
    Elf64_Nhdr note;

    if (size > sizeof(notes) || fd_read_at(fd, notes, size, segment->p_offset) < 0)
        return bad_kernel("its notes are unreadable", err);
    for (uint64_t at = 0; at + sizeof(note) <= size;) {
        memcpy(&note, notes + at, sizeof(note));
        uint64_t name = at + sizeof(note);
        uint64_t value = name + roundup((uint64_t)note.n_namesz, NOTE_ALIGNMENT);
        at = value + roundup((uint64_t)note.n_descsz, NOTE_ALIGNMENT);
        if (at <= size && note.n_type == XEN_NOTE_PHYS32_ENTRY && note.n_namesz == 4 &&
            note.n_descsz >= sizeof(*entry) && memcmp(notes + name, "Xen", 4) == 0)
            memcpy(entry, notes + value, sizeof(*entry));
    }
    return 0;
}

static int load_segment(int fd, const Elf64_Phdr *segment, const struct guest_memory *memory,
                        struct pvh_kernel *kernel, struct error *err)
{
    void *place =
        guest_memory_at(memory, (struct guest_address){segment->p_paddr}, segment->p_memsz);

    if (!place || segment->p_paddr < HIGH_MEMORY_ADDRESS || segment->p_filesz > segment->p_memsz)
        return bad_kernel("it does not fit in the guest's memory", err);
    if (fd_read_at(fd, place, segment->p_filesz, segment->p_offset) < 0)
        return fail_errno(err, "cannot load the guest kernel");
    kernel->end.value = MAX(kernel->end.value, segment->p_paddr + segment->p_memsz);
    return 0;
}

int pvh_load(int fd, const struct guest_memory *memory, struct pvh_kernel *kernel,
             struct error *err)
{
    Elf64_Phdr segments[SEGMENTS_MAX];
    Elf64_Ehdr header;

    *kernel = (struct pvh_kernel){0};
    if (fd_read_at(fd, &header, sizeof(header), 0) < 0 ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
        header.e_machine != EM_X86_64 || header.e_phentsize != sizeof(segments[0]) ||
        header.e_phnum > SEGMENTS_MAX ||
        fd_read_at(fd, segments, header.e_phnum * sizeof(segments[0]), header.e_phoff) < 0)
        return bad_kernel("it is not an x86-64 ELF file", err);

    for (const Elf64_Phdr *segment = segments; segment < segments + header.e_phnum; segment++) {
        if (segment->p_type == PT_NOTE && find_entry(fd, segment, &kernel->entry, err) < 0)
            return -1;
        if (segment->p_type == PT_LOAD && load_segment(fd, segment, memory, kernel, err) < 0)
            return -1;
    }
    if (kernel->entry < HIGH_MEMORY_ADDRESS || kernel->entry >= kernel->end.value)
        return bad_kernel("it has no PVH entry point", err);
    return 0;
}
