/* Prints what ebpfprof/runtimes/perl/offsets.py and bpf/runtimes/perl.h say of Perl's structures,
 * from the headers that it is built with. */
#define PERL_CORE
#include <EXTERN.h>
#include <perl.h>
#include <stddef.h>

#undef printf
#define SHOW(name, value) printf("%s %zu\n", #name, (size_t)(value))
#define MEMBER(name, type, member) SHOW(name, offsetof(type, member))

/* The walker reads contexts of all kinds alike. */
#define SAME_PLACE(type, one, other)                                                               \
    _Static_assert(offsetof(type, one) == offsetof(type, other), "")
SAME_PLACE(PERL_CONTEXT, blk_sub.retop, blk_eval.retop);
SAME_PLACE(PERL_CONTEXT, blk_sub.retop, blk_format.retop);
SAME_PLACE(PERL_CONTEXT, blk_sub.cv, blk_format.cv);

int main(void)
{
#ifdef MULTIPLICITY
    MEMBER(op, PerlInterpreter, Iop);
    MEMBER(curcop, PerlInterpreter, Icurcop);
    MEMBER(curstackinfo, PerlInterpreter, Icurstackinfo);
    MEMBER(top_env, PerlInterpreter, Itop_env);
    MEMBER(start_env, PerlInterpreter, Istart_env);
    MEMBER(main_root, PerlInterpreter, Imain_root);
    MEMBER(eval_root, PerlInterpreter, Ieval_root);
    MEMBER(PERL_COP_FILE, COP, cop_file);
#else
    MEMBER(PERL_COP_FILE, COP, cop_filegv);
#endif
#if PERL_VERSION >= 36
    MEMBER(stash_aux, struct xpvhv_with_aux, xhv_aux);
    SHOW(PERL_CX_DEFER, CXt_DEFER);
#else
    SHOW(stash_aux, 0);
    SHOW(PERL_CX_DEFER, CXt_SUBST + 1); /* which no context has */
#endif
#ifdef OpMySLAB
    MEMBER(slab_slots, OPSLAB, opslab_slots);
#else
    SHOW(slab_slots, 0);
#endif
    SHOW(entertry, OP_ENTERTRY);

    MEMBER(PERL_STACK_CONTEXTS, PERL_SI, si_cxstack);
    MEMBER(PERL_STACK_PREVIOUS, PERL_SI, si_prev);
    MEMBER(PERL_STACK_TOP, PERL_SI, si_cxix);
    MEMBER(PERL_STACK_LAST, PERL_SI, si_cxmax);
    MEMBER(PERL_STACK_TOP_CALL, PERL_SI, si_cxsubix);
    MEMBER(PERL_STACK_TYPE, PERL_SI, si_type);
    SHOW(PERL_CONTEXT_BYTES, sizeof(PERL_CONTEXT));
    MEMBER(PERL_CONTEXT_COP, PERL_CONTEXT, blk_oldcop);
    MEMBER(PERL_CONTEXT_RETURN, PERL_CONTEXT, blk_sub.retop);
    MEMBER(PERL_CONTEXT_CV, PERL_CONTEXT, blk_sub.cv);
    MEMBER(PERL_CONTEXT_EVAL_CV, PERL_CONTEXT, blk_eval.cv);
    SHOW(PERL_OP_TYPE, offsetof(OP, op_targ) + sizeof(PADOFFSET));
    MEMBER(PERL_COP_LINE, COP, cop_line);
    MEMBER(PERL_SLOT_OFFSET, OPSLOT, opslot_offset);
    MEMBER(PERL_SLOT_OP, OPSLOT, opslot_op);
    MEMBER(PERL_SLAB_HEAD, OPSLAB, opslab_head);
    MEMBER(PERL_SV_FLAGS, SV, sv_flags);
    MEMBER(PERL_SV_BUCKETS, SV, sv_u.svu_hash);
    MEMBER(PERL_CV_STASH, XPVCV, xcv_stash);
    MEMBER(PERL_CV_START, XPVCV, xcv_start_u);
    MEMBER(PERL_CV_ROOT, XPVCV, xcv_root_u);
    MEMBER(PERL_CV_NAME, XPVCV, xcv_gv_u);
    MEMBER(PERL_CV_FLAGS, XPVCV, xcv_flags);
    MEMBER(PERL_CV_DEPTH, XPVCV, xcv_depth);
    MEMBER(PERL_GV_NAME, XPVGV, xiv_u.xivu_namehek);
    MEMBER(PERL_GV_STASH, XPVGV, xnv_u.xgv_stash);
    MEMBER(PERL_HV_LAST_BUCKET, XPVHV, xhv_max);
    MEMBER(PERL_AUX_NAME_COUNT, struct xpvhv_aux, xhv_name_count);
    MEMBER(PERL_KEY_LENGTH, HEK, hek_len);
    MEMBER(PERL_KEY_TEXT, HEK, hek_key);

    SHOW(PERL_MAIN_STACK, PERLSI_MAIN);
    SHOW(PERL_SORT_STACK, PERLSI_SORT);
    SHOW(PERL_CX_TYPE_MASK, CXTYPEMASK);
    SHOW(PERL_CX_SORT, CXt_NULL);
    SHOW(PERL_CX_BLOCK, CXt_BLOCK);
    SHOW(PERL_CX_SUB, CXt_SUB);
    SHOW(PERL_CX_FORMAT, CXt_FORMAT);
    SHOW(PERL_CX_EVAL, CXt_EVAL);
    SHOW(PERL_CX_MULTICALL, CXp_MULTICALL);
    SHOW(PERL_CX_IN_REGEX, CXp_SUB_RE);
    SHOW(PERL_CX_EVAL_STRING, CXp_REAL);
    SHOW(PERL_CX_EVAL_BLOCK, CXp_TRYBLOCK);
    OP op = {0};
    op.op_type--;
    SHOW(PERL_OP_TYPE_MASK, op.op_type);
    op = (OP){.op_slabbed = 1};
    SHOW(PERL_OP_SLABBED, *(U16 *)(&op.op_targ + 1));
    SHOW(PERL_TYPE_GV, SVt_PVGV);
    SHOW(PERL_TYPE_HV, SVt_PVHV);
    SHOW(PERL_TYPE_CV, SVt_PVCV);
    SHOW(PERL_TYPE_FORMAT, SVt_PVFM);
    SHOW(PERL_HV_HAS_AUX, SVf_OOK);
    SHOW(PERL_CV_ANONYMOUS, CVf_ANON);
    SHOW(PERL_CV_NAMED, CVf_NAMED);
    SHOW(PERL_CV_LEXICAL, CVf_LEXICAL);
}
