"""The staged pipeline: index, expand, matmul, activation, a matmul that also unsorts, and a weighted sum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hal.vendor import Extent, is_capturing
from hal_backends._adapter_kit.moe import LocalExperts, zero_row_scales

STAGES = ("moe_compute_token_index_ep", "moe_output_reduce_sum")
CAPTURED_INDEX = "moe_compute_token_index_for_decode"
_NATIVE = "ixformer_native"
_BLOCK_ROWS = 64  # of the matmul over aligned blocks


@dataclass(frozen=True)
class Sorting:
    """In the SDK's words, "src" is a pair's index token * k + choice, and "dst" its row after sorting by expert."""

    ids: Tensor
    src_to_dst: Tensor
    dst_to_src: Tensor
    counts: Tensor
    host_counts: Tensor | None  # None under capture

    @property
    def captured(self) -> bool:
        return self.host_counts is None

    def row_experts(self) -> Tensor:
        return self.ids.flatten()[self.dst_to_src.long()]

    def result_rows(self, scatter: Tensor | None) -> int:
        """A matmul that unsorts has a row for every pair, and leaves those of dropped pairs unwritten."""
        return len(self.dst_to_src) if scatter is None else self.ids.numel()

    def expansion(self) -> dict[str, object]:
        return {
            "dst_to_src": self.dst_to_src,
            "src_to_dst": self.src_to_dst,
            "dst_tokens": Extent(len(self.dst_to_src)),
            "topk": self.ids.shape[1],
        }


class _StagedExperts(LocalExperts):
    def prepare(self) -> None:
        super().prepare()
        self.sdk = self.plugin.sdk

    def run_pairs(self, x: Tensor, sorting: Sorting) -> Tensor:
        """Each pair's result, [T * k, H]. Rows of pairs that were dropped may hold anything."""
        raise NotImplementedError

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        weights, local, live = self.localize(weights, ids)
        sorting = self._sort_on_device(local, live) if is_capturing() else self._sort(local)
        if not len(sorting.dst_to_src):
            return x.new_zeros(x.shape)
        pairs, dead = self.run_pairs(x.contiguous(), sorting), ~live.flatten()
        if sorting.captured or len(sorting.dst_to_src) < len(pairs):
            pairs.masked_fill_(dead[:, None], 0)  # the sum may multiply masked rows by 0, which keeps a NaN
        return self.sdk.moe_output_reduce_sum(input=pairs.unflatten(0, ids.shape), topk_weight=weights, mask=dead)

    def _sort(self, local: Tensor) -> Sorting:
        # Dead pairs belong to one more expert, which the range leaves out.
        src_to_dst, dst_to_src, counts, _, _ = self.sdk.moe_compute_token_index_ep(
            topk_ids=local, num_experts=self.count + 1, start_expert_id=0, end_expert_id=self.count
        )
        return Sorting(local, src_to_dst, dst_to_src, counts, counts.cpu())

    def _sort_on_device(self, local: Tensor, live: Tensor) -> Sorting:
        # Dropping pairs would change a shape, so expert 0 computes the dead ones.
        local = torch.where(live, local, 0)
        index = self.sdk.moe_compute_token_index_for_decode(topk_ids=local, num_experts=self.count)
        return Sorting(local, index[0], index[1], index[2], None)


