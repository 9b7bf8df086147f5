/*
 * The Intel lab's boot sector. It copies the unpacked kernel and the initramfs from the third ATA
 * disk to memory, and enters the kernel by its PVH entry. Reading a bzImage through the BIOS and
 * unpacking it would take minutes.
 *
 * The build defines ENTRY, SECTORS, INITRAMFS_OFFSET, INITRAMFS_SIZE and COMMAND_LINE.
 */
#define KERNEL 0x1000000
#define MEMORY_SIZE 0x80000000
#define ATA 0x170

	.code16
	.globl _start
_start:
	cli
	xor %ax, %ax
	mov %ax, %ds
	mov $2, %al /* opens the A20 gate */
	out %al, $0x92
	lgdt gdt_pointer
	mov $1, %eax /* protected mode, with caches on */
	mov %eax, %cr0
	ljmp $8, $protected

	.code32
protected:
	mov $16, %ax
	mov %ax, %ds
	mov %ax, %es
	mov %ax, %ss
	mov $KERNEL, %edi
	xor %ebx, %ebx
next_request:
	mov $ATA + 2, %dx /* the count, then the number in 28 bits, then the command */
	mov $128, %al
	out %al, %dx
	lea 0xe0000000(%ebx), %eax
	mov $4, %ecx
1:	inc %edx
	out %al, %dx
	shr $8, %eax
	loop 1b
	inc %edx
	mov $0x20, %al /* READ SECTORS */
	out %al, %dx
2:	in %dx, %al
	and $0x88, %al /* until it has data, and is not busy */
	cmp $0x08, %al
	jne 2b
	mov $ATA, %dx
	mov $128, %cl
	rep insl
	add $7, %edx
	inc %ebx
	test $127, %bl
	jnz 2b
	cmp $SECTORS, %ebx
	jb next_request

	mov $start_info, %ebx
	mov $ENTRY, %eax
	jmp *%eax

	.balign 8
gdt:
	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff /* flat code and data */
gdt_pointer:
	.word 23
	.long gdt

	.balign 8
start_info:
	.long 0x336ec578, 1, 0, 1 /* magic, version, flags, number of modules */
	.quad module, command_line, 0, memory_map
	.long 3, 0
module:
	.quad KERNEL + INITRAMFS_OFFSET, INITRAMFS_SIZE, 0, 0
memory_map: /* start, size and kind. The BIOS keeps its ACPI tables in the last 64 KiB. */
	.quad 0, 0x9f000, 1
	.quad 0x100000, MEMORY_SIZE - 0x110000, 1
	.quad MEMORY_SIZE - 0x10000, 0x10000, 3
command_line:
	.asciz COMMAND_LINE

	.org 510
	.word 0xaa55
