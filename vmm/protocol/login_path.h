/*
 * Keeps an image's PATH in a login shell. /etc/profile replaces PATH, and then reads the files in
 * /etc/profile.d. This one comes first, and puts it back. Later ones and ~/.profile may add to it.
 */
#pragma once

#define LOGIN_PATH_VARIABLE "MAYFLY_PATH"
#define LOGIN_PATH_FILE "/etc/profile.d/00-mayfly-path.sh"
#define LOGIN_PATH_SCRIPT "PATH=${" LOGIN_PATH_VARIABLE ":-$PATH}; unset " LOGIN_PATH_VARIABLE
