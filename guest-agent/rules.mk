# The agent, and the initramfs that holds it and the kernel's modules.

LIBRARY_SOURCES += $(filter-out %/main.c,$(wildcard guest-agent/*.c guest-agent/*/*.c))

$(B)/agent: LDLIBS = -ljson-c -lcrypto
$(B)/agent: $(call objects,guest-agent/main.c) $(LIBRARY)
	$(link_static)

# The same agent always gives the same bytes, since they are part of every template's key.
$(SHIPPED)/initramfs: $(B)/agent $(B)/modules.cpio
	$(call step,CPIO)
	$(Q)mkdir -p $(B)/initramfs && $(CROSS)objcopy --strip-all -R .note.gnu.build-id $< $(B)/initramfs/init
	$(Q)chmod 755 $(B)/initramfs/init && touch -d @0 $(B)/initramfs/init
	$(Q)echo init | cpio --quiet -o -H newc --reproducible -R 0:0 -D $(B)/initramfs >$@.new
	$(Q)cat $(B)/modules.cpio >>$@.new
	$(Q)chmod 644 $@.new && mv $@.new $@

# The code interpreter, which the host hands to a guest's own Python or Node. Each is one text: the
# loader, and then for each other file a form feed, its name, a newline and its contents.
$(SHIPPED)/interpreter.py: guest-agent/interpreter/__init__.py $(wildcard guest-agent/interpreter/*.py)
$(SHIPPED)/interpreter.js: guest-agent/interpreter/node/loader.js $(wildcard guest-agent/interpreter/node/*.js)
$(SHIPPED)/interpreter.py $(SHIPPED)/interpreter.js:
	$(call step,JOIN)
	$(Q){ cat $<; for file in $(sort $(filter-out $<,$^)); do \
		printf '\f%s\n' "$${file##*/}"; cat "$$file"; done; } >$@.new
	$(Q)chmod 644 $@.new && mv $@.new $@

all: $(SHIPPED)/initramfs $(SHIPPED)/interpreter.py $(SHIPPED)/interpreter.js
