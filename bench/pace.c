/* pace SECONDS: prints the CPU nanoseconds of one call of `step`. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BATCH 1024

static volatile long sink;

__attribute__((noipa)) static long leaf(long number)
{
    return sink = number;
}

__attribute__((noipa)) long step(long number)
{
    return leaf(number) + number;
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **words)
{
    long done = 0;
    double start = cpu_seconds(), spent = 0;
    for (; spent < atof(words[1]); spent = cpu_seconds() - start, done += BATCH) {
        for (long number = 0; number < BATCH; number++)
            step(number);
    }
    printf("%f\n", spent * 1e9 / done);
    return 0;
}
