/* Has the kernel name one of its own addresses. */
#include "include/kernel.h"

/* KSYM_NAME_LEN in include/linux/kallsyms.h, and room for a module's name. */
#define MAX_NAME (512 + 64)

HELPER(165, long, bpf_snprintf, char *to, u32 size, const char *format, u64 *data, u32 data_size);

struct kernel_name {
    u8 text[MAX_NAME];
};

MAP(kernel_name, MAP_ARRAY, u32, struct kernel_name, 1, MMAPABLE);

/* (address): leaves `FUNCTION`, `FUNCTION [MODULE]` or `0xADDRESS` in `kernel_name`. */
SEC("raw_tp")
int name_address(struct raw_arguments *arguments)
{
    static const char format[] = "%ps";
    struct kernel_name *name = array_entry(&kernel_name, 0);
    u64 address = arguments->values[0];
    if (name && bpf_snprintf((char *)name->text, MAX_NAME, format, &address, sizeof(address)) < 0)
        name->text[0] = 0;
    return 0;
}
