/* Runs CPython's thread states in each way that an embedder can. Every Python function ends in a C
 * function that no other calls, so a wrong caller shows. */
#include <Python.h>
#include <pthread.h>
#include <time.h>
#include <ucontext.h>

#define ROUNDS 20

static const char functions[] = "def shop(): burn_shop()\n"
                                "def blog(): burn_blog()\n"
                                "def first_job(): burn_first_job()\n"
                                "def second_job(): burn_second_job()\n"
                                "def outer(): burn_outer(), call_other('middle')\n"
                                "def middle(): burn_middle(), call_main('inner')\n"
                                "def inner(): burn_inner(), call_other('innermost')\n"
                                "def innermost(): burn_innermost()\n"
                                "def lender(): burn_lender(), call_spare('borrower')\n"
                                "def borrower(): burn_borrower()\n"
                                "def switcher(): call_in_coroutine('in_coroutine')\n"
                                "def in_coroutine(): burn_in_coroutine()\n";

static PyThreadState *main_state, *other_state, *spare_state, *job_states[2];
static pthread_barrier_t round_end;

static __attribute__((noinline)) void burn(void)
{
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        for (volatile int i = 0; i < 20000; i++) {
        }
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < 1000000);
}

static void call(const char *function)
{
    PyObject *result = PyObject_CallMethod(PyImport_AddModule("__main__"), function, NULL);
    if (!result) {
        PyErr_Print();
        exit(1);
    }
    Py_DECREF(result);
}

/* Without the GIL before and after. */
static void call_in(PyThreadState *state, const char *function)
{
    PyEval_RestoreThread(state);
    call(function);
    PyEval_SaveThread();
}

static PyObject *call_across(PyThreadState *state, PyObject *name)
{
    const char *function = PyUnicode_AsUTF8(name);
    PyThreadState *own = PyEval_SaveThread();
    call_in(state, function);
    PyEval_RestoreThread(own);
    Py_RETURN_NONE;
}

static PyObject *call_main(PyObject *self, PyObject *name)
{
    return call_across(main_state, name);
}

static PyObject *call_other(PyObject *self, PyObject *name)
{
    return call_across(other_state, name);
}

static PyObject *call_spare(PyObject *self, PyObject *name)
{
    return call_across(spare_state, name);
}

static const char *coroutine_function;

static void coroutine(void)
{
    call(coroutine_function);
}

static PyObject *call_in_coroutine(PyObject *self, PyObject *name)
{
    static char stack[1 << 20];
    static ucontext_t caller, context;
    coroutine_function = PyUnicode_AsUTF8(name);
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof(stack)};
    context.uc_link = &caller;
    makecontext(&context, coroutine, 0);
#if PY_MINOR_VERSION >= 14
    PyUnstable_ThreadState_SetStackProtection(main_state, stack, sizeof(stack));
#endif
    swapcontext(&caller, &context);
#if PY_MINOR_VERSION >= 14
    PyUnstable_ThreadState_ResetStackProtection(main_state);
#endif
    Py_RETURN_NONE;
}

/* clang-format off */
#define BURNERS(X) \
    X(shop) X(blog) X(first_job) X(second_job) X(outer) X(middle) X(inner) X(innermost) X(lender) \
    X(borrower) X(in_coroutine)
/* clang-format on */

#define DEFINE(name)                                                                               \
    static PyObject *burn_##name(PyObject *self, PyObject *unused)                                 \
    {                                                                                              \
        PyThreadState *own = PyEval_SaveThread();                                                  \
        burn();                                                                                    \
        PyEval_RestoreThread(own);                                                                 \
        Py_RETURN_NONE;                                                                            \
    }
BURNERS(DEFINE)

#define LIST(name) {"burn_" #name, burn_##name, METH_NOARGS},
static PyMethodDef methods[] = {
    {"call_main", call_main, METH_O},
    {"call_other", call_other, METH_O},
    {"call_spare", call_spare, METH_O},
    {"call_in_coroutine", call_in_coroutine, METH_O},
    BURNERS(LIST){NULL},
};

static void define_functions(void)
{
    PyModule_AddFunctions(PyImport_AddModule("__main__"), methods);
    PyRun_SimpleString(functions);
}

/* As in uWSGI and mod_wsgi: a thread has a state in each application's interpreter. */
static void *serve(void *unused)
{
    PyThreadState *shop = PyThreadState_New(main_state->interp);
    PyThreadState *blog = PyThreadState_New(other_state->interp);
    for (int round = 0; round < ROUNDS; round++) {
        call_in(shop, "shop");
        call_in(blog, "blog");
    }
    return NULL;
}

/* Two threads exchange states that the main thread made. */
static void *work(void *number)
{
    for (long round = 0; round < ROUNDS; round++) {
        long job = (round + (long)number) % 2;
        call_in(job_states[job], job ? "second_job" : "first_job");
        pthread_barrier_wait(&round_end);
    }
    return NULL;
}

static __attribute__((noinline)) void *burn_without_python(void *unused)
{
    for (int round = 0; round < 2 * ROUNDS; round++)
        burn();
    return NULL;
}

int main(void)
{
    Py_Initialize();
    main_state = PyThreadState_Get();
    define_functions();
    other_state = Py_NewInterpreter();
    define_functions();
    PyEval_SaveThread();
    spare_state = PyThreadState_New(main_state->interp);
    job_states[0] = PyThreadState_New(main_state->interp);
    job_states[1] = PyThreadState_New(other_state->interp);

    void *(*bodies[])(void *) = {work, work, serve, serve, burn_without_python};
    pthread_t threads[5];
    pthread_barrier_init(&round_end, NULL, 2);
    for (long i = 0; i < 5; i++)
        pthread_create(&threads[i], NULL, bodies[i], (void *)i);
    burn_without_python(NULL);
    for (int i = 0; i < 5; i++)
        pthread_join(threads[i], NULL);

    for (int round = 0; round < ROUNDS; round++) {
        call_in(main_state, "outer");
        call_in(main_state, "lender");
        call_in(main_state, "switcher");
    }
    return 0;
}
