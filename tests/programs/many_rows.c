/* Three million unwind rows. The busy function is called from the middle of them. */
#include "spin.h"

KEPT void busy(void)
{
    spin(0.3);
    NO_TAIL_CALL;
}

#define ROWS                                                                                       \
    ".rept 750\npush %rax\n.cfi_adjust_cfa_offset 8\npop %rax\n.cfi_adjust_cfa_offset -8\n.endr\n"
#define FUNCTIONS ".rept 1000\n.cfi_startproc\n" ROWS "ret\n.cfi_endproc\n.endr\n"

__asm__(
    ".text\n" FUNCTIONS ".type among_rows, @function\namong_rows: .cfi_startproc\n"
    "sub $40, %rsp\n.cfi_adjust_cfa_offset 40\ncall busy\nadd $40, %rsp\n"
    ".cfi_adjust_cfa_offset -40\nret\n.cfi_endproc\n.size among_rows, . - among_rows\n" FUNCTIONS);
void among_rows(void);

int main(void)
{
    among_rows();
    return 0;
}
