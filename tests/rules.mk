# Tests and static checks.

.PHONY: check test test-all test-long test-libvirt test-intel soak
.PHONY: test-programs e2e-programs test-clients test-unit test-sanitized test-e2e
.PHONY: lint lint-includes lint-c lint-scripts format

check:
	@tools/setup test
	@$(MAKE) -j$(JOBS) e2e-programs test-sanitized
	@tests/run --check -q

test:
	@tools/setup test
	@$(MAKE) -j$(JOBS) e2e-programs test-unit
	@tests/run

# One part at a time, and every part even if one fails.
test-all:
	@$(MAKE) -j1 --keep-going test test-long test-fuzz test-libvirt test-intel test-arm64 \
		test-package test-cluster soak

test-long:
	@tools/setup test deb browser containers
	@$(MAKE) -j$(JOBS) e2e-programs
	@tests/run --long

test-libvirt:
	@tools/setup test libvirt
	@$(MAKE) -j$(JOBS) e2e-programs
	@tests/run --engine libvirt

# What most depends on the processor's maker: boot, clones, saving, and the features on offer.
INTEL_TESTS := $(addprefix tests/e2e/,test_isolation.py::test_no_network \
	test_isolation.py::test_clones_share_no_randomness \
	test_engines.py::test_the_kernel_boots_without_a_warning_and_with_vectors \
	test_x86_64.py::test_a_snapshot_cannot_turn_on_nested_virtualisation \
	test_snapshots.py::test_copies_keep_processes_memory_and_disk_and_then_diverge)

test-intel:
ifeq ($(HOST_ARCH),x86_64)
	@tools/setup test intel
	@$(MAKE) -j$(JOBS) all $(B)/tests/snapshots
	@tests/run --cpu intel $(INTEL_TESTS)
endif

soak:
	@tools/setup test
	@$(MAKE) -j$(JOBS) vmless
	@tests/run --engine qemu tests/e2e/soak_restart.py -s
	@tests/run --engine kvm tests/e2e/soak.py -s

