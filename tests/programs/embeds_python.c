/* Loads a shared CPython and runs a script in it. */
#include <dlfcn.h>

int main(int count, char **arguments)
{
    void *library = dlopen("libpython3.11.so.1.0", RTLD_NOW | RTLD_GLOBAL);
    if (!library)
        return 1;
    int (*python_main)(int, char **) = dlsym(library, "Py_BytesMain");
    volatile int status = python_main(count, arguments);
    return status;
}
