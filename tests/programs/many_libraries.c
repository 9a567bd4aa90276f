/* Loads FOLDER/0.so, FOLDER/1.so and so on, says so, and runs them in turn.
 * Usage: many_libraries FOLDER COUNT */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef void Work(double seconds);

int main(int argc, char **argv)
{
    int count = atoi(argv[2]);
    Work **works = calloc(count, sizeof(*works));
    for (int i = 0; i < count; i++) {
        char path[4096];
        snprintf(path, sizeof(path), "%s/%d.so", argv[1], i);
        works[i] = (Work *)dlsym(dlopen(path, RTLD_NOW), "work");
    }
    puts("loaded");
    fflush(stdout);
    /* A stride spreads even a few samples over all of the address space. */
    for (int i = 0;; i = (i + 997) % count)
        works[i](0.001);
}
