/* Calls an empty library function, so that much of the time is spent in the PLT. */
#include "spin.h"

void nothing(void);

KEPT void call_library(double seconds)
{
    for (double end = thread_seconds() + seconds; thread_seconds() < end;)
        for (int i = 0; i < 100000; i++)
            nothing();
}

int main(int argc, char **argv)
{
    call_library(seconds_from(argc, argv));
    return 0;
}
