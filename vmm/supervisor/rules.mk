# The supervisor. It is static, so that it starts with no loader, and idle ones share all its pages.
$(SHIPPED)/mayfly-supervisor: LDLIBS = -ljson-c -lcrypto $(MAYFLY_LIBS)
$(SHIPPED)/mayfly-supervisor: $(B)/obj/vmm/supervisor/main.o $(LIBRARY)
	$(link_static)

all: $(SHIPPED)/mayfly-supervisor
