/* Recipes: folders that the shipped Dockerfile builds. docs/recipes.md describes them. */
#pragma once

#include <limits.h>

#include "vmm/image/build/build.h"

/* Storage that a request borrows. */
struct image_recipe {
    char file[PATH_MAX];
    char folder[PATH_MAX];
};

/* Makes `request` build the recipe `name`: a shipped one, or with a slash a folder of the user's.
 * With no `name`, it is the shipped one that the image is named for. Its `image.settings` must be
 * an object. */
MUST_CHECK int image_recipe_prepare(struct image_recipe *recipe, const char *name,
                                    struct build_request *request, struct error *err);
