/* Prints the offsets in ebpfprof/runtimes/cpython/offsets.py for the headers that it is built with.
 */
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define SHOW(name, value) printf("\"%s\": %zu,\n", #name, (size_t)(value))
#define MEMBER(name, type, member) SHOW(name, offsetof(type, member))

int main(void)
{
    MEMBER(first_interpreter, _PyRuntimeState, interpreters.head);
    MEMBER(next_interpreter, PyInterpreterState, next);
    MEMBER(next_thread, PyThreadState, next);
    MEMBER(thread_interpreter, PyThreadState, interp);
    MEMBER(code_file, PyCodeObject, co_filename);
    MEMBER(code_lines, PyCodeObject, co_linetable);
    MEMBER(code_first_line, PyCodeObject, co_firstlineno);
    SHOW(ascii_text, sizeof(PyASCIIObject));
    SHOW(wide_text, sizeof(PyCompactUnicodeObject));
#if PY_MINOR_VERSION == 10
    MEMBER(first_thread, PyInterpreterState, tstate_head);
    MEMBER(thread_frame, PyThreadState, frame);
    MEMBER(cframe_previous, CFrame, previous);
    MEMBER(frame_previous, PyFrameObject, f_back);
    MEMBER(frame_code, PyFrameObject, f_code);
    MEMBER(frame_position, PyFrameObject, f_lasti);
    MEMBER(code_name, PyCodeObject, co_name);
    SHOW(code_size, sizeof(PyCodeObject));
#else
    MEMBER(first_thread, PyInterpreterState, threads.head);
    MEMBER(frame_previous, _PyInterpreterFrame, previous);
    MEMBER(code_name, PyCodeObject, co_qualname);
    MEMBER(code_size, PyCodeObject, co_code_adaptive);
#endif
#if PY_MINOR_VERSION == 11
    MEMBER(frame_entry, _PyInterpreterFrame, is_entry);
#elif PY_MINOR_VERSION >= 12
    MEMBER(frame_entry, _PyInterpreterFrame, owner);
    MEMBER(code_version, PyCodeObject, co_version);
#endif
#if PY_MINOR_VERSION == 12
    SHOW(interpreter_bytes, offsetof(PyInterpreterState, _gil) + sizeof(struct _gil_runtime_state));
#endif
#if PY_MINOR_VERSION <= 12
    MEMBER(thread_cframe, PyThreadState, cframe);
#else
    MEMBER(thread_id, PyThreadState, thread_id);
    MEMBER(thread_frame, PyThreadState, current_frame);
    MEMBER(frame_code, _PyInterpreterFrame, f_executable);
    MEMBER(frame_position, _PyInterpreterFrame, instr_ptr);
#endif
#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    MEMBER(cframe_frame, _PyCFrame, current_frame);
    MEMBER(cframe_previous, _PyCFrame, previous);
    MEMBER(frame_code, _PyInterpreterFrame, f_code);
    MEMBER(frame_position, _PyInterpreterFrame, prev_instr);
#endif
}
