#include "vmm/audit/payer.h"

static _Thread_local struct audit_payer current;

void audit_payer_set(struct audit_payer payer)
{
    current = payer;
}

int audit_payer_admit(struct error *err)
{
    return current.admit ? current.admit(current.account, err) : 0;
}

void audit_payer_charge(uint64_t size)
{
    if (current.charge)
        current.charge(current.account, size);
}
