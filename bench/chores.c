/* chores faults|forks|commands|switches SECONDS: after a line on stdin, does one thing again and
 * again. Prints the CPU nanoseconds that it took each time, with its children's: the mean, and the
 * tenth percentile of short batches, which a noisy host moves less. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGES 256
#define MOST_BATCHES 1000000

static int there[2], back[2];

static double nanoseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static double cpu_time(void)
{
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    return nanoseconds(CLOCK_THREAD_CPUTIME_ID) +
           (children.ru_utime.tv_sec + children.ru_stime.tv_sec) * 1e9 +
           (children.ru_utime.tv_usec + children.ru_stime.tv_usec) * 1e3;
}

static int faults(void)
{
    static volatile char *pages;
    if (!pages)
        pages = mmap(NULL, PAGES * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int page = 0; page < PAGES; page++)
        pages[page * 4096] = 1;
    madvise((void *)pages, PAGES * 4096, MADV_DONTNEED);
    return PAGES;
}

static int children(const char *program)
{
    for (int child = 0; child < 4; child++) {
        if (!fork()) {
            if (program)
                execl(program, program, NULL);
            _exit(0);
        }
        wait(NULL);
    }
    return 4;
}

static int forks(void)
{
    return children(NULL);
}

static int commands(void)
{
    return children("/bin/true");
}

static int switches(void)
{
    char byte = 0;
    if (!there[1] && !pipe(there) && !pipe(back) && !fork()) {
        close(there[1]);
        while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1)
            ;
        _exit(0);
    }
    int trips = 0;
    while (trips < 100 && write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1)
        trips++;
    return trips;
}

static int compare(const void *left, const void *right)
{
    return (*(double *)left > *(double *)right) - (*(double *)left < *(double *)right);
}

int main(int count, char **words)
{
    static double each[MOST_BATCHES];
    int (*chore)(void) = !strcmp(words[1], "faults")     ? faults
                         : !strcmp(words[1], "forks")    ? forks
                         : !strcmp(words[1], "commands") ? commands
                                                         : switches;
    puts("ready");
    fflush(stdout);
    getchar();
    double end = nanoseconds(CLOCK_MONOTONIC) + atof(words[2]) * 1e9;
    double start = cpu_time(), latest = start;
    long done = 0, batches = 0;
    while (batches < MOST_BATCHES && nanoseconds(CLOCK_MONOTONIC) < end) {
        double before = latest;
        int times = chore();
        latest = cpu_time();
        each[batches++] = (latest - before) / times;
        done += times;
    }
    qsort(each, batches, sizeof(*each), compare);
    printf("%f %f\n", (latest - start) / done, each[batches / 10]);
    return 0;
}
