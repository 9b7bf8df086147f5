# The server. Its files are in the archive, but only its own executable links their libraries.

LIBRARY_SOURCES += $(wildcard vmm/server/api/native/*.c vmm/server/api/e2b/*.c vmm/server/ports/*.c)
LIBRARY_SOURCES += $(wildcard vmm/server/api/e2b/templates/*.c)
# Guests' responses are read by the broker's parser.
LIBRARY_SOURCES += vmm/egress/proxy/http.c
LIBRARY_LIBS += -lhttp_parser

# See wrap.h.
SERVER_WRAPS = $$(sed -n 's/^WRAP([^,]*, \([a-z0-9_]*\),.*/-Wl,--wrap=\1/p' vmm/server/*_calls.c)

define link_server
$(call step,LD)
$(Q)$(LINK) -pie -o $@ $^ $(SERVER_WRAPS) -Wl,--as-needed -lmicrohttpd -lcurl -lsqlite3 $(LIBRARY_LIBS) && chmod 755 $@
endef

$(SHIPPED)/mayfly-serve: $(B)/obj/vmm/server/main.o $(LIBRARY)
	$(link_server)

$(SHIPPED)/openapi.json: vmm/server/api/native/openapi.json
	$(call step,COPY)
	$(Q)install -m 644 $< $@

all: $(SHIPPED)/mayfly-serve $(SHIPPED)/openapi.json
