/* Landlock: denies every path that is not named, and TCP and outside signals where it can. */
#pragma once

#include "vmm/jail/jail.h"

enum {
    LANDLOCK_MAY_SIGNAL = 1 << 0,  /* processes outside the rule set */
    LANDLOCK_MAY_CONNECT = 1 << 1, /* by TCP */
};

/* Returns a rule set that allows nothing but `exceptions`. */
MUST_CHECK int landlock_deny_all(unsigned exceptions, struct error *err);

/* A folder's access extends to all that is beneath it. */
enum file_access {
    ACCESS_RUN, /* read and execute */
    ACCESS_READ,
    ACCESS_READ_FILES,   /* but open no folder */
    ACCESS_LIST,         /* open folders, but no file */
    ACCESS_WRITE_FILE,   /* gives a folder nothing */
    ACCESS_WRITE_FOLDER, /* make, change and remove files and folders, but no other kind */
};

/* Adds a rule for the file or folder that `fd` is open on. */
MUST_CHECK int landlock_allow(int rules, int fd, enum file_access access, struct error *err);

/* Returns a rule set that allows reading and running `program` (if not -1) and the spec's paths. */
MUST_CHECK int landlock_prepare(const struct jail_spec *spec, int program, struct error *err);

/* Needs no_new_privs. */
MUST_CHECK int landlock_enter(int rules, struct error *err);
