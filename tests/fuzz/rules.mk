# Fuzz targets: libFuzzer, with ASan and UBSan.

.PHONY: fuzz-programs test-fuzz fuzz fuzz-coverage

FUZZ_CC ?= clang
FUZZ_SECONDS ?= 600
FUZZ_FLAGS_fuzz := -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -O1
FUZZ_FLAGS_coverage := -fsanitize=fuzzer -fprofile-instr-generate -fcoverage-mapping
FUZZ_TARGETS :=

# $(call fuzz_target,NAME,RUNS,SOURCES,LINK FLAGS). `make test-fuzz` gives it RUNS inputs. Only SOURCES
# are instrumented, which keeps the build short. The rest comes from the ordinary archive.
define fuzz_target
FUZZ_TARGETS += $1
FUZZ_RUNS_$1 := $2
FUZZ_SOURCES_$1 := $(wildcard tests/fuzz/$1_fuzz.c tests/fuzz/*/$1_fuzz.c $3) tests/fuzz/fuzz.c
FUZZ_LINK_$1 := $4
endef
comma := ,
wrap = -Wl$(comma)--wrap=$1

FUZZ_QUEUE := virtio/memory.c virtio/queue.c virtio/device.c
FUZZ_DRIVER := $(FUZZ_QUEUE) virtio/mmio.c tests/unit/driver.c
FUZZ_ECHO := $(FUZZ_QUEUE) tests/fuzz/echo.c
FUZZ_LINK := vmm/protocol/link.c vmm/base/fifo.c
FUZZ_JSON := vmm/base/document.c vmm/base/unicode.c vmm/base/faults.c
FUZZ_SUPERVISOR := $(SIMULATION) $(FUZZ_LINK) vmm/protocol/agent_process.c vmm/sandbox/control.c \
	$(filter-out $(patsubst %,vmm/supervisor/%.c,main warm_up),$(wildcard vmm/supervisor/*.c))
FUZZ_PLATFORM := $(addprefix vmm/monitor/x86_64/,ioapic.c platform.c)

$(eval $(call fuzz_target,queue,30000,$(FUZZ_QUEUE)))
$(eval $(call fuzz_target,mmio,20000,$(FUZZ_ECHO) virtio/mmio.c))
$(eval $(call fuzz_target,block,3000,$(FUZZ_DRIVER) virtio/block.c,-lcmocka))
$(eval $(call fuzz_target,vsock,2000,$(FUZZ_DRIVER) virtio/vsock*.c,-lcmocka))
$(eval $(call fuzz_target,vhost_user,5000,$(FUZZ_ECHO) virtio/vhost_user.c vmm/base/message.c))
ifeq ($(ARCH),x86_64)
$(eval $(call fuzz_target,ioapic,10000,$(FUZZ_PLATFORM),$(call wrap,ioctl)))
$(eval $(call fuzz_target,kernel,20000,virtio/memory.c vmm/monitor/$(ARCH)/pvh.c))
$(eval $(call fuzz_target,snapshot,5000,$(FUZZ_ECHO) $(FUZZ_PLATFORM) virtio/mmio.c \
	$(addprefix vmm/monitor/,snapshot.c $(ARCH)/cpuid.c $(ARCH)/state.c $(ARCH)/msr.c),$(call wrap,ioctl)))
endif
$(eval $(call fuzz_target,save_stream,3000,vmm/engine/snapshot_receive.c vmm/engine/snapshot_builder.c))
$(eval $(call fuzz_target,snapshot_file,2000,$(patsubst %,vmm/engine/snapshot_%.c,check flatten builder) \
	vmm/monitor/saved.c vmm/monitor/ram.c))
$(eval $(call fuzz_target,layer_stack,10000,vmm/base/layer_stack.c vmm/engine/root_disk.c \
	vmm/monitor/saved.c))
$(eval $(call fuzz_target,archive,10000,$(FUZZ_JSON) vmm/sandbox/archive.c vmm/sandbox/hashed_copy.c \
	vmm/image/record.c vmm/image/settings.c vmm/image/reference.c))
$(eval $(call fuzz_target,arm64_image,20000,vmm/monitor/aarch64/image.c))
$(eval $(call fuzz_target,arm64_snapshot,5000,$(patsubst %,vmm/monitor/aarch64/%.c,features gic \
	platform registers state),$(call wrap,ioctl)))
$(eval $(call fuzz_target,process,3000,$(FUZZ_SUPERVISOR) vmm/base/json.c vmm/protocol/guest_text.c \
	$(addprefix vmm/sandbox/,attachment.c process.c streams.c),$(SIMULATION_WRAPS)))
$(eval $(call fuzz_target,control,1000,$(FUZZ_SUPERVISOR),$(SIMULATION_WRAPS)))
$(eval $(call fuzz_target,saved,1000,$(FUZZ_SUPERVISOR) $(FUZZ_JSON),$(SIMULATION_WRAPS)))
$(eval $(call fuzz_target,recorder,2000,$(FUZZ_SUPERVISOR) $(FUZZ_JSON) vmm/audit/audit.c \
	vmm/audit/bounds.c,$(SIMULATION_WRAPS)))
$(eval $(call fuzz_target,tree,1000,$(FUZZ_LINK) vmm/copy/manifest.c \
	$(addprefix vmm/protocol/,skip_list.c symlink_check.c tree.c tree_frames.c tree_writer.c)))
$(eval $(call fuzz_target,inline_tree,20000,vmm/copy/inline_tree.c vmm/protocol/tree.c))
$(eval $(call fuzz_target,patch,10000,vmm/protocol/ignore.c \
	$(patsubst %,vmm/patch/%.c,baseline baseline_file git_index git_names line_diff patch)))
$(eval $(call fuzz_target,layer,500,$(patsubst %,vmm/image/convert/%.c,blob codec content layer layer_tar \
	node rootfs spool squash* stack stream supervisor tar),-larchive -lsquashfs -lzstd -llzma -lbz2))
$(eval $(call fuzz_target,dockerfile,20000,$(FUZZ_JSON) $(patsubst %,vmm/image/build/%.c,dockerfile \
	dockerfile_parse dockerignore expand file_mode flags stage_settings)))
$(eval $(call fuzz_target,document,10000,$(FUZZ_JSON)))
$(eval $(call fuzz_target,schema,10000,$(FUZZ_JSON) vmm/policy/schema/*.c))
$(eval $(call fuzz_target,policy,3000,$(FUZZ_JSON) vmm/base/units.c vmm/base/pathname.c \
	$(patsubst %,vmm/policy/%.c,decide fields load network policy routes sequence tools), \
	$(call wrap,buffer_read_file)))
$(eval $(call fuzz_target,http,20000,$(addprefix vmm/egress/,host.c url_path.c proxy/http.c), \
	-lhttp_parser))
$(eval $(call fuzz_target,broker,3000,$(filter-out %/main.c,$(wildcard vmm/egress/proxy/*.c)) \
	$(patsubst %,vmm/egress/%.c,address byte_range egress_audit host inflate_scan plan scrub url_path), \
	$(call wrap,message_send) $(call wrap,message_receive) -lssl -lhttp_parser -lnghttp2))
$(eval $(call fuzz_target,credential,10000,vmm/base/aws_key.c vmm/egress/inflate_scan.c vmm/egress/scrub.c \
	$(patsubst %,vmm/egress/proxy/%.c,aws_body aws_signer body_mask http placeholder),-lhttp_parser))
$(eval $(call fuzz_target,sniff,10000,vmm/egress/sniff.c))
$(eval $(call fuzz_target,dns,20000,guest-agent/egress/dns.c))
$(eval $(call fuzz_target,trust_store,10000,$(addprefix guest-agent/egress/,certificate.c java_store.c)))
$(eval $(call fuzz_target,connect,10000,$(FUZZ_JSON) vmm/server/api/e2b/rpc.c, \
	$(call wrap,exchange_read) $(call wrap,exchange_write)))
$(eval $(call fuzz_target,spawner,5000,vmm/server/spawner.c vmm/server/grants.c, \
	$(foreach name,supervisor_exec hook_exec image_open_or_pull kvm_host_check jail_require getaddrinfo, \
	$(call wrap,$(name)) -Wl$(comma)--defsym=__wrap_$(name)=stub)))
$(eval $(call fuzz_target,port,10000,vmm/policy/ports.c vmm/egress/proxy/http.c \
	$(addprefix vmm/server/ports/,access.c heads.c target.c)))
$(eval $(call fuzz_target,multipart,10000,vmm/base/fifo.c vmm/server/multipart.c))

# arm64's targets call no real KVM, so they run on any machine, given arm64's header for it.
ifneq ($(ARCH),aarch64)
ARM64_KVM := $(B)/arm64-kvm
$(ARM64_KVM):
	$(Q)mkdir -p $@/asm
	$(Q)ln -s $(patsubst %,/usr/aarch64-linux-gnu/include/asm/%.h,kvm ptrace hwcap sve_context) $@/asm
ARM64_FUZZED := $(foreach kind,fuzz coverage, \
	$(patsubst %.c,$(B)/$(kind)/%.o,$(wildcard vmm/monitor/aarch64/*.c tests/fuzz/aarch64/*.c)))
$(ARM64_FUZZED): LANGUAGE += -isystem $(ARM64_KVM)
$(ARM64_FUZZED): | $(ARM64_KVM)
endif

# $(call fuzz_build,KIND): the rules for build/fuzz or build/coverage.
define fuzz_build
$(B)/$1/%.o: %.c Makefile
	$$(call step,CC)
	$(Q)$(FUZZ_CC) $$(LANGUAGE) -fno-strict-aliasing -g -ffunction-sections -MMD -MP $(FUZZ_FLAGS_$1) -c -o $$@ $$<

$(foreach name,$(FUZZ_TARGETS),$(eval $(B)/$1/$(name): $(FUZZ_SOURCES_$(name):%.c=$(B)/$1/%.o)))
$(FUZZ_TARGETS:%=$(B)/$1/%): $(B)/$1/%: $(LIBRARY)
	$$(call step,LD)
	$(Q)$(FUZZ_CC) $(FUZZ_FLAGS_$1) -o $$@ $$(filter %.o,$$^) $(LIBRARY) -Wl,--as-needed,--gc-sections \
		$$(FUZZ_LINK_$$*) $$(LIBRARY_LIBS)
endef
$(eval $(call fuzz_build,fuzz))
$(eval $(call fuzz_build,coverage))

fuzz-programs: $(FUZZ_TARGETS:%=$(B)/fuzz/%)

test-fuzz:
	@tools/setup fuzz
	@$(MAKE) -j$(JOBS) $(FUZZ_TARGETS:%=test-fuzz-%)

test-fuzz-%: $(B)/fuzz/% FORCE
	@tests/fuzz/run $< $(B)/corpus/brief/$* --fresh -seed=1 -runs=$(FUZZ_RUNS_$*)

fuzz: $(FUZZ_TARGETS:%=fuzz-%)
fuzz-%: $(B)/fuzz/% FORCE
	@tests/fuzz/run $< $(B)/corpus/long/$* -max_total_time=$(FUZZ_SECONDS)

fuzz-coverage: test-fuzz $(FUZZ_TARGETS:%=$(B)/coverage/%)
	@tests/fuzz/coverage $(B) $(FUZZ_TARGETS)

-include $(shell find $(B)/fuzz $(B)/coverage -type f -name '*.d' 2>/dev/null)
