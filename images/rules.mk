# The guest kernel, the default image and the recipes.

# The scripts decide what is out of date, by a hash of their inputs.
$(SHIPPED)/vmlinux: FORCE
	@images/kernel/build $(ARCH) $(SHIPPED) $(B)

# The same script puts this there. A kernel from the cache may be older than the initramfs, so the
# modules are compared by content.
$(B)/modules.cpio: $(SHIPPED)/vmlinux FORCE
	@cmp -s $(B)/kernel-modules $@ || cp $(B)/kernel-modules $@

$(SHIPPED)/default.sqfs: FORCE
	@ARCH=$(ARCH) images/recipe build default $(SHIPPED)

all: $(SHIPPED)/vmlinux $(SHIPPED)/default.sqfs

# The recipes that `mayfly image build RECIPE` finds.
RECIPE_FILES := images/Dockerfile $(filter-out images/default/% images/kernel/%,$(wildcard images/*/*))

$(SHIPPED)/recipes/%: images/%
	$(call step,CP)
	$(Q)install -m 644 $< $@

all: $(RECIPE_FILES:images/%=$(SHIPPED)/recipes/%)
