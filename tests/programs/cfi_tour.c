// Passes once through the kinds of code that are hard to unwind, and exits.
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static volatile int sink;

static int compare(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static void on_signal(int number)
{
    char text[16];
    sink = snprintf(text, sizeof text, "%d", number);
}

__attribute__((noinline)) static int variable_frame(int size)
{
    char *text = alloca(size);
    return snprintf(text, size, "%s %5.2f %x %c", "switch", 2.5, size, 'c');
}

__attribute__((noinline)) static int choose(int which)
{
    switch (which) {
    case 0:
        return variable_frame(64) + 1;
    case 1:
        return puts("one") + which;
    case 2:
        return atoi(getenv("UNSET") ?: "2") * 3;
    case 3:
        return printf("%d %d %d %d %d %d %d\n", 1, 2, 3, 4, 5, 6, sink) + 2;
    case 4:
        return sink * 7;
    case 5:
        return raise(SIGUSR1) + 5;
    default:
        abort();
    }
}

static void *in_thread(void *unused)
{
    int *numbers = calloc(8, sizeof *numbers);
    for (int i = 0; i < 8; i++)
        numbers[i] = i * 5 % 8;
    qsort(numbers, 8, sizeof *numbers, compare);
    sink = numbers[3];
    free(numbers);
    return unused;
}

__attribute__((noinline, noreturn)) static void leave(void)
{
    exit(0);
}

int main(int count, char **arguments)
{
    pthread_t thread;
    signal(SIGUSR1, on_signal);
    for (int which = count - 1; which < 6; which++)
        sink = choose(which);
    pthread_create(&thread, NULL, in_thread, arguments);
    pthread_join(thread, NULL);
    leave();
}
