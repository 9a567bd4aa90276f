/* Embeds CPython and Ruby, which call each other twice over. It prints a line and reads one first,
 * if it is given an argument. */
#include <Python.h>
#include <ruby.h>

static const char IN_PYTHON[] = "import bridge, time\n"
                                "def py_spin():\n"
                                "    end = time.process_time() + 0.3\n"
                                "    while time.process_time() < end: sum(range(100))\n"
                                "def py_inner(): py_spin()\n"
                                "def py_middle(): bridge.call_ruby('rb_inner')\n"
                                "def py_outer(): py_spin(); py_middle()\n";

static const char IN_RUBY[] =
    "def spent = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)\n"
    "def rb_spin = (finish = spent + 0.3; nil while spent < finish)\n"
    "def rb_inner = (rb_spin; call_python('py_inner'))\n"
    "def rb_middle = call_python('py_outer')\n"
    "def rb_outer = (rb_spin; rb_middle)\n";

static VALUE call_python(VALUE self, VALUE name)
{
    if (!PyObject_CallMethod(PyImport_AddModule("__main__"), StringValueCStr(name), NULL))
        abort();
    return Qnil;
}

static PyObject *call_ruby(PyObject *self, PyObject *name)
{
    rb_funcall(rb_cObject, rb_intern(PyUnicode_AsUTF8(name)), 0);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"call_ruby", call_ruby, METH_O}, {}};

int main(int count, char **arguments)
{
    ruby_init();
    rb_define_global_function("call_python", call_python, 1);
    rb_eval_string(IN_RUBY);
    Py_InitializeEx(0);
    if (PyModule_AddFunctions(PyImport_AddModule("bridge"), methods) ||
        PyRun_SimpleString(IN_PYTHON))
        return 1;
    if (count > 1) {
        puts("ready");
        fflush(stdout);
        getchar();
    }
    rb_funcall(rb_cObject, rb_intern("rb_outer"), 0);
    return 0;
}
