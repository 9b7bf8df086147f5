# arm64's tests, on any machine. On x86-64 they are built in build/aarch64 and run in the lab.

.PHONY: test-arm64 test-arm64-short arm64-short-programs arm64-guest

# What most depends on the architecture: boot, clones, saving, the GIC, the filters and the image.
# It also has libvirt use KVM.
ARM64_SHORT := $(addprefix tests/e2e/,test_aarch64.py test_snapshots.py \
	test_e2b_snapshots.py::test_an_image_records_its_warm_up \
	test_libvirt.py::test_verify_finds_qemu_and_says_whether_it_is_kept_apart)

# The lab's /tmp takes users' extended attributes only from Linux 6.6.
ARM64_XATTRS := root_folder_by_an_ordinary_user or root_folder_equals_its_tar
# These run again on a host whose pages are larger than the guest's.
ARM64_PAGES := snapshots or test_isolation or several_cpus

arm64-short-programs: all $(addprefix $(B)/tests/,snapshots defects)

# In the lab, the qemu engine is emulation within emulation, and Linux misses its boot deadline. So
# that engine's arm64 machine is tested from here: this machine's programs, with arm64's guest.
ARM64_GUEST := $(B)/arm64-guest
ARM64_GUEST_FILES := vmlinux initramfs default.sqfs default.json
on_arm64_guest = ARCH=aarch64 MAYFLY_TEST_BUILD=$(ARM64_GUEST) tests/run --engine qemu \
	$(addprefix tests/e2e/,$1)

# These need that engine, so they run only here.
ARM64_OUTSIDE := test_e2b_snapshots.py::test_emulation_cannot_pause \
	test_engines.py::test_qemu_may_be_found_through_a_link
in_arm64_lab = tests/run --arch aarch64 $(ARM64_OUTSIDE:%=--deselect=%)

$(ARM64_GUEST)/mayfly: LDLIBS = -ljson-c -lcrypto $(MAYFLY_LIBS)
$(ARM64_GUEST)/mayfly: $(call objects,vmm/engine/aarch64/arch.c vmm/cli/main.c $(B)/commands.c) \
		$(LIBRARY)
	$(link_static)

$(ARM64_GUEST)/mayfly-serve: $(call objects,vmm/engine/aarch64/arch.c vmm/server/main.c) $(LIBRARY)
	$(link_server)

arm64-guest: all $(ARM64_GUEST)/mayfly $(ARM64_GUEST)/mayfly-serve
	@mkdir -p $(ARM64_GUEST)/lib/mayfly $(ARM64_GUEST)/tests
	@find $(SHIPPED) -maxdepth 1 -type f -exec ln -ft $(ARM64_GUEST)/lib/mayfly {} +
	@ln -f $(ARM64_GUEST)/mayfly-serve $(ARM64_GUEST_FILES:%=build/aarch64/lib/mayfly/%) \
		$(ARM64_GUEST)/lib/mayfly
	@ln -f build/aarch64/tests/defects $(ARM64_GUEST)/tests

ifeq ($(HOST_ARCH),aarch64)
test-arm64: test
test-arm64-short:
else
test-arm64:
	@tools/setup test arm64
	@$(MAKE) -j$(JOBS) ARCH=aarch64 test-programs
	@$(MAKE) -j$(JOBS) arm64-guest
	@tools/lab --arch aarch64 -- sh -c '$(call run_units,build/obj/tests/unit/*_test \
		build/obj/tests/unit/aarch64/*_test)' </dev/null
	@$(call on_arm64_guest,test_aarch64.py test_guest.py test_isolation.py test_terminal.py \
		test_hostile_guest.py::test_a_hostile_kernel $(ARM64_OUTSIDE))
	@$(in_arm64_lab) -k 'not ($(ARM64_XATTRS))'
	@LAB_KERNEL=6.12-16k $(in_arm64_lab) -k '$(ARM64_XATTRS) or $(ARM64_PAGES)'

test-arm64-short:
	@tools/setup test arm64
	@$(MAKE) -j$(JOBS) ARCH=aarch64 arm64-short-programs
	@$(MAKE) -j$(JOBS) arm64-guest
	@$(call on_arm64_guest,test_aarch64.py)
	@tests/run --arch aarch64 $(ARM64_SHORT) -k 'not whole_arm64_debian'
endif
