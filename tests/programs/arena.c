/* A pool allocator and an arena, for tests/integration/probes/test_pools.py, which knows these
 * numbers. */
#include <pthread.h>
#include <stdlib.h>

#define KEPT __attribute__((noipa))

struct kind {
    long flags;
    unsigned short size;
};

struct pool {
    const char *name;
    struct kind *kind;
};

struct arena {
    char name[16];
    size_t used;
    char memory[1 << 16];
};

KEPT void *pool_get(int may_fail, struct pool *pool)
{
    void *volatile object = may_fail ? NULL : malloc(pool->kind->size);
    return object;
}

KEPT void *pool_get_zeroed(struct pool *pool)
{
    char *object = pool_get(0, pool);
    *object = 0;
    return object;
}

KEPT void pool_put(void *object)
{
    free(object);
}

void pool_release(void *object) __attribute__((alias("pool_put")));

KEPT void *arena_take(struct arena *arena, size_t size)
{
    arena->used += size;
    return arena->memory + arena->used - size;
}

KEPT void arena_clear(struct arena *arena)
{
    arena->used = 0;
}

static struct pool small = {"small", &(struct kind){0, 24}};
static struct pool large = {"large", &(struct kind){0, 4000}};
static struct arena request = {"request"};

static void *work(void *unused)
{
    for (int number = 0; number < 250; number++) {
        void *object = pool_get(0, &small);
        if (number % 10)
            pool_put(object);
        pool_put(pool_get_zeroed(&large));
        pool_put(pool_get(1, &large));
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[4];
    /* BPF cannot read a page that the program has never touched. */
    (void)*(volatile const char *)small.name;
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    for (int number = 0; number < 103; number++) {
        if (number % 10 == 0)
            arena_clear(&request);
        arena_take(&request, 100);
    }
    pool_put(malloc(1));
    return 0;
}
