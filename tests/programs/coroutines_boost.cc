/* Spins in a fiber of Boost.Context. Usage: coroutines_boost SECONDS */
#include "spin.h"

#include <boost/context/fiber.hpp>

using boost::context::fiber;

static double seconds;

KEPT fiber task(fiber &&caller)
{
    spin(seconds);
    return std::move(caller);
}

int main(int argc, char **argv)
{
    seconds = seconds_from(argc, argv);
    fiber(task).resume();
}
