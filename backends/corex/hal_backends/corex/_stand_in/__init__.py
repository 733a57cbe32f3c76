"""A strict stand-in for `ixformer`, on CPU tensors. It checks a caller against what is known of the SDK, not
against a device.

    sdk = install(chip="ivcore11", version="0.6.0", faults={"rms_norm": "signature"}, negative_slot="wrap")
    sdk.cuda                    # use in place of torch.cuda, which is never patched; torch.corex is not set
    sdk.calls["rms_norm"]       # calls so far; replays do not count
    uninstall()

Options are plain JSON values. A refused call raises RuntimeError, or TypeError if it does not bind. Undefined
memory holds NaN or a huge integer, and so does a cache slot written twice in one call. An index out of range raises.
Where only an argument's keyword is known, and not its position, it is keyword-only.

Modules: `ixformer.inference.functions`, `.functions`, `.contrib.vllm_flash_attn`, `._C.infer`, `.version`, `.cuda` and
`.distributed` (over torch's groups, so gloo here).

Versions. "0.7.0" has every op. "0.6.0" lacks the w16a16 ops, every gemv, `moe_compute_token_index_for_decode`,
`moe_dispatch`, `moe_combine`, `rms_norm_qk`, `sparse_flash_attn`, the delta rule, the ivcore30 path, head size 512,
`ixformer.cuda`, and the keywords that 0.7 added, `sinks` among them.
Chips. "ivcore11" (150 series) and "ivcore30" (300 series). Only the second runs the group-layout path.

Readings (`READINGS`; the first value is the default):

    top_k_ties         lower | higher: the id that wins a tie
    pair_order         source | reversed: the order of rows within an expert
    group_rating       best_two_with_bias, as the vendor's use for DeepSeek implies | best, as 0.6.0's reference has it
    grouped_dtypes     matching: float32 or bfloat16 logits, and a bias of that dtype
                       | both_agree: bfloat16 logits and bias, or float32 logits alone | docstring | header
    foreign_ids        error | dropped: an id outside [0, experts) in the index ops
    dropped_rows       multiplied: a masked row's NaN spreads | skipped
    lone_scaling       ignored | applied: scaling_factor without a residual
    gemm_bias          matching: [E, N] in the input's dtype | float32 | refused
    tn_alignment       1 | 64: the multiple that K and N need in format "TN"
    gemv_rows          0 (no limit) | 64: the most rows that a gemv takes
    smooth_table       global | local: under expert parallelism, the ids that index the smoothing table
    quant_ties         even | away
    zero_row           zero | nan: the scale of an all-zero row
    norm_weight        matching | float32_too
    partial_rope       refused | supported: a table narrower than the head
    negative_slot      skip | wrap | error
    empty_sequence     refused | allowed: a length of 0 in attention or the delta rule
    graph_flag         ignored | required: use_cuda_graph must be True under capture
    sinks_dtype        matching: the query's | float32
    state_dtype        float32_too | bfloat16: in the recurrent op. The chunked op takes both.
    null_slot          ordinary | skipped: the recurrent op leaves slot 0 alone, and its rows are garbage

Faults, by op name: "signature" (a new required keyword), "missing" (no attribute), "error" (raises when called),
"abort" (SIGABRT), "zeros" (all that it returns or writes is zero) and "index". The last swaps `src_to_dst` and
`dst_to_src` in the index ops; gathers where the GEMMs and GEMVs scatter; inverts the mask of the reduction; aligns
prefill's causal mask top-left; swaps the state's axes in the delta rule; and is off by one in the routers, the KV
stores, decode's lengths, the sparse indices and the two block ops.

Graphs. `sdk.cuda.CUDAGraph` and `sdk.cuda.graph` record each op as one step, with its Python ints frozen. The ops that
read or return host data raise under capture: the GEMMs, `vllm_invoke_fused_moe_kernel`, `moe_compute_token_index_ep`,
`moe_compute_token_index` with `expert_sizes_cpu`, `moe_dispatch` and the chunked delta rule. An op raises if its input
comes from an op on a stream that it has not waited for. Under capture a second stream must wait for the first, and be
waited for.

Left out: the CoreX 3.2.3 API, which has no MoE op; int4 with int8 rows; quantised caches; and the indexer.
"""

from __future__ import annotations

from collections.abc import Mapping

from hal_backends._stand_in_kit.sdk import FAULTS, Slot

from . import _attention, _blocks, _delta, _experts, _int4, _latent, _layers, _routing  # noqa: F401  (they add the ops)
from ._sdk import CHIPS, READINGS, VERSIONS, Corex

__all__ = ["CHIPS", "FAULTS", "READINGS", "VERSIONS", "install", "installed", "uninstall"]

_slot: Slot[Corex] = Slot()
installed = _slot.current
uninstall = _slot.vacate


def install(
    chip: str = CHIPS[0], *, version: str = VERSIONS[0], faults: Mapping[str, str] | None = None, **readings: object
) -> Corex:
    """Makes `ixformer` importable, replacing an earlier installation."""
    sdk = Corex(chip, version, faults, readings)
    uninstall()
    _slot.append(sdk)
    sdk.publish()
    return sdk
