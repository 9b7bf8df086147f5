#pragma once

/* Tells the server's pool which VMs the keys' policies make likely. */
void priming_refresh(void);
