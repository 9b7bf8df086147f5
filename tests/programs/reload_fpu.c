/* Loads the floating-point unit's state, over and over, until it is killed. */
#include <fenv.h>

int main(void)
{
    while (fesetenv(FE_DFL_ENV) == 0)
        continue;
    return 1;
}
