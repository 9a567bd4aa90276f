/* Allocates in the ways that its arguments name, between "ready" and "done", and keeps a ledger. */
#define _GNU_SOURCE
#include "heap_ledger.h"
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#ifdef __GLIBC__
#include <linux/filter.h>
#include <linux/seccomp.h>
#endif

#define THREADS 8
#define SHARED 64

static long rounds;
static volatile size_t too_much = SIZE_MAX;
static const char text[] = "a string that is longer than the 64 bytes which are read at one time, "
                           "so that it takes more than one piece to measure";

#define BY(name, call)                                                                             \
    SITE struct owned by_##name(size_t size)                                                       \
    {                                                                                              \
        void *block = call;                                                                        \
        return allocated(ACCOUNT(), block, size);                                                  \
    }
BY(malloc_call, malloc(size))
BY(calloc_call, calloc(size / 4, 4))
BY(memalign_call, memalign(64, size))
BY(aligned_alloc_call, aligned_alloc(16, (size = size * 4)))
BY(valloc_call, valloc(size))
BY(posix_memalign_call, posix_memalign(&block, 32, size) ? NULL : block)
BY(strdup_call, (size = sizeof text, strdup(text)))
BY(strndup_call, (size = size % 100 + 1, strndup(text, size - 1)))
#ifdef WITH_PVALLOC
BY(pvalloc_call, pvalloc(size))
#endif

static struct owned (*const sites[])(size_t) = {
    by_malloc_call, by_calloc_call,         by_memalign_call, by_aligned_alloc_call,
    by_valloc_call, by_posix_memalign_call, by_strdup_call,   by_strndup_call,
#ifdef WITH_PVALLOC
    by_pvalloc_call
#endif
};

SITE struct owned by_realloc_call(struct owned old, size_t size)
{
    return allocated(ACCOUNT(), realloc(freed(old), size), size);
}

SITE struct owned by_reallocarray_call(struct owned old, size_t size)
{
    return allocated(ACCOUNT(), reallocarray(freed(old), size / 4, 4), size);
}

SITE void discard(struct owned owned)
{
    free(freed(owned));
}

static struct owned shared[SHARED];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct owned exchange(unsigned place, struct owned owned)
{
    pthread_mutex_lock(&lock);
    struct owned old = shared[place % SHARED];
    shared[place % SHARED] = owned;
    pthread_mutex_unlock(&lock);
    return old;
}

/* Threads resize and free each other's blocks. A few blocks are kept, and some are huge. */
static void *use_every_function(void *number)
{
    unsigned seed = (uintptr_t)number;
    for (long i = 0; i < rounds; i++) {
        size_t size = 4 * (1 + rand_r(&seed) % (i % 97 ? 200 : 100000));
        struct owned owned = sites[i % (sizeof sites / sizeof *sites)](size);
        if (i % 50 == 49)
            continue;
        owned = exchange(rand_r(&seed), owned);
        if (i % 3)
            owned = i % 3 == 1 ? by_realloc_call(owned, size) : by_reallocarray_call(owned, size);
        discard(owned);
    }
    return NULL;
}

static void *resize_shared_blocks(void *number)
{
    unsigned seed = (uintptr_t)number;
    for (long i = 0; i < rounds; i++) {
        struct owned owned = exchange(rand_r(&seed), (struct owned){0});
        discard(exchange(rand_r(&seed), by_realloc_call(owned, 1100 + rand_r(&seed) % 3000)));
    }
    return NULL;
}

static void in_threads(void *(*work)(void *))
{
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, (void *)i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < SHARED; i++)
        discard(exchange(i, (struct owned){0}));
}

SITE void fail_to_allocate(void)
{
    void *block = NULL;
    struct owned kept = by_malloc_call(100);
    if (malloc(too_much) || calloc(too_much / 2 + 1, 2) || !posix_memalign(&block, 3, 64) ||
        realloc(kept.block, too_much / 2) || reallocarray(kept.block, too_much / 2 + 1, 2))
        abort();
    free(NULL);
    discard(kept);
}

static void *older_blocks[100];

SITE void free_older_blocks(void)
{
    for (int i = 0; i < 100; i++)
        free(older_blocks[i]);
}

SITE void map_memory(void)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    for (int i = 0; i < 3; i++) {
        struct owned map = allocated(ACCOUNT(), mmap(0, 8192, PROT_WRITE, flags, -1, 0), 8192);
        if (i)
            map = allocated(ACCOUNT(), mremap(freed(map), 8192, 65536, MREMAP_MAYMOVE), 65536);
        if (i < 2)
            munmap(freed(map), map.size);
    }
    struct owned given_back = allocated(ACCOUNT(), mmap(0, 4096, PROT_WRITE, flags, -1, 0), 4096);
    mmap(freed(given_back), 4096, PROT_NONE, flags | MAP_FIXED, -1, 0);
    munmap(mmap(0, 1 << 30, PROT_NONE, flags, -1, 0), 1 << 30);
}

/* posix_memalign faults when it stores its result, and the handler jumps out of the call. */
static sigjmp_buf escape;

static void jump_out(int number)
{
    siglongjmp(escape, 1);
}

SITE void allocate_further_down(int depth)
{
    if (depth)
        allocate_further_down(depth - 1);
    discard(by_malloc_call(24));
}

