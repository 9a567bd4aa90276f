/* faulting ROUNDS|SECONDSs [stay]: takes three times as many page faults in `much` as in `little`,
 * so many times or for so much CPU time. Then has 1,000 pages populated and asks for huge ones, and
 * prints the kernel's count of all its faults. With `stay` it then waits for another line. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#define HUGE (2 << 20)

static inline __attribute__((always_inline)) long touch(long bytes, int advice, int flags)
{
    struct rusage before, after;
    char *start = mmap(NULL, bytes + HUGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    volatile char *aligned = start + (-(long)start & (HUGE - 1));
    madvise(start, bytes + HUGE, advice);
    getrusage(RUSAGE_SELF, &before);
    for (long at = 0; at < bytes; at += 4096)
        aligned[at] = 1;
    getrusage(RUSAGE_SELF, &after);
    munmap(start, bytes + HUGE);
    return after.ru_minflt - before.ru_minflt;
}

__attribute__((noipa)) long much(void)
{
    return touch(300 * 4096, MADV_NOHUGEPAGE, 0);
}

__attribute__((noipa)) long little(void)
{
    return touch(100 * 4096, MADV_NOHUGEPAGE, 0);
}

__attribute__((noipa)) long huge(void)
{
    return touch(4 * HUGE, MADV_HUGEPAGE, 0);
}

int main(int count, char **words)
{
    struct rusage first, last;
    char *unit;
    double amount = strtod(words[1], &unit);
    puts("ready");
    fflush(stdout);
    getchar();
    getrusage(RUSAGE_SELF, &first);
    for (int round = 0; *unit ? clock() < amount * CLOCKS_PER_SEC : round < amount; round++)
        much(), little();
    touch(1000 * 4096, MADV_NOHUGEPAGE, MAP_POPULATE);
    long in_huge = huge();
    getrusage(RUSAGE_SELF, &last);
    printf("%ld %ld\n", last.ru_minflt + last.ru_majflt - first.ru_minflt - first.ru_majflt,
           in_huge);
    fflush(stdout);
    if (count > 2)
        getchar();
    return 0;
}
