#include "vmm/server/api/e2b/templates/base.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/image/private.h"
#include "vmm/image/reference.h"
#include "vmm/jail/jail.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/api/e2b/templates/store.h"
#include "vmm/server/front.h"
#include "vmm/server/private_images.h"

/* What the SDKs start from if they are told nothing else. */
#define E2B_BASE_IMAGE "e2bdev/base"
/* Google's registries take a service account's key as this user's password. */
#define GCP_USER "_json_key"

void template_base_close(struct template_base *base)
{
    image_close(&base->image);
    json_release(&base->build);
}

/* A template named "python" does not hide the image "python:3". */
int template_base_open_build(struct template_base *base, const struct tenant *tenant,
                             const char *word, bool is_use, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;

    if (template_store_open(&store, tenant, false, err) < 0)
        return -1;
    SCOPED_JSON json_object *template = template_find(&store, word, err);
    if (!template)
        return err->code == ERROR_NOT_FOUND ? 0 : -1;
    json_object *build = record_find_tagged(template, word, err);
    if (!build)
        return creation_has_image(tenant->policy, creation_image(tenant->policy, word)) ? 0 : -1;
    if (template_check_grant(tenant->policy, err) < 0 ||
        image_private_open(&base->image, tenant->volume_owner, json_get_text(build, "id"), err) < 0)
        return -1;
    base->build = json_copy(build);
    base->is_template = true;
    if (is_use)
        template_count_use(&store, template);
    return 1;
}

static int read_credentials(json_object *order, struct fetch_options *fetch, struct error *err)
{
    json_object *registry;

    if (member_of_type(order, "fromImageRegistry", json_type_object, &registry, err) < 0)
        return -1;
    if (!registry)
        return 0;
    const char *type = json_get_text(registry, "type") ?: "";
    const bool is_gcp = !strcmp(type, "gcp");
    if (!strcmp(type, "aws"))
        return fail(err, ERROR_NOT_SUPPORTED,
                    "mayfly does not take AWS keys: use fromImage() with the user AWS and the "
                    "password that 'aws ecr get-login-password' prints");
    fetch->user = is_gcp ? GCP_USER : json_get_text(registry, "username");
    fetch->password = json_get_text(registry, is_gcp ? "serviceAccountJson" : "password");
    if ((is_gcp || !strcmp(type, "registry")) && fetch->user && fetch->password)
        return 0;
    return fail(err, ERROR_BAD_REQUEST,
                "'fromImageRegistry' needs the type 'registry' with 'username' and 'password', or "
                "'gcp' with 'serviceAccountJson'");
}

int template_base_check(json_object *order, struct error *err)
{
    struct fetch_options fetch;
    struct image_reference reference;
    const char *image;
    const char *template;

    if (member_text(order, "fromImage", &image, err) < 0 ||
        member_text(order, "fromTemplate", &template, err) < 0 ||
        (image && image_reference_parse(&reference, image, err) < 0))
        return -1;
    if (!image == !template)
        return fail(err, ERROR_BAD_REQUEST, "a build needs either 'fromImage' or 'fromTemplate'");
    return read_credentials(order, &fetch, err);
}

const char *template_base_name(json_object *order)
{
    return json_text(member_find(order, "fromImage") ?: member_find(order, "fromTemplate"));
}

static int check_listed(const struct policy *policy, const char *name, struct error *err)
{
    if (policy_find_image(policy, name) >= 0)
        return 0;
    return fail(err, ERROR_DENIED,
                "denied: no entry in the policy's \"images\" allows the image '%.600s'", name);
}

/* With the client's own credentials the image is private to its key. Without them it is pulled as
 * for a sandbox: into the store that all share, with the operator's credentials. */
static int pull(struct image *image, const struct tenant *tenant, const char *name,
                struct fetch_options fetch, int cancel, struct error *err)
{
    struct image_options options = template_image_options(tenant);
    const struct pull_settings settings = {.cancel = cancel,
                                           .queue = front_request(tenant).pull_queue};
    struct image_reference reference;

    if (!tenant->policy->pull)
        return fail(err, ERROR_DENIED,
                    "denied: '%.600s' would have to be pulled, which needs \"pull\": true in the "
                    "policy",
                    name);
    if (image_reference_parse(&reference, name, err) < 0 ||
        jail_require(tenant->policy->jail, err) < 0)
        return -1;
    SCOPED_FREE char *whole = text_format("%s%s", name, reference.remote ? "" : ":latest");
    options.fetch = fetch;
    options.cancel = &cancel;
    return fetch.user ? private_images_pull(image, whole, &options, err)
                      : image_open_or_pull(image, whole, &settings, err);
}

int template_base_open(struct template_base *base, const struct tenant *tenant, json_object *order,
                       int cancel, struct error *err)
{
    const struct policy *policy = tenant->policy;
    const bool is_image = member_find(order, "fromImage");
    const char *name = template_base_name(order);
    struct fetch_options fetch = {0};
    const int found = is_image ? read_credentials(order, &fetch, err)
                               : template_base_open_build(base, tenant, name, false, err);

    if (found != 0)
        return found < 0 ? -1 : check_listed(policy, json_get_text(base->build, "base"), err);
    if (!is_image)
        name = creation_image(policy, name);
    else if (!strcmp(name, E2B_BASE_IMAGE) && !creation_has_image(policy, name))
        name = IMAGE_DEFAULT;
    if (!is_image && !creation_has_image(policy, name))
        return fail(err, ERROR_NOT_FOUND, "the template '%.140s' was not found", name);
    base->build = json_new_object();
    json_set_text(base->build, "base", name);
    if (check_listed(policy, name, err) < 0)
        return -1;
    if (!fetch.user && image_open(&base->image, name, err) == 0)
        return 0;
    if (!fetch.user && err->code != ERROR_IMAGE_NOT_FOUND)
        return -1;
    return pull(&base->image, tenant, name, fetch, cancel, err);
}
