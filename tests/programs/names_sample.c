/* Inlining, aliases, static and split functions, and calls through the PLT. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "names_sample.h"

volatile long counter;

__attribute__((noinline)) long exported_before(long n)
{
    return n * counter;
}

__attribute__((noinline)) static long hidden_loop(long n)
{
    long sum = 0;
    for (long i = 0; i < n; i++)
        sum += middle(i);
    return sum;
}

__attribute__((noinline, cold)) void complain(void)
{
    puts("unlikely");
}

__attribute__((noinline)) long __sample_work(long n)
{
    if (n == 12345) {
        complain();
        abort();
    }
    return hidden_loop(n) + 1;
}

long work(long) __attribute__((weak, alias("__sample_work")));

__asm__(".text\n"
        ".globl sizeless\n"
        "sizeless:\n"
        "	nop\n"
        "	nop\n"
        "	ret\n");

int main(int argc, char **argv)
{
    printf("%ld\n", work(strlen(argv[0])) + exported_before(argc));
    return 0;
}
