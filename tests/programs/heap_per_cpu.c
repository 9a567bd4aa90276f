/* A malloc whose last branch lies in the critical section of a restartable sequence. It is only
 * read, never run. */
__asm__(".globl malloc, section_start, section_end\n"
        ".type malloc, @function\n"
        "malloc:\n"
        "    lea descriptor(%rip), %rax\n"
        "    mov %rax, %fs:8\n"
        "section_start: 1:\n"
        "    mov %fs:16, %rax\n"
        "    test %rax, %rax\n"
        "    jz 3f\n"
        "    movq $0, %fs:16\n"
        "section_end: 2:\n"
        "    ret\n"
        "3:  ud2\n"
        ".size malloc, . - malloc\n"
        ".pushsection __rseq_cs, \"aw\"\n"
        "descriptor: .quad 0, 1b, 2b - 1b, 3b\n"
        ".popsection\n");
