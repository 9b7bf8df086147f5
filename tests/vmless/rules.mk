# A second tree of mayfly's programs, whose qemu engine starts no VM: see engine.c.

VMLESS := $(B)/tests/vmless
VMLESS_SHIPPED := $(VMLESS)/lib/mayfly
VMLESS_HOSTS := $(VMLESS)/mayfly $(VMLESS_SHIPPED)/mayfly-supervisor
# Calls that only report success. `sync` would wait for all of the host's disks.
VMLESS_SKIPPED := setuid setgid setgroups chown fchown fchownat sync

$(VMLESS)/mayfly: $(call objects,vmm/cli/main.c $(B)/commands.c)
$(VMLESS_SHIPPED)/mayfly-supervisor: $(call objects,vmm/supervisor/main.c)
$(VMLESS_HOSTS): private LDLIBS = $(LIBRARY) -ljson-c -lcrypto $(MAYFLY_LIBS) \
	-Wl,--wrap=engine_qemu,--wrap=namespaces_set_up
$(VMLESS_HOSTS): $(call objects,tests/vmless/engine.c) $(LIBRARY)
	$(link_static)

$(VMLESS_SHIPPED)/vmless-agent: private LDLIBS = -ljson-c -lcrypto -Wl,--wrap=accept4 \
	$(foreach name,$(VMLESS_SKIPPED),-Xlinker --wrap=$(name) -Xlinker --defsym=__wrap_$(name)=succeed)
$(VMLESS_SHIPPED)/vmless-agent: $(call objects,tests/vmless/agent.c) $(LIBRARY)
	$(link_static)

# The other files are hard links, since a program finds its tree through /proc/self/exe.
.PHONY: vmless
vmless: all $(VMLESS_HOSTS) $(VMLESS_SHIPPED)/vmless-agent
	@find $(SHIPPED) -maxdepth 1 -type f ! -name mayfly-supervisor -exec ln -ft $(VMLESS_SHIPPED) {} +

e2e-programs: vmless
