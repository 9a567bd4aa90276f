/* Spins in code that it has written itself, which has a frame pointer and no unwind information. */
#include "spin.h"

#include <string.h>
#include <sys/mman.h>

/* push rbp; mov rbp, rsp; 1: dec rdi; jnz 1b; pop rbp; ret */
static const char code[] = "\x55\x48\x89\xe5\x48\xff\xcf\x75\xfb\x5d\xc3";

KEPT void call_generated(void (*count_down)(long), double seconds)
{
    for (double end = thread_seconds() + seconds; thread_seconds() < end;)
        count_down(3000000);
}

/* Usage: generated_code SECONDS [PIECES]: first maps that many pieces of code, none adjacent. */
int main(int argc, char **argv)
{
    for (int i = argc > 2 ? 2 * atoi(argv[2]) : 0; i; i--)
        mmap(NULL, 4096, i % 2 ? PROT_EXEC : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof(code));
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    call_generated(page, seconds_from(argc, argv));
    return 0;
}
