/* Burns CPU time in a way that the optimiser leaves alone. */
#pragma once

#include <stdlib.h>
#include <time.h>

#define KEPT __attribute__((noinline, used))
#define NO_TAIL_CALL __asm__ volatile("")
#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE double thread_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

ALWAYS_INLINE void spin_here(double seconds)
{
    double end = thread_seconds() + seconds;
    while (thread_seconds() < end)
        for (long i = 0; i < 300000; i++)
            __asm__ volatile("");
}

static KEPT void spin(double seconds)
{
    spin_here(seconds);
}

ALWAYS_INLINE double seconds_from(int argc, char **argv)
{
    return argc > 1 ? atof(argv[1]) : 0.3;
}
