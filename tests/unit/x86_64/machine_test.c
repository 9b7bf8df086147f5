/* The parts of the x86-64 machine that need no KVM. */
#include "tests/unit/unit.h"

#include <elf.h>
#include <sys/mman.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/control.h"
#include "vmm/monitor/x86_64/cpuid.h"
#include "vmm/monitor/x86_64/ioapic.h"
#include "vmm/monitor/x86_64/mp_table.h"
#include "vmm/monitor/x86_64/pvh.h"

static void set_register(struct ioapic *ioapic, uint32_t index, uint32_t value)
{
    ioapic_write(ioapic, 0, index);
    ioapic_write(ioapic, 0x10, value);
}

static void an_edge_waits_for_its_line_to_be_unmasked(UNUSED void **state)
{
    struct ioapic_message message;
    struct ioapic ioapic;

    ioapic_reset(&ioapic);
    ioapic_raise(&ioapic, 5);
    set_register(&ioapic, 0x10 + 2 * 5 + 1, 3U << 24);
    assert_false(ioapic_next_message(&ioapic, &message));
    set_register(&ioapic, 0x10 + 2 * 5, 0x800 | 0x21);
    assert_true(ioapic_next_message(&ioapic, &message));
    assert_int_equal(message.address, 0xfee03004);
    assert_int_equal(message.data, 0x21);
    assert_false(ioapic_next_message(&ioapic, &message));
}

static void registers_past_the_last_route_do_nothing(UNUSED void **state)
{
    struct ioapic ioapic;
    struct ioapic fresh;

    ioapic_reset(&ioapic);
    ioapic_reset(&fresh);
    for (uint32_t index = 0x10 + 2 * IOAPIC_LINES; index < 0x100; index++) {
        set_register(&ioapic, index, UINT32_MAX);
        assert_int_equal(ioapic_read(&ioapic, 0x10), 0);
    }
    set_register(&ioapic, 1, 0);
    assert_int_equal(ioapic_read(&ioapic, 0x10), 0x170011);
    assert_memory_equal(ioapic.routes, fresh.routes, sizeof(fresh.routes));
    assert_int_equal(ioapic.pending, 0);
}

static struct kvm_cpuid_entry2 leaf(const struct cpuid_table *table, uint32_t function,
                                    uint32_t index)
{
    for (uint32_t i = 0; i < table->count; i++) {
        if (table->entries[i].function == function && table->entries[i].index == index)
            return table->entries[i];
    }
    return (struct kvm_cpuid_entry2){0};
}

static void a_host_with_every_feature_shows_only_the_listed_ones(UNUSED void **state)
{
    static const uint32_t leaves[] = {0, 1, 7, 0xa, 0xd, 0x12, 0x80000001, 0x8000000a};
    static struct cpuid_table host;
    static struct cpuid_table guest;

    for (size_t i = 0; i < ARRAY_LEN(leaves); i++)
        host.entries[host.count++] = (struct kvm_cpuid_entry2){
            .function = leaves[i], .eax = ~0U, .ebx = ~0U, .ecx = ~0U, .edx = ~0U};
    host.entries[1].ecx &= ~(1U << 24);
    cpuid_for_guest(&host, 2, 3, &guest);

    assert_int_equal(leaf(&guest, 1, 0).ecx, 0xf7fa3203);     /* no VMX; the deadline timer added */
    assert_int_equal(leaf(&guest, 0x80000001, 0).ecx, 0x1e1); /* no SVM */
    assert_int_equal(leaf(&guest, 0xd, 0).eax, 0xe7);
    assert_int_equal(leaf(&guest, 0xa, 0).eax | leaf(&guest, 0x12, 0).eax, 0);
    assert_int_equal(leaf(&guest, 0x8000000a, 0).eax, 0);
    assert_int_equal(leaf(&guest, 1, 0).ebx >> 16, 0x0204);
    assert_int_equal(leaf(&guest, 0xb, 1).ebx, 3);
    assert_int_equal(leaf(&guest, 0xb, 1).edx, 2);
}

