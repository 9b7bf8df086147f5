# Benchmarks.

.PHONY: bench

$(B)/bench/init: $(B)/obj/tools/bench/init.o $(LIBRARY)
	$(link_static)

$(B)/bench/initramfs: $(B)/bench/init
	$(call step,CPIO)
	$(Q)strip $< && cd $(@D) && echo init | cpio --quiet -o -H newc >$(@F)

$(B)/bench/restore: $(B)/obj/tools/bench/restore.o $(LIBRARY)
	$(link_static)

$(B)/bench/stop: tools/bench/stop.S $(GUEST_START)
	$(link_guest)

# Run them on a quiet machine. ROUNDS is for start times.
ROUNDS ?= 21
bench: export LAB_KERNEL ?= 6.12
bench:
	@tools/setup bench
	@$(MAKE) -j$(JOBS) vmless $(addprefix $(B)/bench/,initramfs restore stop)
	@MAYFLY_HOME=$(B)/bench/home $(B)/mayfly image import warm $(SHIPPED)/default.sqfs \
		--set-warm-imports json >/dev/null
	@tools/with-kvm sh -ec 'cd tools/bench; $(PYTHON) start.py kvm --rounds $(ROUNDS); \
		$(PYTHON) egress.py; $(PYTHON) streams.py kvm; $(PYTHON) costs.py; \
		$(PYTHON) scale.py kvm; $(PYTHON) saves.py kvm --paused 50; $(PYTHON) volumes.py; \
		$(PYTHON) layers.py kvm --rounds $(ROUNDS)' </dev/null
	@$(PYTHON) tools/bench/start.py qemu --rounds $(ROUNDS)
	@$(PYTHON) tools/bench/streams.py qemu
	@$(PYTHON) tools/bench/scale.py vmless
	@$(PYTHON) tools/bench/saves.py vmless
	@$(PYTHON) tools/bench/fairness.py
	@[ ! -w /dev/kvm ] || $(B)/bench/restore $(B)/bench/stop 500

.PHONY: bench-import
bench-import:
	@tools/setup bench
	@$(MAKE) -j$(JOBS) all
	@$(PYTHON) tools/bench/image_import.py
	@$(PYTHON) tools/bench/image_storage.py qemu
