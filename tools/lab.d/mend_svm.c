/*
 * Preloaded into the x86-64 lab's QEMU, to mend three faults in its emulation of AMD-V. Each can
 * hang a guest. In a QEMU that it does not recognise it does nothing.
 */
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIRST_INTERRUPT 32
#define LAST_INTERRUPT 255
/* The only one that programs raise themselves, and one that Linux gives to no device. */
#define SYSTEM_CALL 0x80
#define RETURN 0xc3

/* In QEMU's "hflags". */
#define AFTER_STI (1U << 3)
#define IN_GUEST (1U << 21)

static void (*deliver)(void *cpu);
static bool (*interrupt)(void *cpu, int requests);
static uint32_t pending_offset;
static uint32_t flags_offset;

static uint32_t word_at(const void *base, size_t offset)
{
    uint32_t word;

    memcpy(&word, (const char *)base + offset, sizeof(word));
    return word;
}

static bool protect(void *address, int access)
{
    const size_t page = (size_t)getpagesize();

    return mprotect((char *)address - (uintptr_t)address % page, page, access) == 0;
}

/* VMRUN delivers an injected interrupt but leaves its vector as the pending exception, and the next
 * kick may deliver that too, even with interrupts masked. */
static void deliver_once(void *cpu)
{
    const uint32_t vector = word_at(cpu, pending_offset);

    if (vector < FIRST_INTERRUPT || vector > LAST_INTERRUPT || vector == SYSTEM_CALL)
        deliver(cpu);
}

/* VMRUN forgets that STI holds interrupts off for one instruction. So one can come between an idle
 * guest's STI and HLT, and the guest then sleeps through the work that it brought. This keeps the
 * host's interrupts from causing an exit there. */
static bool interrupt_later(void *cpu, int requests)
{
    const uint32_t flags = word_at(cpu, flags_offset);

    return !((flags & IN_GUEST) && (flags & AFTER_STI)) && interrupt(cpu, requests);
}

/*
 * Whichever CPU loads its floating-point state clears a flag of the first CPU's, with no lock. That
 * can undo the first's own change to the word, which also holds GIF and whether paging is nested.
 * Only DOS programs ever set the flag, so this makes the function return at once.
 */
static void leave_first_cpu_alone(void)
{
    unsigned char *code = dlsym(RTLD_DEFAULT, "cpu_clear_ignne");

    if (code && protect(code, PROT_READ | PROT_WRITE | PROT_EXEC)) {
        *code = RETURN;
        protect(code, PROT_READ | PROT_EXEC);
    }
}

/* The 32-bit offset in an instruction near the start of one of QEMU's functions, or 0. */
static uint32_t find_offset(const char *function, size_t within, const char opcode[2],
                            const char *operand)
{
    const char *code = dlsym(RTLD_DEFAULT, function);

    for (size_t at = 0; code && at < within; at++) {
        if (!memcmp(code + at, opcode, 2) && !memcmp(code + at + 6, operand, strlen(operand)))
            return word_at(code, at + 2);
    }
    return 0;
}

struct redirection {
    uintptr_t from, to;
};

/* QEMU calls both functions through a constant table. The first object is the program itself. */
static int redirect(struct dl_phdr_info *program, size_t size, void *argument)
{
    const struct redirection *change = argument;

    (void)size;
    for (int i = 0; i < program->dlpi_phnum; i++) {
        if (program->dlpi_phdr[i].p_type != PT_GNU_RELRO)
            continue;
        char *slot = memmem((void *)(program->dlpi_addr + program->dlpi_phdr[i].p_vaddr),
                            program->dlpi_phdr[i].p_memsz, &change->from, sizeof(change->from));
        if (slot && protect(slot, PROT_READ | PROT_WRITE))
            memcpy(slot, &change->to, sizeof(change->to));
    }
    return 1;
}

__attribute__((constructor)) static void install(void)
{
    deliver = (void (*)(void *))dlsym(RTLD_DEFAULT, "x86_cpu_do_interrupt");
    interrupt = (bool (*)(void *, int))dlsym(RTLD_DEFAULT, "x86_cpu_exec_interrupt");
    /* movl $-1, OFFSET(%rdi) clears the pending exception. */
    pending_offset = find_offset("cpu_loop_exit_noexc", 16, "\xc7\x87", "\xff\xff\xff\xff");
    /* Given the registers, lea OFFSET(%rdi), %rbp finds the CPU and testb $8, OFFSET(%rdi) STI. */
    const uint32_t to_cpu = find_offset("do_vmexit", 16, "\x8d\xaf", "");
    const uint32_t to_flags = find_offset("do_vmexit", 48, "\xf6\x87", "\x08");
    flags_offset = to_flags - to_cpu;

    leave_first_cpu_alone();
    if (deliver && pending_offset)
        dl_iterate_phdr(redirect,
                        &(struct redirection){(uintptr_t)deliver, (uintptr_t)deliver_once});
    if (interrupt && to_cpu && to_flags)
        dl_iterate_phdr(redirect,
                        &(struct redirection){(uintptr_t)interrupt, (uintptr_t)interrupt_later});
}