class HalfActivations(_StagedExperts):
    """The stages between which rows stay in the op's dtype."""

    def matmul(self, rows: Tensor, name: str, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        """Sorted rows by their experts' matrices. With `scatter`, row j of the product goes to row scatter[j]."""
        raise NotImplementedError

    def run_pairs(self, x: Tensor, sorting: Sorting) -> Tensor:
        rows = self.sdk.moe_expand_input(hidden_states=x, **sorting.expansion())
        hidden = self.matmul(rows, "w13", sorting, None)
        # The dtype of the matmuls' own bias argument is unknown.
        if self.spec.has_bias:
            hidden += self.tensors["b13"][sorting.row_experts().long()]
        hidden = self.sdk.silu_and_mul(input=hidden) if self.plain_swiglu else self.activate_in_torch(hidden)
        out = self.matmul(hidden, "w2", sorting, sorting.dst_to_src)
        if self.spec.has_bias:
            out += self.tensors["b2"][sorting.ids.flatten().long().clamp(max=self.count - 1)]
        return out


class HalfExperts(HalfActivations):
    needs: tuple[str, ...] = (*STAGES, "moe_expand_input", "moe_w16a16_group_gemm", "silu_and_mul")

    def prepare(self) -> None:
        super().prepare()
        self.tensors |= {name: self.tensors[name].contiguous() for name in ("w13", "w2")}

    def matmul(self, rows: Tensor, name: str, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        weight = self.tensors[name]
        out = rows.new_empty(sorting.result_rows(scatter), weight.shape[1])
        arguments = {"input": rows, "weight": weight, "output_dtype": out.dtype, "output": out}
        arguments |= {"dst_to_src": scatter, "bias": None, "format": "TN"}
        if sorting.captured:
            self.sdk.moe_w16a16_group_gemv(tokens_per_experts_gpu=sorting.counts, **arguments)
        else:
            self.sdk.moe_w16a16_group_gemm(tokens_per_experts=sorting.host_counts, **arguments)
        return out


class CapturableHalfExperts(HalfExperts):
    needs = (*HalfExperts.needs, CAPTURED_INDEX, "moe_w16a16_group_gemv")


class AlignedBlockExperts(HalfExperts):
    """The only 16-bit matmul of ixformer 0.6. Each sorted row goes in as a token with one choice."""

    needs = (*STAGES, "moe_expand_input", "vllm_moe_align_block_size", "vllm_invoke_fused_moe_kernel", "silu_and_mul")

    def matmul(self, rows: Tensor, name: str, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        weight, ids = self.tensors[name], sorting.row_experts()[:, None]
        # A place that holds the number of rows is padding.
        places = ids.new_full((len(ids) + self.count * (_BLOCK_ROWS - 1),), len(ids))
        blocks = places, ids.new_zeros(len(ids) + self.count), ids.new_zeros(1)
        self.sdk.vllm_moe_align_block_size(ids, self.count, _BLOCK_ROWS, *blocks)
        product, unused_weights = (
            rows.new_empty(len(rows), 1, weight.shape[1]),
            torch.ones_like(ids, dtype=torch.float32),
        )
        self.sdk.vllm_invoke_fused_moe_kernel(
            rows,
            weight,
            product,
            unused_weights,
            ids,
            *blocks,
            mul_routed_weight=False,
            top_k=1,
            block_size_m=_BLOCK_ROWS,
        )
        if scatter is None:
            return product[:, 0]
        out = rows.new_empty(sorting.result_rows(scatter), weight.shape[1])
        out[scatter.long()] = product[:, 0]
        return out


class Int8Experts(_StagedExperts):
    needs: tuple[str, ...] = (
        *STAGES,
        "moe_expand_input_dynamic_scaled_int8",
        "activation_dynamic_scaled_int8",
        "moe_w8a8_group_gemm",
    )

    def prepare(self) -> None:
        super().prepare()
        _store_input_major(self.tensors)
        # The ids are local, so it does not matter whether the ops expect a global or a local table.
        self._smooth = {name: t.to(self.spec.dtype) for name, t in self.tensors.items() if name.endswith("_smooth")}

    def run_pairs(self, x: Tensor, sorting: Sorting) -> Tensor:
        rows, scales = self.sdk.moe_expand_input_dynamic_scaled_int8(
            hidden_states=x, topk_ids=sorting.ids, smooth_scales=self._smooth.get("w13_smooth"), **sorting.expansion()
        )
        hidden = self._matmul(rows, scales, "w13", sorting, None)
        rows, scales = self.sdk.activation_dynamic_scaled_int8(
            input=hidden,
            smooth_scales=self._smooth.get("w2_smooth"),
            dst_to_src=sorting.dst_to_src,
            topk_ids=sorting.ids,
            act_type="swiglu",
        )
        return self._matmul(rows, scales, "w2", sorting, sorting.dst_to_src)

    def _matmul(self, rows: Tensor, scales: Tensor, name: str, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        weight, dtype = self.tensors[name].mT, self.spec.dtype
        arguments = {"input": rows, "weight": weight, "output_dtype": dtype, "dst_to_src": scatter}
        arguments |= {"i_scales": zero_row_scales(scales), "w_scales": self.tensors[f"{name}_scale"]}
        if sorting.captured:  # the gemv takes the same format as a number, and is not known to take an output
            return self.sdk.moe_w8a8_group_gemv(tokens_per_experts=sorting.counts, format=0, **arguments)
        out = rows.new_empty(sorting.result_rows(scatter), weight.shape[2], dtype=dtype)
        self.sdk.moe_w8a8_group_gemm(tokens_per_experts=sorting.host_counts, format="NN", output=out, **arguments)
        return out


class CapturableInt8Experts(Int8Experts):
    needs = (*Int8Experts.needs, CAPTURED_INDEX, "moe_w8a8_group_gemv")


class GroupLayoutExperts(LocalExperts):
    """ivcore30's path, which skips other ranks' pairs without reading a count on the host."""

    needs = (
        "moe_compute_token_index_ep_group_layout",
        "moe_expand_input",
        "moe_w16a16_group_gemm_ixmm",
        "silu_and_mul",
        "moe_gather_output_reduce_sum",
    )

    def prepare(self) -> None:
        super().prepare()
        _store_input_major(self.tensors)
        self._map = torch.tensor([*range(self.count), -1], dtype=torch.int32, device=self.device)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        sdk = self.plugin.sdk
        weights, local, _ = self.localize(weights, ids)
        src_to_dst, dst_to_src, layout = sdk.moe_compute_token_index_ep_group_layout(
            local, 0, self.count, expert_map=self._map, backend=_NATIVE
        )

        def matmul(rows: Tensor, name: str) -> Tensor:
            weight = self.tensors[name].mT
            out = rows.new_empty(len(rows), weight.shape[2])
            sdk.moe_w16a16_group_gemm_ixmm(rows, weight, layout, output=out, format="NN", backend="ixmm")
            return out

        pairs, top_k = Extent(ids.numel()), ids.shape[1]
        rows = sdk.moe_expand_input(
            x.contiguous(), dst_to_src, pairs, top_k, src_to_dst=None, check_valid=True, backend=_NATIVE
        )
        rows = matmul(sdk.silu_and_mul(input=matmul(rows, "w13")), "w2")
        return sdk.moe_gather_output_reduce_sum(rows, weights, src_to_dst, scaling_factor=1.0, backend=_NATIVE)


def _store_input_major(tensors: dict[str, Tensor]) -> None:
    """Keep the canonical shapes, over memory that is [E, in, out]."""
    for name in ("w13", "w2"):
        tensors[name] = tensors[name].mT.contiguous().mT
