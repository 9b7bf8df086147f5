# make            build build/mayfly and what it ships with; installs nothing
# make demo       install missing packages, build, and read an invoice in a microVM
# make check      build what has changed, and run the quick tests: about a minute
# make test       install missing packages, build, and run the tests on both engines
# make test-all   that, and the slow tests, libvirt, arm64, the fuzzers, packages and the cluster
# make lint       check formatting and run the static analysers
# make install    install under PREFIX (/usr/local) and DESTDIR; make uninstall undoes it
# make deb        build a Debian package; make test-package tries it on a clean Debian
# make bench      measure start-up against QEMU and bubblewrap
#
# `make ARCH=aarch64` on x86-64 builds for arm64, in build/aarch64.
# Each top-level folder has its own rules.mk.

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean FORCE

ARCHES := x86_64 aarch64
HOST_ARCH := $(shell uname -m)
ARCH := $(HOST_ARCH)
JOBS := $(shell nproc)
$(if $(filter $(ARCH),$(ARCHES)),,$(error there is no build for $(ARCH): choose one of $(ARCHES)))

# HOST_CC makes the programs that the build itself runs. CROSS goes before the name of a binutil.
ifeq ($(ARCH),$(HOST_ARCH))
B := build
HOST_CC := $(CC)
else
B := build/$(ARCH)
HOST_CC := cc
CROSS := $(ARCH)-linux-gnu-
$(if $(shell command -v $(CROSS)gcc),,$(error $(CROSS)gcc is missing: run tools/setup arm64))
$(if $(filter demo check test test-all test-long test-unit test-e2e soak bench lint fuzz%,$(MAKECMDGOALS)), \
	$(error this machine cannot run what it builds for $(ARCH): use make test-arm64))
SYSROOT := $(shell tools/sysroot $(ARCH))
$(if $(SYSROOT),,$(error cannot get the libraries for $(ARCH)))
CC := $(CROSS)gcc --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib/$(ARCH)-linux-gnu
AR := $(CROSS)ar
# Changes with the libraries, so that everything is built again.
SYSROOT_STAMP := $(B)/sysroot-name
$(shell mkdir -p $(B); echo $(SYSROOT) | cmp -s - $(SYSROOT_STAMP) || echo $(SYSROOT) >$(SYSROOT_STAMP))
endif
SHIPPED := $(B)/lib/mayfly
PYTHON := /usr/bin/python3

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Werror -Wconversion -Wshadow -Wformat=2 -Wundef -Wvla -Wwrite-strings \
	-Wstrict-prototypes -Wmissing-prototypes -Wpointer-arith -Wimplicit-fallthrough
LANGUAGE := -std=c17 -D_GNU_SOURCE -I. -Ivmm/jail/filters/$(ARCH)
HARDENING_x86_64 := -fcf-protection
HARDENING_aarch64 := -mbranch-protection=standard
HARDENING := -fPIE -fstack-protector-strong -fstack-clash-protection -U_FORTIFY_SOURCE \
	-D_FORTIFY_SOURCE=3 -fno-strict-aliasing $(HARDENING_$(ARCH))
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -U_FORTIFY_SOURCE -O1

COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(HARDENING) -ffunction-sections -fdata-sections \
	$(CPPFLAGS) $(CFLAGS) -MMD -MP
LINK = $(CC) $(CFLAGS) $(LDFLAGS) -Wl,-z,relro,-z,now,-z,noexecstack,--gc-sections

# $(call step,VERB): starts a recipe. V=1 shows whole commands.
Q := $(if $(V),,@)
step = @mkdir -p $(@D) $(if $(V),,&& printf '  %-5s %s\n' $1 $@)
objects = $(patsubst %.c,$(B)/obj/%.o,$1)
sanitized = $(patsubst %.c,$(B)/san/%.o,$1)

# The recipe of a static executable, which starts with no loader. Jails run it as another user.
define link_static
$(call step,LD)
$(Q)$(LINK) -static-pie -o $@ $(filter %.o %.a,$^) $(LDLIBS) && chmod 755 $@
endef

all:

# The rules files add to LIBRARY_SOURCES. A program takes from the archive only what it calls.
LIBRARY := $(B)/obj/libmayfly.a
SANITIZED_LIBRARY := $(B)/san/libmayfly.a
LIBRARY_SOURCES :=
LIBRARY_LIBS := -ljson-c -lcrypto
MAYFLY_LIBS :=
include $(wildcard $(addsuffix /rules.mk,vmm vmm/* vmm/*/* virtio guest-agent images tools tests))

$(LIBRARY): $(call objects,$(LIBRARY_SOURCES))
$(SANITIZED_LIBRARY): $(call sanitized,$(LIBRARY_SOURCES))
$(LIBRARY) $(SANITIZED_LIBRARY): $(B)/library-sources
	$(call step,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $(filter %.o,$^)
	@# The linker would silently take the first of two functions with one name.
	$(Q)! $(CROSS)nm -g --defined-only $@ | awk '$$2 == "T" { print "defined twice: " $$3 }' | sort | uniq -d | grep .

# Changes when a source file is added or removed, so that no stale object stays in an archive.
$(B)/library-sources: FORCE
	@mkdir -p $(@D) && echo $(LIBRARY_SOURCES) | cmp -s - $@ || echo $(LIBRARY_SOURCES) >$@

$(B)/obj/%.o: %.c Makefile $(SYSROOT_STAMP)
	$(call step,CC)
	$(Q)$(COMPILE) -c -o $@ $<

$(B)/san/%.o: %.c Makefile
	$(call step,CC)
	$(Q)$(COMPILE) $(SANITIZERS) -c -o $@ $<

clean:
	rm -rf $(B)

-include $(shell find $(B)/obj $(B)/san -type f -name '*.d' 2>/dev/null)
