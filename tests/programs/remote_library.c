/* A library for remote_user.c. Its allocator is named and laid out like HAProxy's, so that it is
 * probed by default. */
struct pool_head {
    long unused;
    unsigned size;
    char padding[36], name[16];
};

static struct pool_head pool = {.size = 8, .name = "own"};
static char object;

__attribute__((noipa)) void *__pool_alloc(struct pool_head *head)
{
    return head->size ? &object : 0;
}

__attribute__((noipa)) static long grind(void)
{
    volatile long sum = 0;
    for (int i = 0; i < 1000000; i++)
        sum += i;
    return sum;
}

long serve(void)
{
    return grind() + !__pool_alloc(&pool);
}
