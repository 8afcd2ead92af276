"""The ops: validation, autograd and dispatch, written once above the backends."""
