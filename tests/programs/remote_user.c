/* Loads the library that it is given, and echoes each byte of its input. After an `s` it calls the
 * library 100 times first. Between bytes it computes in its own code. */
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

__attribute__((noipa)) static void own_work(void)
{
    for (volatile int i = 0; i < 100000; i++)
        ;
}

int main(int argc, char **argv)
{
    long (*serve)(void) = dlsym(dlopen(argv[1], RTLD_NOW), "serve");
    fcntl(0, F_SETFL, O_NONBLOCK);
    char byte;
    for (long got; (got = read(0, &byte, 1)); own_work()) {
        for (int i = 0; got > 0 && byte == 's' && i < 100; i++)
            serve();
        if (got > 0 && write(1, &byte, 1) != 1)
            return 1;
    }
    /* Destructors would run the library's code. */
    _exit(0);
}
