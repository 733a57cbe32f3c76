"""The Triton kernels, each beside its host wrapper: a plain function of a `Gpu` and tensors.

Rules that every kernel keeps:

- 16-bit floats are for loads, stores and `tl.dot` operands. All other arithmetic is float32, but for decoding.
- An index is widened to int64 before it meets a stride.
- An integer that varies between calls is in `do_not_specialize`, so that only a new tile or path compiles.
- The grid axis that grows with the tokens is the first: the others end at 65535.
- No atomics, and no program reads what another program of the same launch writes.
"""
