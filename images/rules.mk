# The guest kernel and the default image.

# The scripts decide what is out of date, by a hash of their inputs.
$(SHIPPED)/vmlinux: FORCE
	@images/kernel/build $(ARCH) $(SHIPPED)

$(SHIPPED)/default.sqfs: FORCE
	@ARCH=$(ARCH) images/recipe build default $(SHIPPED)

all: $(SHIPPED)/vmlinux $(SHIPPED)/default.sqfs
