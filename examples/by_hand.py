"""A whole small MoE model, written against `hal.get_backend()` alone. It runs unchanged on every device.

python examples/by_hand.py

The architecture is Qwen3-MoE's, and the tensors have its names. Here they are random, so nothing is downloaded.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import hal

VOCABULARY, HIDDEN, LAYERS = 96, 64, 2
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 32
EXPERTS, TOP_K, EXPERT_SIZE = 6, 2, 48
CONTEXT = 256

Read = Callable[..., Tensor]  # from a tensor's name and shape to the tensor


class Layer:
    def __init__(self, backend: hal.Backend, read: Read, name: str, dtype: torch.dtype) -> None:
        # A spec says what to compute; `build` chooses a kernel, and with capture=True one that graphs can replay.
        norm = hal.NormSpec(HIDDEN, dtype, capture=True)
        self.input_norm = backend.build(norm, weight=read(f"{name}.input_layernorm.weight", HIDDEN))
        self.post_norm = backend.build(norm, weight=read(f"{name}.post_attention_layernorm.weight", HIDDEN))

        attention = hal.AttentionSpec(HEADS, KV_HEADS, HEAD_DIM, dtype, capture=True)
        heads = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
        self.qkv = backend.build(
            hal.QKVSpec(attention, HIDDEN, rope=hal.RopeSpec(max_position=CONTEXT), qk_norm="per_head"),
            weight=torch.cat(
                [read(f"{name}.self_attn.{of}_proj.weight", heads[of] * HEAD_DIM, HIDDEN) for of in heads]
            ),
            q_norm=read(f"{name}.self_attn.q_norm.weight", HEAD_DIM),
            k_norm=read(f"{name}.self_attn.k_norm.weight", HEAD_DIM),
        )
        self.attention = backend.build(attention)
        self.output = backend.build(
            hal.LinearSpec(HEADS * HEAD_DIM, HIDDEN, dtype, capture=True),
            weight=read(f"{name}.self_attn.o_proj.weight", HIDDEN, HEADS * HEAD_DIM),
        )

        experts = hal.ExpertsSpec(EXPERTS, TOP_K, HIDDEN, EXPERT_SIZE, dtype)
        self.moe = backend.build(
            hal.MoESpec(hal.RouterSpec(EXPERTS, TOP_K), experts, capture=True),
            router_weight=read(f"{name}.mlp.gate.weight", EXPERTS, HIDDEN),
            w13=read(f"{name}.mlp.experts.gate_up_proj", EXPERTS, 2 * EXPERT_SIZE, HIDDEN),
            w2=read(f"{name}.mlp.experts.down_proj", EXPERTS, HIDDEN, EXPERT_SIZE),
        )
        self.cache = self.attention.new_cache(num_blocks=CONTEXT)

    def __call__(self, x: Tensor, residual: Tensor, batch: hal.Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_norm(x, residual=residual)  # adds, then norms
        q = self.qkv(x, self.cache, batch)  # also stores k and v
        x = self.output(self.attention(q, self.cache, batch).flatten(1))
        x, residual = self.post_norm(x, residual=residual)
        return self.moe(x), residual


class Model:
    def __init__(self, backend: hal.Backend, read: Read, dtype: torch.dtype) -> None:
        self.backend = backend
        self.embeddings = read("model.embed_tokens.weight", VOCABULARY, HIDDEN)
        self.layers = [Layer(backend, read, f"model.layers.{index}", dtype) for index in range(LAYERS)]
        self.norm = backend.build(hal.NormSpec(HIDDEN, dtype, capture=True), weight=read("model.norm.weight", HIDDEN))
        head = hal.LinearSpec(HIDDEN, VOCABULARY, dtype, capture=True)
        self.head = backend.build(head, weight=read("lm_head.weight", VOCABULARY, HIDDEN))

    def step(self, ids: Tensor, batch: hal.Batch) -> Tensor:
        """The logits of the new tokens `ids`."""
        x = torch.embedding(self.embeddings, ids)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.head(self.norm(x, residual=residual)[0])

    @torch.inference_mode()
    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Greedy tokens. The prompt fits no bucket and runs eagerly; each later step replays a graph."""
        block_size, device = self.layers[0].cache.block_size, self.backend.device
        blocks = range(-(-(len(prompt) + count) // block_size))
        decode = hal.Bucket(tokens=1, sequences=1, table_width=len(blocks), decode_only=True)
        step = hal.GraphRunner(self.backend, self.step, [decode])
        tokens, new = list(prompt), prompt
        for _ in range(count):
            batch = hal.Batch.create([len(new)], [len(tokens)], [blocks], block_size, device)
            new = [int(step(torch.tensor(new, device=device), batch)[-1].argmax())]
            tokens += new
        return tokens[len(prompt) :]


def main() -> None:
    backend, dtype = hal.get_backend(), torch.float16
    torch.manual_seed(0)

    def random_tensor(name: str, *shape: int) -> Tensor:
        values = torch.ones(shape) if "norm" in name else torch.randn(shape) / shape[-1] ** 0.5
        return values.to(backend.device, dtype)

    model = Model(backend, random_tensor, dtype)
    print(f"On {backend.name}: {model.generate([5, 8, 13], 16)}")
    print(model.layers[0].moe.support)


if __name__ == "__main__":
    main()
