# The builder of images.

LIBRARY_SOURCES += $(wildcard vmm/image/build/*.c)
