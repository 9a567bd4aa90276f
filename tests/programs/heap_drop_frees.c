/* Preloaded, it plants a leak: one in DROP_ONE_IN of the frees of blocks whose usable size is
 * between DROP_FROM and DROP_TO bytes does nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <stdlib.h>

static void (*real_free)(void *);
static size_t from, to, one_in;

__attribute__((constructor)) static void start(void)
{
    from = atol(getenv("DROP_FROM"));
    to = atol(getenv("DROP_TO"));
    one_in = atol(getenv("DROP_ONE_IN"));
    real_free = dlsym(RTLD_NEXT, "free");
}

void free(void *block)
{
    static __thread __attribute__((tls_model("initial-exec"))) size_t count;
    if (!block || !real_free)
        return;
    size_t size = malloc_usable_size(block);
    if (size < from || size > to || ++count % one_in)
        real_free(block);
}
