# The libvirt engine. Only mayfly-libvirt links the library, and is left out where that is missing.

LIBVIRT_HELPER_SOURCES := $(wildcard vmm/engine/libvirt/helper/*.c)
LIBRARY_SOURCES += $(wildcard vmm/engine/libvirt/*.c)

$(SHIPPED)/mayfly-libvirt: $(call objects,$(LIBVIRT_HELPER_SOURCES)) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ -lvirt -ljson-c -lz && chmod 755 $@

ifneq ($(shell $(CC) -print-file-name=libvirt.so),libvirt.so)
all: $(SHIPPED)/mayfly-libvirt
endif
