/* The shell scripts that give a template's commands what they would have on E2B. They need only a
 * POSIX sh, mkdir, chown and sleep. */
#pragma once

#include "vmm/protocol/login_path.h"

/* Adds the user $name, with a group and a home, unless the image has it or it is a number. */
#define SCRIPT_ADD_USER                                                                            \
    "name=${name%%:*}; "                                                                           \
    "has() { [ -f \"$1\" ] && while IFS=: read -r a _ b _; do "                                    \
    "[ \"$a\" = \"$2\" ] || [ \"$b\" = \"$2\" ] && return 0; done <\"$1\"; return 1; }; "          \
    "case $name in *[!0-9]*) has /etc/passwd \"$name\" || { "                                      \
    "case $name in *[!A-Za-z0-9._@-]*) echo \"invalid user name: $name\" >&2; exit 1;; esac; "     \
    "id=1000; while has /etc/passwd $id || has /etc/group $id; do id=$((id + 1)); done; "          \
    "mkdir -p /etc \"/home/$name\" && "                                                            \
    "echo \"$name:x:$id:$id::/home/$name:$(command -v bash || echo /bin/sh)\" >>/etc/passwd && "   \
    "{ has /etc/group \"$name\" || echo \"$name:x:$id:\" >>/etc/group; } && "                      \
    "{ [ ! -f /etc/shadow ] || echo \"$name:*:::::::\" >>/etc/shadow; } && "                       \
    "{ cp -R /etc/skel/. \"/home/$name\" 2>/dev/null; chown -R $id:$id \"/home/$name\"; }; };; "   \
    "esac"

/* Prepares a base image. "user" may use sudo, if that is or gets installed. */
#define SCRIPT_PREPARE                                                                             \
    "mkdir -p /etc/sudoers.d /etc/profile.d && "                                                   \
    "{ [ -f /etc/passwd ] || echo root:x:0:0::/root:/bin/sh >/etc/passwd; } && "                   \
    "(umask 337; echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user) && "                \
    "echo '" LOGIN_PATH_SCRIPT "' >" LOGIN_PATH_FILE " || exit; name=user; " SCRIPT_ADD_USER

/* Runs $1 in a login shell, with any further arguments. With $0 as "home", it starts there. */
#define SCRIPT_LOGIN                                                                               \
    "[ \"$0\" != home ] || cd 2>/dev/null; USER=$(id -un 2>/dev/null); "                           \
    "export USER LOGNAME=\"$USER\" " LOGIN_PATH_VARIABLE "=\"$PATH\"; "                            \
    "exec \"$(command -v bash || echo /bin/sh)\" -l -c \"$@\""

/* Tries the ready command, $1, until it succeeds. The SDKs' waitForPort() and waitForProcess() use
 * ss and pgrep, which E2B installs in every image. For an image without them, /proc is read. */
#define SCRIPT_AWAIT_READY                                                                         \
    "command -v ss >/dev/null || ss() { for port; do :; done; port=$(printf %04X \"${port#:}\"); " \
    "for table in tcp tcp6 udp udp6; do [ ! -f /proc/net/$table ] || "                             \
    "while read -r _ here _ state _; do case $table/${here#*:}/$state in "                         \
    "tcp*/$port/0A|udp*/$port/07) echo \"$here\";; esac; done </proc/net/$table; done; }; "        \
    "command -v pgrep >/dev/null || pgrep() { for file in /proc/[0-9]*/comm; do "                  \
    "read -r name <\"$file\" && case $name in *\"$1\"*) return 0;; esac; done 2>/dev/null; "       \
    "return 1; }; "                                                                                \
    "ready=$1; until (set --; eval \"$ready\"); do sleep 0.2; done"

/* For a build: runs the start command, $2, and then the above. It fails if that command does. */
#define SCRIPT_TRY_START                                                                           \
    "trap 'exit 1' USR1; { (start=$2; set --; eval \"$start\") || "                                \
    "{ echo \"The start command exited with $?\"; kill -USR1 $$; }; } & " SCRIPT_AWAIT_READY
