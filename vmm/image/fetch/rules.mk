# For the unit tests, as in ../rules.mk.
LIBRARY_SOURCES += vmm/image/fetch/hosts.c vmm/image/fetch/toml.c