SITE void jump_out_of_calls(void)
{
    signal(SIGSEGV, jump_out);
    for (volatile int i = 0; i < 100; i++) {
        if (!sigsetjmp(escape, 1) && posix_memalign((void **)(too_much >> 60), 32, 32) >= 0)
            abort();
        discard(allocated(ACCOUNT(), malloc(40), 40));
        allocate_further_down(i % 5);
    }
}

/* Or the handler waits for the test, so that the call is running when the probes arrive. */
static void **guarded;

static void wait_inside_call(int number)
{
    pause_at("ready");
    mprotect(guarded, 4096, PROT_READ | PROT_WRITE);
}

static void start_inside_call(void)
{
    guarded = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, wait_inside_call);
    if (posix_memalign(guarded, 32, 32))
        abort();
    free(*guarded);
}

static void allow_few_system_calls(void)
{
#ifdef __GLIBC__
#define ALLOW(name)                                                                                \
    {BPF_JMP | BPF_JEQ, 0, 1, SYS_##name},                                                         \
    {                                                                                              \
        BPF_RET, 0, 0, SECCOMP_RET_ALLOW                                                           \
    }
    struct sock_filter filter[] = {{BPF_LD | BPF_W | BPF_ABS, 0, 0, 0},
                                   ALLOW(read),
                                   ALLOW(write),
                                   ALLOW(brk),
                                   ALLOW(getrandom),
                                   ALLOW(exit_group),
                                   {BPF_RET, 0, 0, SECCOMP_RET_KILL_PROCESS}};
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program))
        abort();
#endif
}

/* Each bit of `path` chooses one of two calls, so every path is a stack of its own. */
SITE void descend(long path, int depth)
{
    static volatile int ways[2];
    if (!depth) {
        discard(allocated(ACCOUNT(), malloc(32), 32));
    } else if (path & 1) {
        descend(path >> 1, depth - 1);
        ways[1]++;
    } else {
        ways[0]++;
        descend(path >> 1, depth - 1);
    }
}

BY(small_blocks, malloc(size))
BY(middling_blocks, malloc(size))
BY(large_blocks, malloc(size))
BY(rare_blocks, malloc(size))

static void mix_sizes(void)
{
    unsigned seed = 1;
    for (long i = 0; i < rounds; i++) {
        discard(by_small_blocks(16 + rand_r(&seed) % 64));
        if (i % 4 == 0)
            discard(by_middling_blocks(200 + rand_r(&seed) % 300));
        if (i % 16 == 0)
            discard(by_large_blocks(900));
        if (i % 1000 == 0)
            discard(by_rare_blocks(20000));
    }
}

BY(tiny_blocks, malloc(size))
BY(scattered_blocks, malloc(size))
BY(huge_blocks, malloc(size))

/* Most calls make few of the bytes. Sizes go from one byte to beyond glibc's limit for mmap. */
static void *spread_sizes(void *number)
{
    unsigned seed = (uintptr_t)number + 1;
    for (long i = 0; i < rounds; i++) {
        discard(by_tiny_blocks(1 + rand_r(&seed) % 48));
        if (i % 32 == 0)
            discard(by_scattered_blocks(1 + rand_r(&seed) % (16 << rand_r(&seed) % 12)));
        if (i % 16 == 0)
            discard(by_realloc_call(by_middling_blocks(400), 401 + rand_r(&seed) % 600));
        if (rand_r(&seed) % 2000 == 0)
            discard(by_huge_blocks(140000));
    }
    return NULL;
}

static void fork_children(void)
{
    for (long i = 0; i < rounds; i++) {
        int status = 0;
        pid_t child = fork();
        for (int j = 0; j < 2000; j++)
            discard(by_malloc_call(64));
        if (!child)
            _exit(7);
        if (waitpid(child, &status, 0) != child || !WIFEXITED(status) || WEXITSTATUS(status) != 7)
            abort();
    }
}

static void *act(void *words)
{
    char **word = words;
#define IS(name) !strcmp(*word, name)
    if (IS("inside"))
        start_inside_call();
    else
        pause_at("ready");
    for (; *word; word++) {
        if (IS("every"))
            in_threads(use_every_function);
        if (IS("resize"))
            in_threads(resize_shared_blocks);
        if (IS("fail"))
            fail_to_allocate();
        if (IS("older"))
            free_older_blocks();
        if (IS("map"))
            map_memory();
        if (IS("jump"))
            jump_out_of_calls();
        if (IS("mix"))
            mix_sizes();
        if (IS("spread"))
            in_threads(spread_sizes);
        if (IS("fork"))
            fork_children();
        for (long i = 0; IS("paths") && i < rounds; i++)
            descend(i, 17);
        for (long i = 0; IS("pairs") && i < rounds; i++)
            discard(by_malloc_call(64));
        for (long i = 0; IS("keep") && i < rounds; i++)
            by_small_blocks(24);
    }
    print_accounts();
    _exit(0);
}

int main(int argc, char **argv)
{
    rounds = atol(argv[1]);
    for (int i = 0; i < 100; i++)
        older_blocks[i] = malloc(100);
    if (!strcmp(argv[2], "seccomp"))
        allow_few_system_calls();
    if (!strcmp(argv[2], "orphan")) {
        pthread_t thread;
        pthread_create(&thread, NULL, act, argv + 2);
        pthread_exit(NULL);
    }
    act(argv + 2);
}
