#include "vmm/image/convert/platform.h"

#include <elf.h>
#include <string.h>

struct architecture {
    const char *name; /* Go's, which images use */
    const char *alias;
    const char *baseline; /* the variant that every processor has */
    uint16_t machine;
};

static const struct architecture architectures[] = {
    {"amd64", "x86_64", "v1", EM_X86_64}, {"arm64", "aarch64", "v8", EM_AARCH64},
    {"386", "i386", "", EM_386},          {"arm", "armhf", "v7", EM_ARM},
    {"riscv64", "", "", EM_RISCV},        {"ppc64le", "", "", EM_PPC64},
    {"s390x", "", "", EM_S390},
};

/* The compiler's target is the guest's. x86-64 guests also run 32-bit programs. */
#if defined(__x86_64__)
static const uint16_t native = EM_X86_64, compatible = EM_386;
#elif defined(__aarch64__)
static const uint16_t native = EM_AARCH64, compatible = EM_AARCH64;
#endif

enum rank {
    FOREIGN,
    UNSTATED,
    COMPATIBLE,
    NEWER_VARIANT,
    NATIVE,
};

static const char *field(json_object *platform, const char *key)
{
    const char *text = json_get_text(platform, key);

    return text ? text : "";
}

static const char *name_of(uint16_t machine)
{
    for (size_t i = 0; i < ARRAY_LEN(architectures); i++) {
        if (architectures[i].machine == machine)
            return architectures[i].name;
    }
    return "another architecture";
}

const char *platform_architecture(void)
{
    return name_of(native);
}

int platform_rank(json_object *platform)
{
    const char *os = field(platform, "os");
    const char *name = field(platform, "architecture");
    const char *variant = field(platform, "variant");

    if (*os && strcasecmp(os, "linux") != 0)
        return FOREIGN;
    if (!*name)
        return UNSTATED;
    for (size_t i = 0; i < ARRAY_LEN(architectures); i++) {
        const struct architecture *known = &architectures[i];

        if (strcasecmp(name, known->name) != 0 && strcasecmp(name, known->alias) != 0)
            continue;
        if (known->machine == native)
            return !*variant || strcmp(variant, known->baseline) == 0 ? NATIVE : NEWER_VARIANT;
        return known->machine == compatible ? COMPATIBLE : FOREIGN;
    }
    return FOREIGN;
}

void platform_describe(struct buffer *list, json_object *platform)
{
    const char *variant = field(platform, "variant");

    /* Attestations are listed as images for this platform. */
    if (strcmp(field(platform, "os"), "unknown") == 0)
        return;
    buffer_printf(list, "%s%.32s/%.32s%s%.32s", list->size ? ", " : "", field(platform, "os"),
                  field(platform, "architecture"), *variant ? "/" : "", variant);
}

int platform_refuse(const char *list, struct error *err)
{
    return fail(err, ERROR_WRONG_ARCHITECTURE,
                "wrong architecture: the image is for %.400s, and this host runs linux/%s",
                list ? list : "an unknown platform", name_of(native));
}

int platform_check_tree(struct rootfs *tree, struct error *err)
{
    const struct node *shell = rootfs_find(tree, "bin/sh");
    uint16_t machine = shell ? shell->content.machine : 0;

    if (machine == 0 || machine == native || machine == compatible)
        return 0;
    return platform_refuse(name_of(machine), err);
}
