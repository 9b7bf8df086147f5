#include "vmm/sandbox/request.h"

#include <string.h>

#include "vmm/image/image.h"

static void fill_defaults(struct sandbox_request *request)
{
    if (!request->engine)
        request->engine = "auto";
    if (!request->image)
        request->image = IMAGE_DEFAULT;
    if (!request->shape.memory)
        request->shape.memory = DEFAULT_MEMORY;
    if (!request->shape.disk)
        request->shape.disk = DEFAULT_DISK;
    if (!request->shape.cpus)
        request->shape.cpus = 1;
    if (!request->timeout)
        request->timeout = request->io.terminal ? NO_DEADLINE : DEFAULT_TIMEOUT;
    if (!request->io.max_output)
        request->io.max_output = DEFAULT_MAX_OUTPUT;
}

int sandbox_request_complete(struct sandbox_request *request, struct error *err)
{
    fill_defaults(request);
    for (const char *const *variable = request->env; variable && *variable; variable++) {
        if (**variable == '=' || !strchr(*variable, '='))
            return fail(err, "bad_usage", "the variable '%s' is not written as NAME=VALUE",
                        *variable);
    }
    if (request->io.max_output > MAX_OUTPUT_MAX)
        return fail(err, "bad_usage",
                    "--max-output, or a request's \"max_output\", is at most 128M: for more, "
                    "return a file");
    if (request->timeout < 0 || request->cpu_time < 0)
        return fail(err, "bad_usage", "a time limit is negative");
    if (reach_wishes_check(&request->reach, err) < 0)
        return -1;
    return vm_shape_check(&request->shape, err);
}

struct limits sandbox_request_limits(const struct sandbox_request *request)
{
    return (struct limits){{
        [LIMIT_OF_TIMEOUT] =
            request->timeout == NO_DEADLINE ? UNLIMITED : (uint64_t)request->timeout,
        [LIMIT_OF_CPU_TIME] = (uint64_t)request->cpu_time,
        [LIMIT_OF_MEMORY] = request->shape.memory,
        [LIMIT_OF_DISK] = request->shape.disk,
        [LIMIT_OF_CPUS] = request->shape.cpus,
        [LIMIT_OF_MAX_OUTPUT] = request->io.max_output,
    }};
}

void sandbox_request_set_limits(struct sandbox_request *request, const struct limits *limits)
{
    const uint64_t *of = limits->of;

    request->timeout =
        of[LIMIT_OF_TIMEOUT] == UNLIMITED ? NO_DEADLINE : (int64_t)of[LIMIT_OF_TIMEOUT];
    request->cpu_time = of[LIMIT_OF_CPU_TIME] == UNLIMITED ? 0 : (int64_t)of[LIMIT_OF_CPU_TIME];
    request->shape =
        (struct vm_shape){of[LIMIT_OF_MEMORY], of[LIMIT_OF_DISK], (unsigned)of[LIMIT_OF_CPUS]};
    request->io.max_output = of[LIMIT_OF_MAX_OUTPUT];
}
