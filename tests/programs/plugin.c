/* A library whose one busy function is called NAME. All its builds have the same size. */
#include "spin.h"

static KEPT void NAME(double seconds)
{
    volatile char frame[FRAME];
    frame[0] = 0;
    spin_here(seconds + frame[0]);
}

void work(double seconds)
{
    NAME(seconds);
    NO_TAIL_CALL;
}

void nothing(void)
{
}
