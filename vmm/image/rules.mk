# The programs that fetch and convert images.

# The helpers' files that need no further library are in the archive, for the unit tests.
TESTED_IMAGE_SOURCES := $(addprefix vmm/image/,convert/node.c convert/rootfs.c fetch/challenge.c \
	fetch/credentials.c fetch/credential_helper.c)
LIBRARY_SOURCES += $(TESTED_IMAGE_SOURCES)
image_helper = $(call objects,$(filter-out $(TESTED_IMAGE_SOURCES),$(wildcard vmm/image/$1/*.c)))

$(SHIPPED)/mayfly-convert: LDLIBS = -larchive -lsquashfs -llz4 -lzstd -llzma -lbz2 -lz -ljson-c -lcrypto
$(SHIPPED)/mayfly-convert: $(call image_helper,convert) $(LIBRARY)
	$(link_static)

# Dynamic, as libcurl must be for name lookup and the system's TLS.
$(SHIPPED)/mayfly-fetch: $(call image_helper,fetch) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -pie -o $@ $^ -lcurl -ljson-c -lcrypto && chmod 755 $@

all: $(SHIPPED)/mayfly-convert $(SHIPPED)/mayfly-fetch
