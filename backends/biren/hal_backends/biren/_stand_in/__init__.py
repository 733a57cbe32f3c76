"""A strict stand-in for Biren's two stacks, on CPU tensors. No declaration of a `torch_br` op is public, so it vouches
for argument order and dtypes. Its layouts are guesses, and each is a reading.

    sdk = install(chip="br166m", faults={"supa_rmsnorm_infer": "abort"}, cache_layout="heads_first")
    sdk.calls["supa_rmsnorm_infer"]     # calls so far; replays do not count
    with stock_ops():                   # refuses the torch ops that BR1xx lacks
        ...
    uninstall()

Options are plain JSON values. A refused call raises RuntimeError, or TypeError if it does not bind. Undefined
memory holds NaN or a huge integer, and so does a cache slot written twice in one call. An index out of range raises.
Arguments whose real names are unknown are positional-only. **A float16 operand of a BR1xx matmul aborts the process.**

Chips. "br106m" (one die, 16 compute units) and "br166m" (two dies, 32) install `torch_br`, in version "1.11.0" or
"1.7.0". On two dies the projection's columns are [q0 k0 v0 | q1 k1 v1], each of q, k and v being cut in half.
"br2xx" installs `torch_supa`, `suattention`, `flash_mla`, and `vllm_supa` with its routers under `torch.ops._moe_C`.
Both stacks set `torch.supa`, where `set_device` must come first: before it, streams, graphs and `current_device` end
in error 101.

Readings (`READINGS`; the first value is the default):

    cache_layout     tokens_first [2, blocks, block_size, Hkv, D] | heads_first [2, blocks, Hkv, block_size, D]
                     | blocks_first [blocks, 2, block_size, Hkv, D]
    block_size       0 (any) | 128
    weight_layout    out_in | in_out | colmajor: [in, out], from `_empty_ut_only(tensor_type="colmajor")`
    scales_layout    vector [out] | row [1, out]; float32, beside an int8 weight. The bias is float32 [out].
    table_layout     repeated: sin and cos are [n, D], each D/2 values twice | half: [n, D/2]
    combined_table   cos_sin: [n, D], cosines first | sin_cos
    table_dtype      float32 | bfloat16
    index_dtype      int32 | int64: positions and slots
    pairing          half | adjacent
    mrope            interleaved | chunked
    context_lens     without_new | with_new: whether they count the new tokens. They must agree with the slots.
    result_shape     batched [1, T, heads * D] | flat [T, heads * D] | heads [T, heads, D]
    head_sizes       any | 128
    token_limit      enforced | none: the two ops that project take at most 512 tokens
    negative_slot    skip | wrap | error
    dense_causal     top_left | bottom_right: in `sueager_scaled_dot_product_attention_fwd`
    capture_query    absent | present: `torch.supa.is_current_stream_capturing` on BR1xx
    unused_slots     ignored | multiplied: in `suattention`, NaN in the rest of a sequence's last block spreads
    dense_schedule   object: `flash_mla_with_kvcache` takes a `FlashMLASchedMeta`, as in Biren's sparse call
                     | tensors: it refuses one. Biren's dense call passes tensors, and does not show what makes them.

Faults, by op name: "signature" (a new required keyword), "missing" (no attribute), "error" (raises when called),
"abort" (SIGABRT), "zeros" (all that it returns or writes is zero) and "index". The last stores K and V one slot early
in the four fused ops, aligns the causal mask top-left in `suattention`, and is off by one in the routers and in the
lengths and indices of `flash_mla`.

Graphs. `torch.supa.SUPAGraph` and `torch.supa.graph` record each op as one step, with its Python values frozen.

Left out: BR1xx's routers and expert repacking, because not even the shapes of their results are known; fp8 caches.
"""

from __future__ import annotations

from collections.abc import Mapping

from hal_backends._stand_in_kit.sdk import FAULTS, Slot

from . import _attention, _front_end, _latent, _layers, _routing  # noqa: F401  (they fill the catalogue)
from ._sdk import CHIPS, READINGS, VERSIONS, Biren
from ._stock import stock_ops

__all__ = ["CHIPS", "FAULTS", "READINGS", "VERSIONS", "install", "installed", "stock_ops", "uninstall"]

_slot: Slot[Biren] = Slot()
installed = _slot.current
uninstall = _slot.vacate


def install(
    chip: str = CHIPS[0], *, version: str = VERSIONS[0], faults: Mapping[str, str] | None = None, **readings: object
) -> Biren:
    """Makes the chip's stack importable and sets `torch.supa`, replacing an earlier installation."""
    sdk = Biren(chip, version, faults, readings)
    uninstall()
    _slot.append(sdk)
    sdk.publish()
    return sdk
