/* A tight loop of malloc(64) and free. For each line of input it runs for that many seconds, and
 * prints the nanoseconds that a pair took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (double length; scanf("%lf", &length) == 1;) {
        double start = seconds(), pairs = 0;
        for (; seconds() < start + length; pairs += 256) {
            for (int i = 0; i < 256; i++)
                free(malloc(64));
        }
        printf("%f\n", (seconds() - start) * 1e9 / pairs);
    }
}
