# Guests that misbehave. Tests put them in the place of the kernel or of the agent.

GUEST_FLAGS_x86_64 := -mgeneral-regs-only -mno-red-zone -fcf-protection=none
GUEST_FLAGS_aarch64 := -mgeneral-regs-only
GUEST_SOURCES := $(addprefix tests/guests/,$(ARCH)/start.S $(ARCH)/machine.c)

$(B)/tests/defects: GUEST_FLAGS = $(LANGUAGE) -O1 -ffreestanding -fno-pie -fno-stack-protector \
	$(GUEST_FLAGS_$(ARCH)) $(GUEST_SOURCES)
$(B)/tests/defects: tests/guests/defects.c tests/guests/machine.h $(GUEST_SOURCES) $(GUEST_START)
	$(link_guest)

ifeq ($(ARCH),x86_64)
$(B)/tests/interrupts: tests/guests/x86_64/interrupts.S $(GUEST_START)
	$(link_guest)

e2e-programs: $(B)/tests/interrupts
endif

$(B)/tests/rogue_agent: LDLIBS = -ljson-c
$(B)/tests/rogue_agent: $(B)/obj/tests/guests/rogue_agent.o $(LIBRARY)
	$(link_static)

e2e-programs: $(B)/tests/defects $(B)/tests/rogue_agent
