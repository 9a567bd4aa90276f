// Spins under kitchen > knead_dough, and under kitchen > bake_bread once it gets SIGUSR1.
#include <signal.h>

static volatile sig_atomic_t baking;
static volatile unsigned long work;

static void start_baking(int number)
{
    baking = number;
}

__attribute__((noipa)) void knead_dough(void)
{
    while (!baking)
        work++;
}

__attribute__((noipa)) void bake_bread(void)
{
    while (baking)
        work++;
}

__attribute__((noipa)) void kitchen(void)
{
    knead_dough();
    bake_bread();
    work++;
}

int main(void)
{
    signal(SIGUSR1, start_baking);
    kitchen();
    return 0;
}
