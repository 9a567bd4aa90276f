/* A server that is nearly idle, but for one burst of 200 ms. */
#include "spin.h"

#include <unistd.h>

KEPT void serve(void)
{
    for (int request = 0; request < 100; request++) {
        spin(0.0005);
        usleep(12000);
    }
}

KEPT void rebuild_index(void)
{
    spin_here(0.2);
}

int main(void)
{
    serve();
    rebuild_index();
    serve();
    return 0;
}
