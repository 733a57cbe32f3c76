"""A strict stand-in for `torch_npu` and `torch.npu`, on CPU tensors. It checks a caller against what is documented
of the SDK, not against a device.

    sdk = install(chip="a2", version="2.13.0", faults={"npu_swiglu": "zeros"}, negative_slot="wrap")
    sdk.calls["npu_swiglu"]     # calls so far; replays do not count
    uninstall()

Options are plain JSON values. A refused call raises RuntimeError, or TypeError if it does not bind. Undefined
memory holds NaN or a huge integer, and so does a cache slot written twice in one call. An index out of range raises.

Chips. "a2" and "a3" have every op but the fp8 and fp4 forms, which are for "950". "950" lacks ATB and the Gemma
norm; where its limits are not written down, A3's apply. The quantised indexer needs "a3" or "950".
"310p" refuses bfloat16, the gating ops, init_routing v1, finalize, the fused dequantisation, `npu_mrope`, the scatter,
fused, latent and sparse attention, the delta rule and HCCL. Its norms take a gamma of the input's dtype. Its grouped
matmul is float16 only, beside `npu_quant_grouped_matmul_dequant`. Its init_routing v2 does not quantise and returns
cumulative int32 counts, and its ATB ops take caches shaped [blocks, kv_heads * D / 16, 64 or 128, 16].
"910" and "310b" only answer `get_soc_version`.

Versions. "2.13.0", "2.10.0.post4", "2.9.0.post2", "2.9.0" and "2.8.0", each with the ops and keywords of its wheel.
Before "2.9.0.post2" there is no 950, the scatter takes tiled caches only, and latent attention 16 queries a sequence.
"2.8.0" gives no running totals from init_routing v2, and updates only the first attention op's lengths in a graph.

Readings (`READINGS`; the first value is the default):

    window_band        inclusive: pre_tokens=W-1 shows W keys | exclusive: pre_tokens=W does
    paged_kv_lengths   per_sequence | cumulative
    tnd_head_dims      up_to_256 (multiples of 16) | 128_192 | 64_128_192 | not_128
    tnd_paging         supported | refused
    block_sizes        multiples_of_128 (up to 512) | multiples_of_16 (up to 1024)
    empty_sequence     allowed | refused: a query or KV length of 0 in attention
    negative_slot      skip | wrap | error
    unpermute_negative garbage: index -1 reads NaN | skip | error
    unpermute_dtypes   float32_probs: probs are float32, or have the rows' dtype | matching: the latter | bfloat16_only
    routing_totals     supported | refused: expert_tokens_num_type=0 in init_routing v2
    group_offsets      added | ignored: an int4 weight's antiquant_offset for each group, on A2 and A3
    a2_only_ops        refused | run: init_routing v1 and finalize on A3 and 950
    mrope_interleave   supported | refused: cache_mode="interleave"
    chunk_delta_rule   present | absent: the attribute exists, and the call fails
    chunk_decay        any | documented: g outside [-1, 0] gives NaN
    quant_ties         even | away
    zero_row           zero | nan: the scale of an all-zero row
    swiglu_310p        any | float32_only
    hccl_limits        narrow: 256 tokens, and top-12 beyond A2 | wide: 512 tokens, top-16
    nnal               present | absent: ATB ops raise OSError

Faults, by op name: "signature" (a new required keyword), "missing" (no attribute), "error" (raises when called),
"abort" (SIGABRT), "zeros" (all that it returns or writes is zero) and "index". The last swaps token-major and k-major
in both init_routing ops, finalize and unpermute; counts and running totals in the grouped matmul; top-left and
bottom-right in fused attention; the state's axes in the delta rule; and is off by one in the gating ops, the indexers
and the KV stores.

NZ. `npu_format_cast(w, 29)` needs `torch.npu.config.allow_internal_format`. A matrix or a stack of them comes back
scrambled: only the matmuls, the int4 packing and a cast to format 2 can read it. A slice or a copy is useless.

HCCL. Dispatch and combine run over a gloo group. `group._get_backend(device).get_hccl_comm_name(rank)` names it
and reads HCCL_BUFFSIZE. From then on it takes one `global_bs`, and no other collective. A3 refuses a buffer that is
too small. A2 does not: the rows that overrun it arrive as NaN.

Graphs. Each op is one taped step, with its length lists and its host `context_lens` frozen. Refresh them before
`replay()`: with `NPUGraph.update` after a capture with `auto_dispatch_capture=True`, or by repeating the call between
`graph_task_update_begin` and `_end` and recording its `ExternalEvent`. A second stream must wait and be waited for.
On 310P nothing is captured until `torch.npu.set_compile_mode(jit_compile=False)`, and `npu_rotary_mul` never.

Left out, because their arguments are undocumented: `npu_qkv_rms_norm_rope_cache`, `_npu_flash_attention` and
`_npu_paged_attention_splitfuse`. So are the optional keywords that hal has no use for.
"""

from __future__ import annotations

from collections.abc import Mapping

from hal_backends._stand_in_kit.sdk import FAULTS, Slot

# Importing these fills the catalogue.
from . import _attention, _delta, _experts, _hccl, _latent, _layers, _matmul, _routing, _sparse  # noqa: F401
from ._graphs import publish
from ._sdk import CHIPS, READINGS, Ascend
from ._wheels import VERSIONS

__all__ = ["CHIPS", "FAULTS", "READINGS", "VERSIONS", "install", "installed", "uninstall"]

_slot: Slot[Ascend] = Slot()
installed = _slot.current
uninstall = _slot.vacate


def install(
    chip: str = CHIPS[0], *, version: str = VERSIONS[0], faults: Mapping[str, str] | None = None, **readings: object
) -> Ascend:
    """Makes `torch_npu` importable and sets `torch.npu`, replacing an earlier installation."""
    sdk = Ascend(chip, version, faults, readings)
    uninstall()
    _slot.append(sdk)
    publish(sdk)
    _hccl.name_communicators(sdk)
    return sdk
