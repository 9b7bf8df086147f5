# Builds of mayfly's programs with defences taken out, against which `mayfly verify` must fail.
# The linker puts each __wrap_NAME in the place of NAME, so the product has no switch for this.

WEAKENED := $(addprefix $(B)/tests/weakened-,mayfly broker gateway monitor supervisor serve fetch \
	probe)
WEAKENED_PARTS := task host copies records
wrapping = $$(sed -n 's/^WRAP([^,]*, \([a-z0-9_]*\),.*/-Wl,--wrap=\1/p' $(1:%=tests/weakened/%.c))

$(B)/tests/weakened-mayfly: LDLIBS = -ljson-c -lcrypto $(MAYFLY_LIBS) $(call wrapping,$(WEAKENED_PARTS))
$(B)/tests/weakened-mayfly: $(call objects,vmm/cli/main.c $(B)/commands.c \
		$(WEAKENED_PARTS:%=tests/weakened/%.c)) $(LIBRARY)
	$(link_static)

$(B)/tests/weakened-broker: $(call objects,tests/weakened/broker.c tests/weakened/grant.c \
		$(wildcard vmm/egress/proxy/*.c)) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ $(call wrapping,broker grant) -lssl -lcrypto -lhttp_parser -lnghttp2 \
		-ljson-c -lz && chmod 755 $@

$(B)/tests/weakened-gateway: $(call objects,tests/weakened/gateway.c tests/weakened/grant.c \
		$(wildcard vmm/egress/gateway/*.c)) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ $(call wrapping,gateway grant) -lssl -lcrypto -ljson-c && chmod 755 $@

$(B)/tests/weakened-monitor: LDLIBS = $(MONITOR_LIBS_$(ARCH)) $(call wrapping,monitor)
$(B)/tests/weakened-monitor: $(call objects,tests/weakened/monitor.c vmm/monitor/main.c) $(LIBRARY)
	$(link_static)

$(B)/tests/weakened-supervisor: LDLIBS = -ljson-c -lcrypto $(MAYFLY_LIBS) $(call wrapping,supervisor)
$(B)/tests/weakened-supervisor: $(call objects,tests/weakened/supervisor.c vmm/supervisor/main.c) \
		$(LIBRARY)
	$(link_static)

$(B)/tests/weakened-serve: $(call objects,tests/weakened/serve.c tests/weakened/serve_attempts.c \
		tests/weakened/serve_sessions.c vmm/server/main.c) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ $(call wrapping,serve serve_attempts serve_sessions) $(SERVER_WRAPS) \
		-Wl,--as-needed -lmicrohttpd -lcurl -lsqlite3 $(LIBRARY_LIBS)

$(B)/tests/weakened-fetch: $(call objects,tests/weakened/fetch.c) $(call image_helper,fetch) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ $(call wrapping,fetch) -lcurl -ljson-c -lcrypto

$(B)/tests/weakened-probe: LDLIBS = -s -ljson-c -lcrypto $(call wrapping,probe)
$(B)/tests/weakened-probe: $(call objects,tests/weakened/probe.c $(wildcard vmm/verify/probe/*.c) \
		vmm/verify/token.c) $(LIBRARY)
	$(link_static)
