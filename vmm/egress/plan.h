/*
 * A plan is the egress configuration of one sandbox, which the broker and the gateway are given:
 *
 *   rules     [{name, host, port, methods, paths, secret, address, ca_file, guest_port}]
 *             `host` is a canonical pattern. `methods` and `paths` hold lists, and each list
 *             must have a match. With no policy, a session's last rule has the host "*",
 *             `any_port`, and an empty `address`, which leaves that to its grant.
 *   hosts     a session's first grant (grant.h)
 *   secrets   {NAME: {header, format, basic_user, guest_env, placeholder, aws}}
 *   max_requests, max_bytes, idle_timeout
 *   trust     {ca_file: certificates}; the key "" has the default roots
 *   private   only for the gateway; the broker never gets it:
 *     sources   {NAME: {from_env, from_file, from_command, from_identity, folder, ttl, aws}}
 *     lazy      {NAME: true}, for those that are not granted yet, and so are read at first use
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

/* Whether the rule has any of the ports that `port` stands for. */
bool rule_meets_port(json_object *rule, uint16_t port);
/* This, plan_allows_host() and plan_match() also apply the process's grant. */
bool rule_covers(json_object *rule, const struct endpoint *endpoint);
/* Whether the broker must decrypt TLS to apply the rule: it has methods, paths or a secret. */
bool rule_inspects(json_object *rule);

/* Whether a rule that the plan's "hosts" overlap has this secret. */
bool plan_uses_secret(json_object *plan, const char *name);
/* Whether some port of the host is allowed. */
bool plan_allows_host(json_object *plan, const char *host);

/* Returns the index of the first rule that allows a request. Otherwise returns -1, and sets a
 * reason that quotes nothing from the request. If `method` and `path` are NULL, only the endpoint
 * is matched. */
ssize_t plan_match(json_object *plan, const struct endpoint *endpoint, const char *method,
                   const char *path, const char **reason);
