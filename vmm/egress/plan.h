/*
 * A plan is all the egress of one task, as the supervisor tells it to the broker and the gateway:
 *
 *   rules     [{name, host, port, methods, paths, secret, address, ca_file, guest_port}]
 *             `host` is a checked pattern. `methods` and `paths` hold lists, and each list
 *             must have a match.
 *   secrets   {NAME: {header, format, basic_user, guest_env, placeholder, follows_guest}}
 *   max_requests, max_bytes, idle_timeout
 *   trust     {ca_file: certificates}; the key "" has the usual roots
 *   private   which the broker never gets:
 *     sources   {NAME: {from_env, from_file, from_command, from_identity, folder, ttl}}
 *     context   {id, caller, task, tool, labels, image, image_digest}
 *     proxy, no_proxy, ca_file, issuer
 */
#pragma once

#include "vmm/base/json.h"
#include "vmm/egress/host.h"

/* Reads a plan from the start of a file. */
MUST_CHECK json_object *plan_read(int fd, struct error *err);

/* NULL past the last. */
json_object *plan_rule(json_object *plan, size_t index);
/* A member that is absent is 0. */
int64_t plan_number(json_object *object, const char *key);

bool rule_reaches(json_object *rule, const struct endpoint *endpoint);
/* Whether the rule needs to see inside TLS. */
bool rule_inspects(json_object *rule);

/* The index of the first rule that allows a request, or -1 with a reason that quotes nothing.
 * With no `method` and `path`, the first for the endpoint. */
ssize_t plan_match(json_object *plan, const struct endpoint *endpoint, const char *method,
                   const char *path, const char **reason);
