/* The calling thread's CPU clock, and a way from C back into OCaml. */
#include <caml/alloc.h>
#include <caml/callback.h>
#include <caml/mlvalues.h>
#include <time.h>

value thread_seconds(value unit)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return caml_copy_double(now.tv_sec + now.tv_nsec / 1e9);
}

value call_back_from_c(value function)
{
    value result = caml_callback(function, Val_unit);
    __asm__ volatile("");
    return result;
}
