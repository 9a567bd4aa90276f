/* Leaks in a function that LeakSanitizer is told to ignore, which it must find on the stack. */
#include <stdlib.h>

void *volatile block;

const char *__lsan_default_suppressions(void)
{
    return "leak:known_leak\n";
}

__attribute__((noinline)) void known_leak(void)
{
    block = malloc(100);
    block = NULL;
}

int main(void)
{
    for (int i = 0; i < 10; i++)
        known_leak();
}
