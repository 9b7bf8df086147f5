# The server. Its files are in the archive, but only its own executable links their libraries.

LIBRARY_SOURCES += $(wildcard vmm/service/native/*.c vmm/service/e2b/*.c)

define link_server
$(call step,LD)
$(Q)$(LINK) -pie -o $@ $^ -Wl,--as-needed -lmicrohttpd -lcurl $(LIBRARY_LIBS) && chmod 755 $@
endef

$(SHIPPED)/mayfly-serve: $(B)/obj/vmm/service/main.o $(LIBRARY)
	$(link_server)

$(SHIPPED)/openapi.json: vmm/service/native/openapi.json
	$(call step,COPY)
	$(Q)install -m 644 $< $@

all: $(SHIPPED)/mayfly-serve $(SHIPPED)/openapi.json
