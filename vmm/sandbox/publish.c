#include "vmm/sandbox/publish.h"

#include <arpa/inet.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/policy/ports.h"
#include "vmm/sandbox/spec.h"

void spec_add_ports(json_object *spec, const struct sandbox_request *request)
{
    if (text_list_length(request->publish) > 0)
        json_set(spec, "publish", json_new_text_array(request->publish));
    if (!request->policy)
        return;
    json_object *grant = json_new_object();
    json_set(grant, "allow", json_new_text_array(request->policy->ports.allow.items));
    json_set_flag(grant, "public", request->policy->ports.is_public);
    json_set(spec, "ports", grant);
}

/* A sandbox from before ports were granted has a policy, and no "ports". */
bool spec_grants_port(json_object *spec, uint16_t port)
{
    json_object *grant = spec_part(spec, "ports");
    SCOPED_FREE const char **allow = json_text_list(json_get(grant, "allow", json_type_array), 0);

    if (!grant)
        return !spec_part(spec, "policy");
    return allow && port_is_granted(&(struct names){allow, text_list_length(allow)}, port);
}

struct address_text address_text_of(const struct sockaddr *address)
{
    const struct sockaddr_in *ipv4 = (const void *)address;
    const struct sockaddr_in6 *ipv6 = (const void *)address;
    struct address_text result = {""};

    inet_ntop(address->sa_family,
              address->sa_family == AF_INET ? (const void *)&ipv4->sin_addr : &ipv6->sin6_addr,
              result.text, sizeof(result.text));
    return result;
}

json_object *spec_describe_published(json_object *spec)
{
    json_object *texts = json_get(spec, "publish", json_type_array);
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(texts); i++) {
        const char *text = json_text(json_object_array_get_idx(texts, i));
        struct publish publish;
        struct error ignored;

        if (!text || publish_parse(text, &publish, &ignored) < 0)
            continue;
        SCOPED_FREE char *full =
            text_format(publish.address.any.sa_family == AF_INET ? "%s:%u:%u" : "[%s]:%u:%u",
                        address_text_of(&publish.address.any).text,
                        ntohs(publish.address.ipv4.sin_port), publish.guest_port);
        json_append_text(list, full);
    }
    return list;
}
