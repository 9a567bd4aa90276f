/* An executable whose malloc jumps, through a pointer, to an allocator that has no known name. */
#include "heap_ledger.h"

static char arena[1 << 24], *next = arena;

static void *take(size_t size)
{
    return (next += (size + 15) & ~15) - ((size + 15) & ~15);
}

static void *(*volatile chosen)(size_t) = take;

SITE void *malloc(size_t size)
{
    return chosen(size);
}

SITE void free(void *block)
{
    __asm__ volatile("");
}

SITE void forwarded(void)
{
    free(freed(allocated(ACCOUNT(), malloc(100), 100)));
    __asm__ volatile("");
}

int main(void)
{
    pause_at("ready");
    for (int i = 0; i < 1000; i++)
        forwarded();
    print_accounts();
}
