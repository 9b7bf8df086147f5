# `mayfly verify`, which needs TLS for its mock upstream, and the probe that it runs in guests.

VERIFY_SOURCES := $(wildcard vmm/verify/*.c vmm/verify/checks/*.c) vmm/egress/proxy/authority.c

$(SHIPPED)/mayfly-verify: $(call objects,$(VERIFY_SOURCES)) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ -lcurl -lssl -lcrypto -ljson-c -lz $(MAYFLY_LIBS) && chmod 755 $@

# Stripped, since it is copied into every guest.
$(SHIPPED)/verify-probe: LDLIBS = -s -ljson-c -lcrypto
$(SHIPPED)/verify-probe: $(call objects,$(wildcard vmm/verify/probe/*.c) vmm/verify/token.c) $(LIBRARY)
	$(link_static)

all: $(SHIPPED)/mayfly-verify $(SHIPPED)/verify-probe
