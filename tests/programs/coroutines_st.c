/* Spins in one of State Threads, which are made by editing a jmp_buf. Usage: coroutines_st SECONDS
 */
#include "spin.h"

#include <st.h>

static KEPT void *task(void *seconds)
{
    spin(*(double *)seconds);
    return NULL;
}

int main(int argc, char **argv)
{
    double seconds = seconds_from(argc, argv);
    st_init();
    return st_thread_join(st_thread_create(task, &seconds, 1, 0), NULL);
}
