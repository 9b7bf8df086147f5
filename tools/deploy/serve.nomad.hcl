# `mayfly serve` on every node. Its policy, keys and certificate are in the Nomad variable
# nomad/jobs/mayfly-serve. See docs/cluster.md.

variable "mayfly" {
  description = "The command, on every node"
  default     = "/usr/bin/mayfly"
}

variable "user" {
  description = "Who runs it. They need /dev/kvm and the state folder."
  default     = "mayfly"
}

variable "state" {
  description = "The state folder, which outlasts the job"
  default     = "/var/lib/mayfly"
}

variable "secret_files" {
  description = "More items of the Nomad variable, each to be a file beside the policy"
  type        = list(string)
  default     = []
}

variable "environment" {
  description = "Settings that are no secret, such as SSL_CERT_FILE or https_proxy"
  type        = map(string)
  default     = {}
}

variable "secret_variables" {
  description = "Items of the Nomad variable for the environment, such as a webhook's secret"
  type        = list(string)
  default     = []
}

variable "images" {
  description = "What each node pulls before it serves"
  type        = list(string)
  default     = []

  validation {
    condition     = [for image in var.images : image if regex_replace(image, "^[^@]+@sha256:[0-9a-f]{64}$", "") != ""] == []
    error_message = "Name each image by its digest, as NAME@sha256:DIGEST."
  }
}

variable "port" {
  description = "Where the proxies reach each node"
  default     = 8480
}

variable "memory" {
  description = "MiB on each node. Three quarters of it are for running VMs."
  default     = 8192
}

variable "cpu" {
  description = "MHz on each node"
  default     = 2000
}

variable "options" {
  description = "More options for `mayfly serve`"
  type        = list(string)
  default     = []
}

locals {
  variable = "nomadVar \"nomad/jobs/mayfly-serve\""
  environment = merge(var.environment, {
    MAYFLY        = var.mayfly
    MAYFLY_HOME   = var.state
    DOCKER_CONFIG = "${var.state}/.docker"
  })
}

job "mayfly-serve" {
  type = "system"

  constraint {
    attribute = "${meta.mayfly_serve}"
    value     = "true"
  }

  update {
    max_parallel      = 1
    healthy_deadline  = "20m"
    progress_deadline = "30m"
  }

  group "serve" {
    network {
      port "https" {
        static = var.port
      }
    }

    restart {
      attempts = 10
      interval = "5m"
      delay    = "5s"
      mode     = "delay"
    }

    # Nomad leaves an allocation's folders, secrets included, open to every user of the host.
    task "lock" {
      driver = "raw_exec"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "/usr/bin/install"
        args    = ["-d", "-m", "700", "-o", var.user, "${NOMAD_ALLOC_DIR}/.."]
      }
    }

    task "pull" {
      driver = "raw_exec"
      user   = var.user
      env    = local.environment

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "/bin/sh"
        args    = concat(["${NOMAD_TASK_DIR}/pull-images"], var.images)
      }

      template {
        data        = file("pull-images")
        destination = "local/pull-images"
      }

      resources {
        memory = floor(var.memory / 2)
      }
    }

    task "serve" {
      driver = "raw_exec"
      user   = var.user
      env    = local.environment

      # First the proxies learn that it is leaving. Then it drains, and then saves its sandboxes,
      # each for a minute at most.
      shutdown_delay = "5s"
      kill_signal    = "SIGTERM"
      kill_timeout   = "150s"

      config {
        command = var.mayfly
        args = concat([
          "serve",
          "--listen", "${NOMAD_ADDR_https}",
          "--node", "${MAYFLY_NODE}",
          "--policy", "${NOMAD_SECRETS_DIR}/policy.json",
          "--keys", "${NOMAD_SECRETS_DIR}/keys.json",
          "--tls-cert", "${NOMAD_SECRETS_DIR}/node.crt",
          "--tls-key", "${NOMAD_SECRETS_DIR}/node.key",
          "--max-memory", "${floor(var.memory * 3 / 4)}M",
          # Nomad kills every process of a task that has ended, so sandboxes cannot run on.
          "--on-stop", "pause",
        ], var.options)
      }

      service {
        name     = "mayfly-serve"
        provider = "nomad"
        port     = "https"

        check {
          type     = "tcp"
          interval = "10s"
          timeout  = "5s"
        }
      }

      # A node's name is the start of its id in Nomad, as proxy/nodes.conf.tpl has it.
      template {
        data        = <<-END
          MAYFLY_NODE={{ env "node.unique.id" | printf "%.8s" }}
          %{for name in var.secret_variables~}
          ${name}={{ with ${local.variable} }}{{ (index . "${name}").Value | toJSON }}{{ end }}
          %{endfor~}
        END
        destination = "secrets/environment"
        env         = true
        change_mode = "noop"
      }

      dynamic "template" {
        for_each = concat(["policy.json", "keys.json", "node.crt", "node.key"], var.secret_files)

        content {
          data          = "{{ with ${local.variable} }}{{ index . \"${template.value}\" }}{{ end }}"
          destination   = "secrets/${template.value}"
          change_mode   = "signal"
          change_signal = "SIGHUP"
          splay         = "1s"
        }
      }

      resources {
        cpu    = var.cpu
        memory = var.memory
      }
    }
  }
}
