#include "vmm/sandbox/request.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/image/image.h"
#include "vmm/sandbox/spec.h"

#define DEFAULT_LIFETIME (3600 * SECOND)
#define NAME_SIZE_MAX 64
#define NAME_START "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

void session_request_begin(struct session_request *session)
{
    session->wanted = true;
    session->refuse_cap = session->expires_in > 0;
    if (!session->expires_in)
        session->expires_in = DEFAULT_LIFETIME;
}

static void fill_defaults(struct sandbox_request *request)
{
    if (!request->engine)
        request->engine = "auto";
    if (!request->image)
        request->image = IMAGE_DEFAULT;
    if (!request->vm_size.memory)
        request->vm_size.memory = DEFAULT_MEMORY;
    if (!request->vm_size.disk)
        request->vm_size.disk = DEFAULT_DISK;
    if (!request->vm_size.cpus)
        request->vm_size.cpus = 1;
    if (!request->timeout)
        request->timeout =
            request->io.terminal || request->session.wanted ? NO_DEADLINE : DEFAULT_TIMEOUT;
    if (!request->io.max_output)
        request->io.max_output = DEFAULT_MAX_OUTPUT;
}

int sandbox_check_name(const char *name, const char *noun, struct error *err)
{
    if (strspn(name, NAME_START) > 0 && !name[strspn(name, NAME_START "_.-")] &&
        strlen(name) <= NAME_SIZE_MAX)
        return 0;
    return fail(err, ERROR_BAD_USAGE,
                "a %s's name is 1 to %d letters, digits, '_', '.' and '-', and begins with a "
                "letter or a digit",
                noun, NAME_SIZE_MAX);
}

int sandbox_request_complete(struct sandbox_request *request, struct error *err)
{
    fill_defaults(request);
    for (const char *const *variable = request->env; variable && *variable; variable++) {
        if (**variable == '=' || !strchr(*variable, '='))
            return fail(err, ERROR_BAD_USAGE, "the variable '%s' is not written as NAME=VALUE",
                        *variable);
    }
    if (request->io.max_output > MAX_OUTPUT_MAX)
        return fail(err, ERROR_BAD_USAGE,
                    "--max-output, or a request's \"max_output\", is at most 128M: for more, "
                    "return a file");
    if (request->session.name && sandbox_check_name(request->session.name, "sandbox", err) < 0)
        return -1;
    if (request->session.from_disk && !request->session.origin)
        return fail(err, ERROR_BAD_USAGE,
                    "only a start from a snapshot can be from its disk alone");
    if (request->timeout < 0 || request->cpu_time < 0)
        return fail(err, ERROR_BAD_USAGE, "a time limit is negative");
    if (requested_egress_check(&request->requested_egress, err) < 0)
        return -1;
    return vm_size_check(&request->vm_size, err);
}

struct limits sandbox_request_limits(const struct sandbox_request *request)
{
    return (struct limits){{
        [LIMIT_OF_TIMEOUT] =
            request->timeout == NO_DEADLINE ? UNLIMITED : (uint64_t)request->timeout,
        [LIMIT_OF_CPU_TIME] = (uint64_t)request->cpu_time,
        [LIMIT_OF_MEMORY] = request->vm_size.memory,
        [LIMIT_OF_DISK] = request->vm_size.disk,
        [LIMIT_OF_CPUS] = request->vm_size.cpus,
        [LIMIT_OF_MAX_OUTPUT] = request->io.max_output,
    }};
}

void sandbox_request_set_limits(struct sandbox_request *request, const struct limits *limits)
{
    const uint64_t *of = limits->of;

    request->timeout =
        of[LIMIT_OF_TIMEOUT] == UNLIMITED ? NO_DEADLINE : (int64_t)of[LIMIT_OF_TIMEOUT];
    request->cpu_time = of[LIMIT_OF_CPU_TIME] == UNLIMITED ? 0 : (int64_t)of[LIMIT_OF_CPU_TIME];
    request->vm_size =
        (struct vm_size){of[LIMIT_OF_MEMORY], of[LIMIT_OF_DISK], (unsigned)of[LIMIT_OF_CPUS]};
    request->io.max_output = of[LIMIT_OF_MAX_OUTPUT];
}

void sandbox_request_start_from(struct sandbox_request *request, const struct origin_vm *origin)
{
    json_object *vm = spec_part(origin->spec, "vm");

    request->session.origin = origin;
    request->engine = json_get_text(vm, "engine");
    request->image = json_get_text(origin->spec, "image");
    request->vm_size = spec_vm_size(vm);
}

void origin_vm_close(struct origin_vm *origin)
{
    json_release(&origin->spec);
    fd_close(&origin->base);
    fd_close(&origin->file);
    image_close(&origin->image);
    fd_close(&origin->baseline);
}
