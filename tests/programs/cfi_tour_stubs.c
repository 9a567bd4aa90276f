// The C side of cfi_tour.ml.
#include <caml/callback.h>
#include <caml/mlvalues.h>
#include <signal.h>

value begin_tour(value unit)
{
    raise(SIGSTOP);
    return unit;
}

value call_back(value function, value argument)
{
    return Val_long(Long_val(caml_callback(function, argument)) + 1);
}

value many(value a, value b, value c, value d, value e, value f, value g, value h)
{
    return Val_long(Long_val(a) + Long_val(b) + Long_val(c) + Long_val(d) + Long_val(e) +
                    Long_val(f) + Long_val(g) + Long_val(h));
}
