/* What a task needed of a policy, gathered from its events. Only calls that started count, so
 * nothing that was denied, refused by a person, or only tried with --dry-run is here. */
#pragma once

#include "vmm/policy/limits.h"
#include "vmm/review/tally.h"
#include "vmm/review/task_log.h"

/* Different hosts, requests, paths and so on, together. A policy's lists hold little more. */
#define NEEDS_MAX 5000

/* A set is an object whose keys are its members, in the order in which they first came. */
struct needs {
    json_object *owners;   /* by the id of each key that called, its name; "" for no key */
    json_object *policies; /* by the hash of each policy that the calls ran under, its path */

    json_object *engines; /* sets */
    json_object *images;
    json_object *commands;
    json_object *inputs;
    json_object *outputs;
    json_object *ports;
    json_object *webhooks;
    json_object *flags;   /* of "pull", "build" and "allow_weak_jail" */
    json_object *volumes; /* by name: {writes, size} */
    json_object *tools;   /* by name: {limits, files, returns}; the last two are sets */
    /* Each value is {tool, has_policy}, with either `wanted` or `secret_wanted`, as the caller
     * named a host, or else {target, rule} and some of {method, path, secret, moved, unended}. */
    json_object *egress;

    struct limits limits;
    bool has_public_port;
    bool has_served_port; /* through the server, which may have asked for no token */

    json_object *open_sessions; /* a set of ids, while reading */
    uint64_t sessions_max;
    uint64_t lifetime;
    uint64_t saves;
    uint64_t saved_size;

    struct tally denials;
    struct tally egress_denials; /* apart, so that a guest cannot crowd the others out */
    struct tally warnings;       /* what could not be granted, or is not known */
    size_t count;
    struct task_chain chain;
};

/* Fails if the chain does not hold, or if the log lacks what is needed. Free `needs` even then. */
MUST_CHECK int needs_read(struct needs *needs, const struct task_query *query, struct error *err);
void needs_free(struct needs *needs);

/* Reads {"timeout": "1m", ...}, as records and `tools` have it. What it lacks is LIMIT_UNSET. */
struct limits needs_parse_limits(json_object *limits);