# Each tests/unit/NAME_test.c is a program, built plain and under ASan and UBSan. The other files
# there are shared by all of them. Those in an architecture's folder are built only for it.
UNIT_SOURCES := $(wildcard tests/unit/*_test.c tests/unit/$(ARCH)/*_test.c)
UNIT_SUPPORT := $(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/*.c))
UNIT_TESTS := $(UNIT_SOURCES:%.c=$(B)/obj/%) $(if $(CROSS),,$(UNIT_SOURCES:%.c=$(B)/san/%))
UNIT_LINK = $(filter %.o,$^) $(filter %.a,$^) $(WRAPS) -Wl,--as-needed $(LIBRARY_LIBS) \
	$(MONITOR_LIBS_$(ARCH)) -lcmocka

# These tests run a supervisor with no VM: see tests/unit/simulation/fixture.h.
SIMULATED := $(patsubst %,tests/unit/%_test,output_log process session store)
SIMULATION := $(wildcard tests/unit/simulation/*.c)
SIMULATION_WRAPS := $(patsubst %,-Xlinker --wrap=%,poll __poll_chk clock_gettime chdir vm_start \
	recorder_start paths_open_shipped jail_confine_self)
$(SIMULATED:%=$(B)/obj/%): $(call objects,$(SIMULATION))
$(SIMULATED:%=$(B)/san/%): $(call sanitized,$(SIMULATION))
$(SIMULATED:%=$(B)/obj/%) $(SIMULATED:%=$(B)/san/%): private WRAPS = $(SIMULATION_WRAPS)

# The gateway's files are not in the library.
PARENT_TUNNEL := $(addprefix vmm/egress/gateway/,dial.c parent_tunnel.c)
$(B)/obj/tests/unit/parent_tunnel_test: $(call objects,$(PARENT_TUNNEL))
$(B)/san/tests/unit/parent_tunnel_test: $(call sanitized,$(PARENT_TUNNEL))

$(B)/obj/%_test: $(B)/obj/%_test.o $(call objects,$(UNIT_SUPPORT)) $(LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) -o $@ $(UNIT_LINK)

$(B)/san/%_test: $(B)/san/%_test.o $(call sanitized,$(UNIT_SUPPORT)) $(SANITIZED_LIBRARY)
	$(call step,LD)
	$(Q)$(LINK) $(SANITIZERS) -o $@ $(UNIT_LINK)

# Each tests/programs/NAME.c is a static program that tests run, on the host or in a guest.
TEST_PROGRAMS := $(patsubst tests/programs/%.c,$(B)/tests/%,$(wildcard tests/programs/*.c))

$(TEST_PROGRAMS): LDLIBS = $(LIBRARY_LIBS) -lm
$(TEST_PROGRAMS): $(B)/tests/%: $(B)/obj/tests/programs/%.o $(LIBRARY)
	$(link_static)

# Each tests/preload/NAME.c stands in for a part of libc.
TEST_PRELOADS := $(patsubst tests/preload/%.c,$(B)/tests/%.so,$(wildcard tests/preload/*.c))

$(TEST_PRELOADS): $(B)/tests/%.so: tests/preload/%.c
	$(call step,CC)
	$(Q)$(COMPILE) -fPIC -shared -o $@ $<

include tests/weakened/rules.mk
include tests/vmless/rules.mk

# All that the end-to-end tests run.
e2e-programs: all test-clients $(WEAKENED) $(TEST_PROGRAMS) $(TEST_PRELOADS)
test-programs: e2e-programs $(UNIT_TESTS)

run_units = for test in $1; do \
		$$test >$$test.log 2>&1 || { cat $$test.log; echo "$$test failed"; exit 1; }; \
		echo "$$(grep "^\[  PASSED" $$test.log) $$test"; \
	done

$(UNIT_TESTS:%=%.run): %.run: % FORCE
	@$(call run_units,$<)

test-unit: $(UNIT_TESTS:%=%.run)
test-sanitized: $(filter $(B)/san/%,$(UNIT_TESTS:%=%.run))

# The lab of another architecture has its own copies of Node and the registry.
test-clients:
	@tests/clients/install
	@mkdir -p $(B)/tests
ifdef CROSS
	@ln -sfn /usr/bin/node $(B)/node
	@ln -sfn /usr/bin/docker-registry $(B)/tests/docker-registry
else
	@root=$$(tests/unpack docker-registry) && ln -sfn "$$root/usr/bin/docker-registry" $(B)/tests
endif

test-e2e: e2e-programs
	@tests/run

SOURCES = $(shell find vmm virtio guest-agent images tools tests .ci -type f \
	-not -path '*/__pycache__/*' -not -path '*/node_modules/*' \
	-not -path 'tools/clients/python/build/*' 2>/dev/null)
C_FILES = $(filter %.c %.h,$(SOURCES))
PYTHON_FILES = $(filter %.py,$(SOURCES)) tools/lab
SHELL_FILES = $(shell grep -lE '^#(!.*[/ ](ba)?sh$$| shellcheck shell)' \
	$(filter-out %.c %.h %.py %.md,$(SOURCES)))

lint: lint-includes lint-c lint-scripts

lint-includes:
	@$(PYTHON) tools/check_includes.py $(C_FILES) $(filter %.S,$(SOURCES))

# One stamp for each file, redone when its object is.
$(B)/tidy/%.ok: %.c $(B)/obj/%.o .clang-tidy
	$(call step,TIDY)
	$(Q)clang-tidy --quiet $< -- $(LANGUAGE) >$@ 2>&1 || { cat $@; exit 1; }

# The other architecture's files have no object here, and are read with its own headers.
# OpenSSL's settings are installed only for this one.
FOREIGN_ARCH := $(filter-out $(ARCH),$(ARCHES))
FOREIGN_C := $(wildcard $(addsuffix /$(FOREIGN_ARCH)/*.c,vmm/* tests/*))
$(FOREIGN_C:%.c=$(B)/tidy/%.ok): $(B)/tidy/%.ok: %.c .clang-tidy \
		$(wildcard $(addsuffix /*.h,virtio vmm/base vmm/engine vmm/monitor vmm/*/$(FOREIGN_ARCH)))
	$(call step,TIDY)
	$(Q)clang-tidy --quiet $< -- $(LANGUAGE) --target=$(FOREIGN_ARCH)-linux-gnu \
		-isystem /usr/$(FOREIGN_ARCH)-linux-gnu/include -idirafter /usr/include/$(ARCH)-linux-gnu \
		>$@ 2>&1 || { cat $@; exit 1; }

# cppcheck does not model __attribute__((cleanup)), so it takes every scoped descriptor for a leak.
# It also takes the buffer that message_receive() fills for one that it reads.
lint-c: $(patsubst %.c,$(B)/tidy/%.ok,$(filter %.c,$(C_FILES)))
	@clang-format --dry-run --Werror $(C_FILES)
	@mkdir -p $(B)/cppcheck
	@cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability --std=c11 \
		--suppress=resourceLeak --suppress=ctuuninitvar:vmm/base/message.c --inline-suppr \
		--library=posix --library=gnu --library=bsd \
		-D__GNUC__ $(filter -I%,$(LANGUAGE)) -j$(JOBS) --cppcheck-build-dir=$(B)/cppcheck \
		$(filter %.c,$(C_FILES))

lint-scripts:
	@shellcheck --external-sources $(SHELL_FILES)
	@$(PYTHON) -m flake8 $(PYTHON_FILES)
	@$(PYTHON) -m mypy --strict --cache-dir=$(B)/mypy $(filter-out tests/% tools/clients/%,$(PYTHON_FILES))

format:
	clang-format -i $(C_FILES)

include tests/fuzz/rules.mk
include tests/guests/rules.mk
include tests/arm64.mk
