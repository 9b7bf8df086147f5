# The host side.

FILTER_SOURCES := $(patsubst vmm/jail/filters/%,$(B)/filters/%,$(wildcard vmm/jail/filters/*.c))
LIBRARY_SOURCES += $(FILTER_SOURCES) $(filter-out vmm/jail/rules.c vmm/verify/% %/main.c, \
	$(wildcard vmm/*/*.c vmm/*/$(ARCH)/*.c))

$(B)/filters/rules.o: vmm/jail/rules.c vmm/jail/rules.h vmm/jail/seccomp.h
	$(call step,CC)
	$(Q)$(HOST_CC) $(LANGUAGE) $(WARNINGS) -c -o $@ $<

# The rules get their constants from the target's headers, and then become a program that runs here.
$(FILTER_SOURCES): $(B)/filters/%.c: $(B)/obj/vmm/jail/filters/%.o $(B)/filters/rules.o
	$(call step,BPF)
	$(Q)$(CC) $(LANGUAGE) -E -o $(B)/filters/$*.i vmm/jail/filters/$*.c
	$(Q)$(HOST_CC) -o $(B)/filters/$* $(B)/filters/$*.i $(B)/filters/rules.o -lseccomp
	$(Q)$(B)/filters/$* $* $(ARCH) >$@

MONITOR_LIBS_aarch64 := -lfdt
$(SHIPPED)/mayfly-monitor: LDLIBS = $(MONITOR_LIBS_$(ARCH))
$(SHIPPED)/mayfly-monitor: $(B)/obj/vmm/monitor/main.o $(LIBRARY)
	$(link_static)

$(B)/monitor-lines.txt: $(SHIPPED)/mayfly-monitor tools/monitor-lines
	$(Q)NM=$(CROSS)nm tools/monitor-lines $< $(B)/obj/vmm/monitor/main.o $(call objects,$(LIBRARY_SOURCES)) >$@

.PHONY: monitor-lines
monitor-lines: $(B)/monitor-lines.txt
	@cat $<
e2e-programs: $(B)/monitor-lines.txt

# The recipe of a tiny guest, written in assembly, in the format of its architecture's kernel.
GUEST_LAYOUT_x86_64 := -Ttext=0x101000,--section-start=.note.pvh=0x100000
GUEST_LAYOUT_aarch64 := -Ttext=0x40080000
GUEST_FORMAT_aarch64 := -O binary
define link_guest
$(call step,GUEST)
$(Q)$(CC) -I. $(GUEST_FLAGS) -nostdlib -static -no-pie -Wl,-N,$(GUEST_LAYOUT_$(ARCH)) \
	-Wl,--build-id=none,--no-warn-rwx-segments -o $@ $< && chmod 644 $@
$(if $(GUEST_FORMAT_$(ARCH)),$(Q)$(CROSS)objcopy $(GUEST_FORMAT_$(ARCH)) $@)
endef
GUEST_START := vmm/engine/$(ARCH)/guest.inc

$(SHIPPED)/probe: vmm/engine/$(ARCH)/probe.S $(GUEST_START)
	$(link_guest)

all: $(SHIPPED)/mayfly-monitor $(SHIPPED)/probe
