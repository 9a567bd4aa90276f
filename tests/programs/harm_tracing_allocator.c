/* An allocator that looks up who called it, as heap profilers and debugging allocators do. */
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_FRAMES 16

void *__libc_malloc(size_t);
void __libc_free(void *);

static void *volatile outermost, *volatile block;
static volatile int tracing, broken;

static void *outermost_frame(void)
{
    void *frames[MOST_FRAMES];
    return frames[backtrace(frames, MOST_FRAMES) - 1];
}

__attribute__((noipa)) void *malloc(size_t size)
{
    void *allocated = __libc_malloc(size);
    if (tracing)
        broken += outermost_frame() != outermost;
    return allocated;
}

__attribute__((noipa)) void free(void *allocated)
{
    __libc_free(allocated);
}

int main(void)
{
    outermost = outermost_frame();
    tracing = 1;
    for (int i = 0; i < 20000; i++) {
        block = malloc(64);
        free(block);
    }
    tracing = 0;
    printf("%d broken backtraces\n", broken);
    return broken > 0;
}
