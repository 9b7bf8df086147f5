# Installing, and the Debian package.

.PHONY: install uninstall deb test-package shipped-build

PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/,$(PREFIX)),/etc,$(PREFIX)/etc)

# The scripts take their settings from the environment, where no path needs quoting.
install uninstall: export PREFIX := $(PREFIX)
install uninstall: export SYSCONFDIR := $(SYSCONFDIR)
install uninstall: export DESTDIR := $(DESTDIR)
PACKAGING = BUILD=$(B) ARCH=$(ARCH) CC='$(CC)' CROSS=$(CROSS) SYSROOT='$(SYSROOT)'

# Written with the kernel, since `sudo make install` will not see KERNEL_SOURCE.
$(B)/kernel.source: $(SHIPPED)/vmlinux FORCE
	@tools/packaging/kernel-source >$@.new && mv $@.new $@

all: $(B)/kernel.source

# The manuals come from a mayfly that can run here, so a cross build needs that one too.
HELP_PROGRAMS := build/mayfly $(addprefix build/lib/mayfly/,mayfly-serve mayfly-verify policy.schema.json)

# Under sudo nothing is built: root has another cache, and would leave its files in the checkout.
shipped-build:
	@if [ ! -e $(B) ] || [ -O $(B) ]; then \
		$(MAKE) all $(if $(CROSS),&& $(MAKE) ARCH=$(HOST_ARCH) $(HELP_PROGRAMS)); \
	fi

install: shipped-build
	@$(PACKAGING) tools/packaging/install

uninstall:
	@tools/packaging/uninstall

deb:
	@tools/setup deb
	@$(MAKE) -j$(JOBS) shipped-build
	@$(PACKAGING) tools/packaging/deb

test-package:
	@tools/setup test
	@$(MAKE) deb
	@PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest -p no:cacheprovider tests/release/package
