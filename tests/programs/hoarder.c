/* Allocates for ever, and never frees. */
#include <stdlib.h>
#include <unistd.h>

static void *volatile latest;

__attribute__((noinline)) void hoard(void)
{
    latest = malloc(256);
}

int main(void)
{
    for (;;) {
        hoard();
        for (volatile int i = 0; i < 500000; i++)
            ;
        usleep(2000);
    }
}
