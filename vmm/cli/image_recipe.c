#include "vmm/cli/image_recipe.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/unicode.h"
#include "vmm/image/build/context.h"
#include "vmm/protocol/tree.h"

#define RECIPES "recipes"
#define WARM_IMPORTS "warm-imports"
#define WARM_IMPORTS_SIZE_MAX (64 * KIB)
#define MODULE_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."

static int find_shipped(struct image_recipe *recipe, const char *name, struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    SCOPED_BUFFER struct buffer known = {0};
    SCOPED_FD int folder = paths_open_shipped(RECIPES, err);
    char path[PATH_MAX];
    struct stat info;

    if (folder < 0)
        return -1;
    if (tree_list(folder, &listing) < 0)
        return fail_errno(err, "cannot list the recipes");
    for (int i = 0; i < listing.count; i++) {
        const char *each = listing.entries[i]->d_name;

        if (fstatat(folder, each, &info, 0) < 0 || !S_ISDIR(info.st_mode))
            continue;
        snprintf(path, sizeof(path), RECIPES "/%s", each);
        if (!strcmp(each, name))
            return paths_shipped(path, recipe->folder, err);
        buffer_printf(&known, "%s%s", known.size ? ", " : "", each);
    }
    return fail(err, ERROR_BAD_USAGE,
                "'%.100s' is not a recipe (%s). For a Dockerfile, add its context, such as '.'. "
                "For a command, add '-- COMMAND'",
                name, known.data ?: "");
}

/* One module a line, with comments. Only names of modules get through. */
static int read_warm_imports(const char *folder, json_object *settings, struct error *err)
{
    SCOPED_FD int fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    const struct build_context context = {.folder = fd};
    SCOPED_BUFFER struct buffer raw = {0};
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_BUFFER struct buffer modules = {0};

    if (fd < 0 || json_get_text(settings, "warm_imports"))
        return 0;
    if (context_read(&context, WARM_IMPORTS, WARM_IMPORTS_SIZE_MAX, &raw, err) < 0 ||
        unicode_append_file(&text, raw.data ?: "", raw.size, err) < 0)
        return -1;
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));) {
        line = strsep(&line, "#");
        for (const char *name; (name = strsep(&line, " \t\r,"));) {
            if (name[strspn(name, MODULE_LETTERS)])
                return fail(err, ERROR_BAD_USAGE, WARM_IMPORTS " may hold only names of modules");
            if (*name)
                buffer_printf(&modules, "%s%s", modules.size ? "," : "", name);
        }
    }
    if (modules.size > 0)
        json_set_text(settings, "warm_imports", modules.data);
    return 0;
}

int image_recipe_prepare(struct image_recipe *recipe, const char *name,
                         struct build_request *request, struct error *err)
{
    static const char *const hosts[] = {"deb.debian.org", "pypi.org", "files.pythonhosted.org",
                                        NULL};
    struct requested_egress *egress = &request->sandbox.requested_egress;

    request->file_is_shipped = true;
    request->context_is_shipped = !name || !strchr(name, '/');
    name = name ? name : request->name;
    if (paths_shipped(RECIPES "/Dockerfile", recipe->file, err) < 0 ||
        (request->context_is_shipped && find_shipped(recipe, name, err) < 0))
        return -1;
    request->file = recipe->file;
    request->context = request->context_is_shipped ? recipe->folder : name;
    if (!request->sandbox.policy && !egress->allow)
        egress->allow = hosts;
    return read_warm_imports(request->context, request->image.settings, err);
}
