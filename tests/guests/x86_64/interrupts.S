/*
 * A guest that takes timer interrupts in a loop that allows them at one instruction, and says
 * whether each came there. An idle Linux relies on that: see tools/lab.d/mend_svm.c.
 */
#include "vmm/engine/x86_64/guest.inc"

#define ROUNDS 1000
#define VECTOR 0x40
#define APIC_BASE 0x1b
#define APIC_EOI 0x80b
#define APIC_SPURIOUS 0x80f
#define APIC_TIMER 0x832
#define APIC_COUNT 0x838
/* In ticks of 2 ns. An emulated host needs this long to get back into the guest. */
#define DELAY 500000

.macro set_msr number, value
    mov     $\number, %ecx
    mov     $\value, %eax
    xor     %edx, %edx
    wrmsr
.endm

guest_main:
    mov     $interrupt, %eax
    mov     %ax, gate
    shr     $16, %eax
    mov     %ax, gate + 6
    lidt    idt_pointer
    set_msr APIC_BASE, 0xfee00d00   /* the first processor's, enabled, as an x2APIC */
    set_msr APIC_SPURIOUS, 0x1ff
    set_msr APIC_TIMER, VECTOR
    mov     $ROUNDS, %ebx
    set_msr APIC_COUNT, DELAY

1:  sti
shadowed:
    nop
allowed:
    cli
    test    %ebx, %ebx
    jg      1b
    mov     $all_well, %esi
report:
    call    guest_print
    jmp     guest_stop

interrupt:
    mov     $too_early, %esi
    cmpq    $shadowed, (%rsp)
    je      report
    mov     $while_masked, %esi
    cmpq    $allowed, (%rsp)
    jne     report
    dec     %ebx
    set_msr APIC_EOI, 0
    set_msr APIC_COUNT, DELAY
    andq    $~0x200, 16(%rsp)       /* returns with interrupts masked, so that the loop goes on */
    iretq

all_well:
    .asciz  "each interrupt came where it was allowed\n"
too_early:
    .asciz  "an interrupt came straight after STI\n"
while_masked:
    .asciz  "an interrupt came while they were masked\n"

    .balign 16
idt:
    .fill   VECTOR * 16
gate:
    .word   0, 8, 0x8e00, 0, 0, 0, 0, 0
idt_pointer:
    .word   idt_pointer - idt - 1
    .quad   idt
