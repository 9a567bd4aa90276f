/* Each function whose name starts with `site` allocates once, directly or through wrappers whose
 * names do not give them away. `session_malloc` and `my_alloc` only sound like wrappers. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define APART __attribute__((noinline))
#define INLINED static inline __attribute__((always_inline))

struct node {
    struct node *next;
    long value;
};
void *kept[64];
size_t total, count;
volatile size_t some = 100;
void *(*volatile hook)(size_t) = malloc;

APART void *must_have(size_t size)
{
    void *block = malloc(size);
    if (!block) {
        fprintf(stderr, "no room for %zu bytes\n", size);
        exit(1);
    }
    return block;
}

static APART void *of_one_size(size_t size)
{
    void *block = malloc(size);
    if (!block)
        abort();
    return block;
}

INLINED void *inlined(size_t size)
{
    void *block = malloc(size);
    if (!block)
        abort();
    return block;
}

APART void *counted(size_t size)
{
    void *block = must_have(size ? size : 1);
    total += malloc_usable_size(block);
    return block;
}

APART void *zeroed(size_t number, size_t size)
{
    return memset(must_have(number * size), 0, number * size);
}

APART void *with_header(size_t size)
{
    size_t *block = malloc(size + 16);
    if (!block)
        return NULL;
    block[0] = size;
    return block + 2;
}

APART void *insist(void *block)
{
    if (!block)
        abort();
    return block;
}

APART void *checked_elsewhere(size_t size)
{
    return insist(calloc(1, size));
}

APART void *retried(void *old, size_t size)
{
    void *block;
    while (!(block = realloc(old, size)))
        malloc_trim(0);
    return block;
}

APART void *hooked(size_t size)
{
    void *block = hook(size);
    count++;
    return block;
}

APART void *aligned(size_t size)
{
    void *block;
    return posix_memalign(&block, 64, size) ? NULL : block;
}

APART void *pages(size_t size)
{
    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return block == MAP_FAILED ? NULL : block;
}

#define SITE(wrapper, ...)                                                                         \
    APART void site_of_##wrapper(void)                                                             \
    {                                                                                              \
        void *block = wrapper(__VA_ARGS__);                                                        \
        kept[count++] = block;                                                                     \
    }
SITE(must_have, some)
SITE(of_one_size, 72)
SITE(inlined, 56)
SITE(counted, some)
SITE(zeroed, some, 8)
SITE(with_header, some)
SITE(checked_elsewhere, some)
SITE(retried, kept[63], some)
SITE(hooked, some)
SITE(aligned, some)
SITE(pages, some)

APART struct node *site_fills(size_t size)
{
    struct node *node = must_have(size);
    node->value = 7;
    return node;
}

APART char *site_copies(const char *text, size_t size)
{
    return memcpy(malloc(size), text, size);
}

APART char *site_fills_in_a_loop(size_t size)
{
    char *block = must_have(size);
    for (size_t i = 0; i < size; i++)
        block[i] = i;
    return block;
}

APART void *site_stores(size_t size)
{
    return kept[count++] = malloc(size);
}

APART void site_drops(size_t size)
{
    void *volatile block = malloc(size);
}

APART struct node *site_knows_its_size(long unused)
{
    struct node *node = malloc(sizeof(*node));
    if (!node)
        abort();
    return node;
}

INLINED struct node *site_inlined(void)
{
    struct node *node = inlined(sizeof(*node));
    node->value = some;
    return node;
}

APART struct node *session_malloc(void)
{
    struct node *node = malloc(sizeof(*node));
    node->value = 1;
    return node;
}

APART void *my_alloc(size_t size)
{
    return memset(malloc(size), 1, size);
}

int main(int unused, char **words)
{
    site_of_must_have();
    site_of_of_one_size();
    site_of_inlined();
    site_of_counted();
    site_of_zeroed();
    site_of_with_header();
    site_of_checked_elsewhere();
    site_of_retried();
    site_of_hooked();
    site_of_aligned();
    site_of_pages();
    site_drops(some);
    site_stores(some);
    kept[40] = site_fills(some);
    kept[41] = site_copies((char *)kept, some);
    kept[42] = site_fills_in_a_loop(some);
    kept[43] = site_knows_its_size(some);
    kept[44] = site_inlined();
    kept[45] = session_malloc();
    kept[46] = my_alloc(some);
}
