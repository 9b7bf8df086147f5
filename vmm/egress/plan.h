/*
 * A plan is the egress configuration of one sandbox, which the broker and the gateway are given:
 *
 *   rules     [{name, host, port, methods, paths, secret, address, ca_file, guest_port}]
 *             `host` is a canonical pattern. `methods` and `paths` hold lists, and each list
 *             must have a match.
 *   secrets   {NAME: {header, format, basic_user, guest_env, placeholder, aws}}
 *   max_requests, max_bytes, idle_timeout
 *   trust     {ca_file: certificates}; the key "" has the default roots
 *   private   only for the gateway; the broker never gets it:
 *     sources   {NAME: {from_env, from_file, from_command, from_identity, folder, ttl, aws}}
 *     context   {id, caller, task, tool, labels, image, image_digest}
 *     proxy, no_proxy, ca_file, issuer
 */
#pragma once

#include "vmm/base/json.h"
#include "vmm/egress/host.h"

/* Reads a plan from the start of a file. */
MUST_CHECK json_object *plan_read(int fd, struct error *err);

/* Returns NULL past the last rule. */
json_object *plan_rule(json_object *plan, size_t index);
/* A member that is absent is 0. */
int64_t plan_number(json_object *object, const char *key);

bool rule_covers(json_object *rule, const struct endpoint *endpoint);
/* Whether the broker must decrypt TLS to apply the rule: it has methods, paths or a secret. */
bool rule_inspects(json_object *rule);

/* Returns the index of the first rule that allows a request. Otherwise returns -1, and sets a
 * reason that quotes nothing from the request. If `method` and `path` are NULL, only the endpoint
 * is matched. */
ssize_t plan_match(json_object *plan, const struct endpoint *endpoint, const char *method,
                   const char *path, const char **reason);
