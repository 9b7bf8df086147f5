/* mayfly-supervisor: what a server or `mayfly create` starts for each sandbox. */
#include "vmm/supervisor/supervisor.h"

int main(void)
{
    return supervisor_main();
}
