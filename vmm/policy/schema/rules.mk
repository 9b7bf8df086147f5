LIBRARY_SOURCES += $(wildcard vmm/policy/schema/*.c)
LIBRARY_LIBS += -lpcre2-8
MAYFLY_LIBS += -lpcre2-8
