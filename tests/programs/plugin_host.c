/* Usage: plugin_host SECONDS ROUNDS A.so B.so. Loads them in turn, and prints where. */
#include "spin.h"

#include <dlfcn.h>
#include <stdio.h>

ALWAYS_INLINE void use(const char *path, double seconds)
{
    void *library = dlopen(path, RTLD_NOW);
    void (*work)(double) = dlsym(library, "work");
    printf("%p\n", work);
    work(seconds);
    dlclose(library);
}

KEPT void use_first(const char *path, double seconds)
{
    use(path, seconds);
    NO_TAIL_CALL;
}

KEPT void use_second(const char *path, double seconds)
{
    use(path, seconds);
    __asm__ volatile("nop");
}

int main(int argc, char **argv)
{
    for (int round = atoi(argv[2]); round; round--) {
        use_first(argv[3], seconds_from(argc, argv));
        use_second(argv[4], seconds_from(argc, argv));
    }
    return 0;
}
