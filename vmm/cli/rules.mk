# The mayfly command.

COMMANDS := $(sort $(basename $(notdir $(wildcard vmm/cli/commands/*.c))))
LIBRARY_SOURCES += $(wildcard vmm/cli/commands/*.c)

$(B)/commands.c: $(B)/library-sources
	$(call step,GEN)
	$(Q)printf '%s\n' '#include "vmm/cli/command.h"' \
		$(COMMANDS:%='extern const struct command command_%;') \
		'const struct command *const commands[] = {$(COMMANDS:%=&command_%,) NULL};' >$@

$(B)/mayfly: LDLIBS = -ljson-c -lcrypto $(MAYFLY_LIBS)
$(B)/mayfly: $(call objects,vmm/cli/main.c $(B)/commands.c) $(LIBRARY)
	$(link_static)

all: $(B)/mayfly
