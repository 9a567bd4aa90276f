/* tenant BUSY_MS REST_MS: works and rests in turn, for ever. With REST_MS 0 it works once.
 * WORK names its hot function, so that two builds can be told apart. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double cpu_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

__attribute__((noinline)) void WORK(double ms)
{
    for (double end = cpu_ms() + ms; cpu_ms() < end;) {
        void *volatile block = malloc(100);
        for (volatile int i = 0; i < 50000; i++)
            ;
        free(block);
    }
}

int main(int count, char **words)
{
    if (count != 3)
        return 2;
    int rest_ms = atoi(words[2]);
    srand(getpid());
    do {
        WORK(atof(words[1]));
        if (rest_ms)
            usleep(rand() % (2000 * rest_ms));
    } while (rest_ms);
    return 0;
}
