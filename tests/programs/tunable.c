// A request loop whose `parse` costs argv[2] percent of its usual time. argv[1] counts requests.
#include <stdlib.h>

#define FUNCTION __attribute__((noinline, noclone)) static long

// A chain of multiplications takes the same time wherever the code happens to lie.
#define SPIN(value, rounds)                                                                        \
    for (long i = 0; i < (rounds); i++)                                                            \
    __asm__ volatile("imul %0, %0; imul %0, %0; imul %0, %0" : "+r"(value))

FUNCTION parse(long size, long percent)
{
    long value = size;
    SPIN(value, size * 3 * percent / 100);
    return value;
}

FUNCTION render(long size)
{
    long value = size;
    SPIN(value, size * 4);
    return value;
}

FUNCTION store(long size)
{
    long value = size;
    SPIN(value, size * 3);
    return value;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    for (long left = atol(argv[1]); left > 0; left--) {
        long size = rand() % 8000; // Varied, so that the loop does not beat with the sampling.
        parse(size, atol(argv[2]));
        render(size);
        store(size);
    }
    return 0;
}
