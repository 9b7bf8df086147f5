# For every agent of the test. Nomad must look for nothing beyond the test's own namespaces.

disable_update_check        = true
disable_anonymous_signature = true
log_level                   = "DEBUG"

acl {
  enabled = true
}

consul {
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}

vault {
  enabled = false
}

client {
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "raw_exec"
  }
}
