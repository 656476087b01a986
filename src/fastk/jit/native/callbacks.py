"""Calling Python from a running call, on any thread, with or without the GIL."""

from fastk.jit.codegen.code import Code, View, Word, routine
from fastk.jit.native.call_records import Call, Failure


@routine
def call_python(code: Code, address: Word, function: Word, data: Word, size: Word) -> Word:
    """The positive int that `function(the bytes at data)` returns, or 0 with the exception kept in the call."""
    call, lock, result = View(address, Call), code.api("PyGILState_Ensure"), code.variable(0)
    argument = code.api("PyBytes_FromStringAndSize", data, size)
    with code.when(argument):
        returned = code.api("PyObject_CallOneArg", function, argument)
        with code.when(returned):
            result.set(code.api("PyLong_AsLongLong", returned))
        code.api("Py_DecRef", returned)
        code.api("Py_DecRef", argument)
    with code.when(result.equal(0)):
        with code.when(call.error_type.equal(0)):
            code.api("PyErr_Fetch", *[call.field_address(name) for name in ("error_type", "error", "traceback")])
        code.api("PyErr_Clear")
        call.failure = Failure.PYTHON
    code.api("PyGILState_Release", lock)
    return result
