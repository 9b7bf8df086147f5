# The broker and its gateway. Both are dynamic, so that the system's OpenSSL updates reach them.

$(SHIPPED)/mayfly-broker: LDLIBS = -lssl -lcrypto -lhttp_parser -lnghttp2 -ljson-c -lz
$(SHIPPED)/mayfly-broker: $(call objects,$(wildcard vmm/egress/proxy/*.c)) $(LIBRARY)
$(SHIPPED)/mayfly-gateway: LDLIBS = -lssl -lcrypto -ljson-c
$(SHIPPED)/mayfly-gateway: $(call objects,$(wildcard vmm/egress/gateway/*.c)) $(LIBRARY)
$(SHIPPED)/mayfly-broker $(SHIPPED)/mayfly-gateway:
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $(filter %.o,$^) $(LIBRARY) $(LDLIBS) && chmod 755 $@

all: $(SHIPPED)/mayfly-broker $(SHIPPED)/mayfly-gateway
