"""The specs of Qwen's n-gram embeddings, which some layers add to the residual streams first."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal import InvalidInput

if TYPE_CHECKING:
    from hal.models._config import Config
    from hal.models._layers import LayerBuilder, Specs


def ngram_specs(builder: LayerBuilder) -> Specs:
    """Whole on every rank."""
    config = builder.config
    width, heads = config.ple_embed_dim or config.hidden_size, (config.ngram_size - 1) * config.heads_per_ngram
    if not heads or width % heads:
        raise InvalidInput(f"the config's ple_embed_dim is {width}; expected a multiple of its {heads} n-gram heads")
    if config.eos_token_id in (None, []):
        raise InvalidInput("the config has ple_layer_ids, and no eos_token_id to stand before a text's first token")
    return {
        # A key for each stream, and then one value.
        "ngram_input": builder.linear(width, (config.hc_mult + 1) * config.hidden_size, None),
        "ngram_norm": builder.norm().replace(size=config.hc_mult * config.hidden_size, num_groups=config.hc_mult),
    }


def ngram_elements(config: Config) -> int:
    """The size of all layers' tables, to within the few rows by which each head's is rounded up to a prime."""
    layers = len(set(config.ple_layer_ids or ()))
    return layers * config.ngram_vocab_size_base * (config.ple_embed_dim or config.hidden_size)
