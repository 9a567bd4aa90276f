/* XS code for scenes.pl and steps.pl, which calls back into Perl. */
#include <EXTERN.h>
#include <perl.h>

#include <XSUB.h>

XS(xs_call)
{
    dXSARGS;
    SV *sub = ST(0);
    PUSHMARK(SP);
    call_sv(sub, G_DISCARD | G_NOARGS);
    XSRETURN_EMPTY;
}

XS(xs_try)
{
    dXSARGS;
    SV *sub = ST(0);
    PUSHMARK(SP);
    call_sv(sub, G_DISCARD | G_NOARGS | G_EVAL);
    XSRETURN_EMPTY;
}

XS(xs_eval)
{
    dXSARGS;
    eval_sv(ST(0), G_DISCARD | G_VOID);
    XSRETURN_EMPTY;
}

/* Calls a sub many times in one context, as List::Util does, and works between the calls. */
static inline __attribute__((always_inline)) void repeat(pTHX_ SV *sub, int calls, int work)
{
    dSP;
    dMULTICALL;
    U8 gimme = G_SCALAR;
    PUSH_MULTICALL((CV *)SvRV(sub));
    for (int call = 0; call < calls; call++) {
        for (volatile int i = 0; i < work; i++)
            ;
        MULTICALL;
    }
    POP_MULTICALL;
}

XS(xs_repeat)
{
    dXSARGS;
    repeat(aTHX_ ST(0), 10, 100000);
    XSRETURN_EMPTY;
}

XS(xs_twice)
{
    dXSARGS;
    repeat(aTHX_ ST(0), 2, 1);
    XSRETURN_EMPTY;
}
