"""Detects global memory races, which compute-sanitizer cannot, from the addresses that Triton's interpreter accesses.

The compiler chooses which thread holds an element. So two accesses to one address, unless both are loads or both are
atomic, must come from the same program and have a barrier between them.
"""

import collections
import contextlib
from unittest import mock

from triton.runtime.interpreter import interpreter_builder

CONFLICTS = {"load": ("store", "atomic"), "store": ("load", "store", "atomic"), "atomic": ("load", "store")}


class RaceDetector:
    def __init__(self):
        self.races = set()
        self.start_launch()

    def start_launch(self, *_):
        # Each maps an access type to a set of addresses.
        self.previous_programs, self.current_program, self.since_barrier = (
            collections.defaultdict(set) for _ in range(3)
        )
        self.last_load = None

    def start_program(self, *_):
        for access_type, addresses in self.current_program.items():
            self.previous_programs[access_type] |= addresses
        self.current_program.clear()
        self.since_barrier.clear()

    def record_barrier(self):
        self.since_barrier.clear()

    def record_load(self, pointers, mask, *_):
        self.record_access("load", pointers, mask)
        self.last_load = pointers

    def record_store(self, pointers, values, mask, *_):
        # In `tl.store(p, f(tl.load(p)))`, each element's store depends on its load.
        self.record_access("store", pointers, mask, ordered_after="load" if pointers is self.last_load else None)

    def record_atomic(self, operation, pointers, values, mask, *_):
        self.record_access("atomic", pointers, mask)

    def record_access(self, access_type, pointers, mask, ordered_after=None):
        accessed = pointers.data[mask.data.astype(bool)].tolist()
        addresses = set(accessed)
        if access_type == "store" and len(addresses) < len(accessed):
            self.races.add("one store writes an address twice")
        for previous_type in CONFLICTS[access_type]:
            if not addresses.isdisjoint(self.previous_programs[previous_type]):
                self.races.add(f"{access_type} after another program's {previous_type}")
            if previous_type != ordered_after and not addresses.isdisjoint(self.since_barrier[previous_type]):
                self.races.add(f"{access_type} after {previous_type}, with no barrier")
        self.current_program[access_type] |= addresses
        self.since_barrier[access_type] |= addresses


@contextlib.contextmanager
def detect_races(*, barriers=True):
    """Yields the set of races detected so far. With `barriers=False`, barriers are ignored."""
    detector = RaceDetector()
    hooks = {
        "set_grid_dim": detector.start_launch,
        "set_grid_idx": detector.start_program,
        "create_masked_load": detector.record_load,
        "create_masked_store": detector.record_store,
        "create_atomic_rmw": detector.record_atomic,
    } | ({"create_barrier": detector.record_barrier} if barriers else {})

    def wrap_method(name):
        method = getattr(interpreter_builder, name)
        return lambda *args: hooks[name](*args) or method(*args)

    with mock.patch.multiple(interpreter_builder, **{name: wrap_method(name) for name in hooks}):
        yield detector.races
