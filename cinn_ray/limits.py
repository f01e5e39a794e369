"""The limits that docs/reference/limits.md states. Each is far above what a real model needs."""

MAX_NODES = 500_000  # A model's file may have this many.
MAX_AXES = 64  # This is numpy's own limit.
MAX_DIM = 2**40  # A range to tune for may reach this size.
MAX_TENSOR_SIZE = 2**47  # These are all the bytes that an x86-64 process can address.
MAX_COUNT = 2**63 - 1  # Databases and kernels hold numbers of trials, workers and bytes in 64 bits.
MAX_THREADS = 2**20
MAX_SPECIALIZATIONS = 32  # One job plans a model for at most this many outcomes of conditions on its dims.
MAX_SCALAR_ELEMENTS = 32  # An integer input of at most this many elements can give its values to dims.
MAX_KEPT_SPECIALIZATIONS = 64  # A loaded model keeps at most this many plans.

GROWTH_BUDGET = 128 << 20  # A timed shape may exceed the group's smallest by these bytes, well past any cache.
MEMORY_BUDGET = 2 << 30  # A timed shape may take this many bytes in all.
MAX_CHECKED_ELEMENTS = 1 << 25  # The float64 reference of more would take gigabytes.
TRIM_CALLS = 256  # A model gives back the memory that so many calls in a row have not needed.
