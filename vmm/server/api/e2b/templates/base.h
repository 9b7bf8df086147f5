/* What a build starts from: an image, or another of the key's templates. */
#pragma once

#include "vmm/image/image.h"
#include "vmm/server/tenant.h"

/* A finished build, or an image, opened. */
struct template_base {
    struct image image;
    /* The build's record (store.h). For an image, only {base}. */
    json_object *build;
    bool is_template;
};
#define TEMPLATE_BASE_NONE ((struct template_base){.image = IMAGE_NONE})
void template_base_close(struct template_base *base);
#define SCOPED_TEMPLATE_BASE SCOPED(template_base_close)

/* Opens the build that NAME[:TAG] means. Returns 1, or 0 if `word` should be taken for an image's
 * name. `is_use` counts a sandbox. */
MUST_CHECK int template_base_open_build(struct template_base *base, const struct tenant *tenant,
                                        const char *word, bool is_use, struct error *err);

/* Checks the members that name the base, in the body that starts a build. */
MUST_CHECK int template_base_check(json_object *order, struct error *err);
/* Borrowed from that body. */
const char *template_base_name(json_object *order);
/* Opens that base, within the policy, and pulls it if need be. Call it with the key's turn. */
MUST_CHECK int template_base_open(struct template_base *base, const struct tenant *tenant,
                                  json_object *order, int cancel, struct error *err);
