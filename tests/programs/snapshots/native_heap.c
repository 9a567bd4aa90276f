// Brings the heap into the state that the arguments name, prints the allocator's own figures as
// JSON, and waits. It does the same for each name that it reads.
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MB (1 << 20)
#define THREADS 6

struct node {
    struct node *next;
};

int mallctl(const char *, void *, size_t *, void *, size_t) __attribute__((weak));
int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

struct node *sessions, *pinned[THREADS + 1], *of_threads[THREADS];
void *buffers[16];
void *volatile sink;
static pthread_barrier_t barrier;

static void *filled(size_t size)
{
    sink = memset(malloc(size), 0x5a, size);
    void *block = sink;
    sink = NULL;
    return block;
}

static void push(struct node **list, size_t size)
{
    struct node *node = filled(size);
    node->next = *list;
    *list = node;
}

static void release(struct node **list)
{
    while (*list) {
        struct node *next = (*list)->next;
        free(*list);
        *list = next;
    }
}

// Frees all but one block in `every`, of those that take `total` bytes.
static void fragment(struct node **kept, size_t total, size_t size, int every)
{
    struct node *freed = NULL;
    for (size_t n = 1; n <= total / size; n++)
        push(n % every ? &freed : kept, size);
    release(&freed);
}

static void in_threads(void *(*work)(void *), long count)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    for (long n = 0; n < count; n++) {
        pthread_create(&thread, NULL, work, (void *)n);
        pthread_barrier_wait(&barrier);
    }
}

static void *rest(void)
{
    pthread_barrier_wait(&barrier);
    for (;;)
        pause();
}

static void held(void)
{
    for (int n = 0; n < 40000; n++)
        push(&sessions, 104);
}

static void dropped(void)
{
    release(&sessions);
}

static void blobs(void)
{
    for (int n = 0; n < 100; n++)
        push(&pinned[THREADS], 50000);
}

// The buffer gets memory that has held pointers, and keeps them.
static void stale_buffer(void)
{
    FILE *file = fopen("/dev/null", "w");
    struct node **copies = malloc(16384), *node = sessions;
    for (int n = 0; n < 16384 / 8; n++, node = node->next)
        ((struct node *volatile *)copies)[n] = node;
    free(copies);
    fputc('x', sink = file);
}

static void trim(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

static void holes(void)
{
    fragment(&pinned[THREADS], 16 * MB, 4000, 50);
}

static void crumbs(void)
{
    fragment(&pinned[THREADS], 32 * MB, 200, 8);
}

static void fast_bins(void)
{
    fragment(&pinned[THREADS], 3 * MB, 48, 10);
}

// Freeing a mapped block raises the threshold for trimming.
static void untrimmed(void)
{
    struct node *freed = NULL;
    free(filled(20 * MB));
    for (int n = 0; n < 4000; n++)
        push(&freed, 4000);
    release(&freed);
}

static void mapped(void)
{
    for (int n = 0; n < 6; n++) {
        buffers[n] = filled(MB);
        // The kernel merges this mapping with its neighbours.
        void *other = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memset(other, 1, 8192);
    }
    for (int n = 0; n < 4; n++)
        buffers[6 + n] = memset(memalign(32 << 4 * n, MB), 0x5a, MB);
    buffers[7] = memset(realloc(buffers[7], 3 * MB), 0x5a, 3 * MB);
}

static void regrown(void)
{
    buffers[0] = realloc(buffers[0], 5 * MB);
}

static void lost(void)
{
    struct node *list = NULL;
    for (int n = 0; n < 3000; n++)
        push(&list, 1016);
    for (int n = 0; n < 2000; n++)
        filled(504);
    filled(MB);
}

static void *fill_arena(void *number)
{
    for (int n = 0; n < 2000; n++)
        push(&of_threads[(long)number], 264);
    fragment(&pinned[(long)number], 6 * MB, 4000, 100);
    return rest();
}

static void threads(void)
{
    in_threads(fill_arena, THREADS);
}

// More than fits into one of an arena's heaps. Most of its pages stay untouched.
static void *overfill_arena(void *number)
{
    for (int n = 0; n < 1500; n++) {
        struct node *node = malloc(100000);
        node->next = of_threads[0];
        of_threads[0] = node;
    }
    return rest();
}

static void sub_heaps(void)
{
    in_threads(overfill_arena, 1);
}

// Leaves blocks of many sizes in the thread's cache, and nothing else.
static void *fill_cache(void *number)
{
    struct node *freed = NULL;
    for (int size = 24; size <= 1032; size += 16)
        for (int n = 0; n < 7; n++)
            push(&freed, size);
    release(&freed);
    return rest();
}

static void caches(void)
{
    in_threads(fill_cache, THREADS);
}

static void own_sbrk(void)
{
    memset(sbrk(MB + 24), 0x21, MB + 24);
}

static void blocked_brk(void)
{
    char *end = (char *)(((uintptr_t)sbrk(0) + 4095) & -4096);
    mmap(end + 4096, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// As an overflow of the block before would.
static void damaged(void)
{
    struct node *node = sessions;
    for (int n = 0; n < 20000; n++)
        node = node->next;
    ((volatile size_t *)node)[-1] = 0x4141414141414141;
}

// The child goes on.
static void forked(void)
{
    if (fork()) {
        wait(NULL);
        _exit(0);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

#define STEP(name)                                                                                 \
    {                                                                                              \
#name, name                                                                                \
    }
static const struct {
    const char *name;
    void (*run)(void);
} steps[] = {
    STEP(held),     STEP(holes),        STEP(crumbs),  STEP(fast_bins), STEP(untrimmed),
    STEP(mapped),   STEP(lost),         STEP(threads), STEP(sub_heaps), STEP(caches),
    STEP(own_sbrk), STEP(blocked_brk),  STEP(damaged), STEP(forked),    STEP(trim),
    STEP(regrown),  STEP(stale_buffer), STEP(dropped), STEP(blobs),
};

static __attribute__((noinline)) void wipe_stack(void)
{
    volatile char area[1 << 16];
    for (size_t n = 0; n < sizeof area; n++)
        area[n] = 0;
}

static void print_figures(void)
{
    size_t allocated = 0, unused = 0, size = sizeof allocated;
    if (mallctl) {
        uint64_t epoch = 1;
        mallctl("epoch", NULL, NULL, &epoch, sizeof epoch);
        mallctl("stats.allocated", &allocated, &size, NULL, 0);
    } else {
#ifdef __GLIBC__
#if __GLIBC_MINOR__ >= 33
        struct mallinfo2 info = mallinfo2();
#else
        struct mallinfo info = mallinfo();
#endif
        allocated = info.uordblks + info.hblkhd;
        unused = info.fordblks;
#endif
    }
    printf("{\"pid\": %d, \"allocated\": %zu, \"free\": %zu}\n", getpid(), allocated, unused);
}

static void run(const char *name)
{
    for (size_t n = 0; n < sizeof steps / sizeof *steps; n++)
        if (!strcmp(name, steps[n].name))
            steps[n].run();
    wipe_stack();
}

int main(int count, char **arguments)
{
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int n = 1; n < count; n++)
        run(arguments[n]);
    if (__lsan_do_recoverable_leak_check)
        _exit(!__lsan_do_recoverable_leak_check());
    for (char name[32]; print_figures(), scanf("%31s", name) == 1;)
        run(name);
}
