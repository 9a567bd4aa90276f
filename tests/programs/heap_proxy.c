/* A library whose functions only jump to those of another, which have no standard names. */
#include <stddef.h>

void *behind_malloc(size_t), *behind_aligned_alloc(size_t, size_t), *behind_calloc(size_t, size_t);
void *behind_realloc(void *, size_t);
void behind_free(void *);

void *malloc(size_t size)
{
    return behind_malloc(size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return behind_aligned_alloc(alignment, size);
}

void *calloc(size_t count, size_t size)
{
    return behind_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    return behind_realloc(block, size);
}

void free(void *block)
{
    behind_free(block);
}
