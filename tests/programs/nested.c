/* Spends three quarters of its time under `heavy` and a quarter under `light`. */
#include "spin.h"

KEPT void heavy(double seconds)
{
    spin(seconds * 3 / 4);
    NO_TAIL_CALL;
}

KEPT void light(double seconds)
{
    spin(seconds / 4);
    NO_TAIL_CALL;
}

int main(int argc, char **argv)
{
    double seconds = seconds_from(argc, argv);
    for (int round = 0; round < seconds * 10; round++) {
        heavy(0.1);
        light(0.1);
    }
    return 0;
}