static void the_largest_mp_table_adds_up(UNUSED void **state)
{
    uint8_t table[MP_TABLE_SIZE] = {0};
    unsigned pointer_sum = 0;
    unsigned body_sum = 0;

    mp_table_write(table, MONITOR_CPUS_MAX);
    unsigned length = table[20] | (unsigned)table[21] << 8;
    assert_int_equal(length, 44 + 20 * MONITOR_CPUS_MAX + (2 + DEVICE_COUNT) * 8);
    for (unsigned i = 0; i < 16 + length; i++)
        *(i < 16 ? &pointer_sum : &body_sum) += table[i];
    assert_int_equal(pointer_sum % 256, 0);
    assert_int_equal(body_sum % 256, 0);
}

struct tiny_kernel {
    Elf64_Ehdr header;
    Elf64_Phdr load, notes;
    Elf64_Nhdr note;
    char owner[4];
    uint32_t entry;
    char code[4];
};

static const struct tiny_kernel good = {
    .header = {.e_ident = ELFMAG "\2",
               .e_machine = EM_X86_64,
               .e_phnum = 2,
               .e_phoff = sizeof(Elf64_Ehdr),
               .e_phentsize = sizeof(Elf64_Phdr)},
    .load = {.p_type = PT_LOAD,
             .p_offset = offsetof(struct tiny_kernel, code),
             .p_paddr = MIB,
             .p_filesz = 4,
             .p_memsz = 16},
    .notes = {.p_type = PT_NOTE, .p_offset = offsetof(struct tiny_kernel, note), .p_filesz = 20},
    .note = {4, 4, 18},
    .owner = "Xen",
    .entry = MIB + 1,
    .code = "abc",
};

static uint8_t ram[2 * MIB];

static const char *load(const struct tiny_kernel *file, struct pvh_kernel *kernel)
{
    const struct guest_memory memory = {.regions = {{{0}, sizeof(ram), ram}}, .count = 1};
    SCOPED_FD int fd = memfd_create("kernel", MFD_CLOEXEC);
    static struct error err;

    assert_int_equal(fd_write_all(fd, file, sizeof(*file)), 0);
    return pvh_load(fd, &memory, kernel, &err) < 0 ? err.message : "";
}

static void a_kernel_is_loaded_where_it_says(UNUSED void **state)
{
    struct pvh_kernel kernel;

    assert_string_equal(load(&good, &kernel), "");
    assert_string_equal((char *)ram + MIB, "abc");
    assert_int_equal(kernel.entry, MIB + 1);
    assert_int_equal(kernel.end.value, MIB + 16);
}

#define assert_bad_kernel(field, value, words)                                                     \
    do {                                                                                           \
        struct tiny_kernel bad = good;                                                             \
        struct pvh_kernel kernel;                                                                  \
        bad.field = value;                                                                         \
        assert_contains(load(&bad, &kernel), words);                                               \
    } while (0)

static void a_bad_kernel_is_refused(UNUSED void **state)
{
    assert_bad_kernel(header.e_machine, EM_AARCH64, "not an x86-64");
    assert_bad_kernel(header.e_phnum, 1000, "not an x86-64");
    assert_bad_kernel(load.p_memsz, MIB + 1, "does not fit");
    assert_bad_kernel(load.p_filesz, 17, "does not fit");
    assert_bad_kernel(load.p_paddr, 0x6000, "does not fit");
    assert_bad_kernel(load.p_offset, 4096, "cannot load");
    assert_bad_kernel(notes.p_filesz, 5000, "notes");
    assert_bad_kernel(note.n_descsz, UINT32_MAX, "no PVH entry");
    assert_bad_kernel(entry, MIB + 16, "no PVH entry");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_edge_waits_for_its_line_to_be_unmasked),
        cmocka_unit_test(registers_past_the_last_route_do_nothing),
        cmocka_unit_test(a_host_with_every_feature_shows_only_the_listed_ones),
        cmocka_unit_test(the_largest_mp_table_adds_up),
        cmocka_unit_test(a_kernel_is_loaded_where_it_says),
        cmocka_unit_test(a_bad_kernel_is_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
