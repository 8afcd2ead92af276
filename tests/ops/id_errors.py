"""The exception that a kernel raises on a CPU for an id that is out of range."""


def get_id_error_type(backend):
    if backend != "triton":
        return RuntimeError
    from triton.runtime.errors import InterpreterError  # Triton is optional

    return InterpreterError
