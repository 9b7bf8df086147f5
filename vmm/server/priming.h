#pragma once

/* Tells the pool which VMs to keep ready, going by the keys' policies. */
void priming_refresh(void);
