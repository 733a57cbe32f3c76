"""From a checkpoint to a decoder. It loads as transformers loads it, or is refused with the cause."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import hal
from hal.core.types import FLOAT_DTYPES
from hal.models._config import Config
from hal.models._hub import ModelName
from hal.models._parse import load_config
from hal.models._runner.checkpoint import Checkpoint
from hal.models._runner.decoder import Decoder, Layer
from hal.models._runner.handover import Handover
from hal.models._runner.loader import Loader
from hal.models._runner.offloaded import check_offloading
from hal.models._runner.ranks import Ranks
from hal.models._runner.residual import load_streams
from hal.models._runner.weight_files import find_weights
from hal.models._specs import ModelSpecs, Options, derive, parse_options
from hal.models._stored_quant import storage_of
from hal.models._stored_quant.matrix import StoredMatrix

Progress = Callable[[Sequence[int]], Iterable[int]]
_OUTSIDE_TEXT_MODEL = re.compile(
    r"vi(sual|t)\.|(vision|audio)_tower\.|vision_model\.|embed_(vision|audio)\.|(multi_modal|mm)_projector\."
    r"|patch_merge_mlp\.|mtp"
)


@torch.no_grad()
def load(
    model: ModelName,
    backend: hal.Backend | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    state_dtype: torch.dtype | str | None = None,
    quant: hal.QuantSpec | str | None = None,
    head_quant: hal.QuantSpec | str | None = None,
    cache_dtype: str | None = None,
    calibration: Sequence[int] = (),
    capture: bool = False,
    max_tokens: int = 512,
    max_position: int | None = None,
    block_size: int | None = None,
    max_drafts: int = 0,
    saves_state: bool = False,
    ranks: Ranks | None = None,
    experts_backend: hal.Backend | None = None,
    progress: Progress = iter,
) -> Decoder:
    """A Hugging Face name or a folder of safetensors, on `backend`. The options are those of `model_specs`.

    `max_tokens` bounds one step. With quant="w8a8", one step of `calibration` token ids sets the smoothing vectors.
    `experts_backend` keeps the MoE ops on another backend, such as `cpu` for a model too large for its card.
    `progress` wraps the range of layers, as tqdm does.
    """
    backend, ranks, config = backend or hal.get_backend(), ranks or Ranks(), load_config(model)
    if experts_backend is not None:
        check_offloading(capture, ranks)
    sizes = {"max_tokens": max_tokens, "max_position": max_position, "block_size": block_size}
    formats = {"dtype": dtype, "state_dtype": state_dtype, "quant": quant, "head_quant": head_quant}
    sizes |= {"max_drafts": max_drafts, "saves_state": saves_state}
    options = parse_options(shard=ranks.shard, capture=capture, cache_dtype=cache_dtype, **formats, **sizes)
    specs = derive(config, options)
    if specs.not_covered:
        raise hal.Unsupported(f"no op covers these parts of {model}: {'; '.join(specs.not_covered)}")
    sample = _calibration_sample(calibration, config, options, specs)

    storage = storage_of(config.quantization_config, config.family) if config.quantization_config else None
    published = config.family.names.published
    checkpoint = Checkpoint(find_weights(model), storage, config.has_vision_tower, cache_dtype == "fp8", published)
    embeddings = "lm_head" if specs.tied_embeddings and not checkpoint.holds("embed_tokens") else "embed_tokens"
    stored = checkpoint.matrix(embeddings, specs.vocab_size, specs.hidden_size)
    if not (options.dtype or config.dtype) and stored.values.dtype in FLOAT_DTYPES.values():
        specs = derive(config, options.model_copy(update={"dtype": stored.values.dtype}))
    loader = Loader(backend, checkpoint, config, ranks, specs.dtype, quantize=options.quant is not None)
    loader.max_drafts, loader.saves_state = options.max_drafts, options.saves_state
    loader.experts_backend = experts_backend
    table = loader.copy(stored.floats(), specs.dtype)
    del stored

    head, tied = _head(replace(loader, quantize=options.head_quant is not None), specs, table)
    decoder = Decoder(
        backend=backend,
        ranks=ranks,
        specs=replace(specs, tied_embeddings=tied),
        embeddings=table,
        layers=[],
        norm=loader.residual_norm(config.family.names.final_norm, specs.final["final_norm"])
        if "final_norm" in specs.final
        else None,
        head=head,
        streams=load_streams(loader, "", specs.final, "final_streams"),
    )
    _finish(checkpoint, "embed_tokens.", "norm.", "lm_head.")
    _add_layers(decoder, loader, derive(config, Options(dtype=specs.dtype)), sample, progress)
    _warn_of_leftovers(checkpoint, config)
    return decoder


def _calibration_sample(tokens: Sequence[int], config: Config, options: Options, specs: ModelSpecs) -> list[int]:
    if not len(tokens):
        return []
    scheme = options.quant and options.quant.scheme
    if scheme != "w8a8":
        raise hal.InvalidInput(f"calibration smooths quantised activations; quant is {scheme}, expected w8a8")
    if config.quantization_config:
        raise hal.InvalidInput("calibration needs float weights, and this checkpoint is quantised already")
    sample = [int(token) for token in tokens[: min(options.max_tokens or len(tokens), specs.max_position)]]
    if outside := [token for token in sample if not 0 <= token < specs.vocab_size]:
        raise hal.InvalidInput(f"calibration holds {outside[0]}; expected token ids from 0 to {specs.vocab_size - 1}")
    return sample


def _head(load: Loader, specs: ModelSpecs, embeddings: Tensor) -> tuple[hal.Linear, bool]:
    """The head, and whether it shares the embeddings. Merged fine-tunes store their own behind a stale tie flag."""
    spec = specs.final["head"]
    bias = load.vector("lm_head.bias", len(embeddings)) if spec.has_bias else None
    if not specs.tied_embeddings or load.checkpoint.holds("lm_head"):
        stored = load.checkpoint.matrix("lm_head", *embeddings.shape)
        if not (specs.tied_embeddings and torch.equal(stored.floats().to(embeddings), embeddings)):
            return load.projection("head", spec, [stored], bias=bias), False
    if load.quantize:  # the embeddings stay in float beside it
        return load.projection("head", spec, [StoredMatrix.of_floats(embeddings)], bias=bias), False
    return load.backend.build(spec, weight=embeddings, bias=bias), True


def _add_layers(decoder: Decoder, load: Loader, whole: ModelSpecs, sample: list[int], progress: Progress) -> None:
    if sample:
        batch, ids = decoder.whole_sequence(len(sample)), torch.tensor(sample, device=load.backend.device)
        x, residual, handover = decoder.embed(ids), None, Handover(ids)
    for index in progress(range(len(whole.layers))):
        parts = f"layers.{index}", decoder.specs.layers[index], whole.layers[index]
        if sample:  # a layer at a time, so that the float model never has to fit
            in_float = Layer(replace(load, calibrating=True), *parts)
            x, residual = in_float(x, residual, in_float.new_cache(batch.block_table.shape[1], 1), batch, handover)
            del in_float
        decoder.layers.append(Layer(load, *parts))
        _finish(load.checkpoint, f"layers.{index}.")


def _finish(checkpoint: Checkpoint, *prefixes: str) -> None:
    """A bias or a scale that the config does not ask for means that the two describe different models."""
    if unread := checkpoint.unread(*prefixes):
        raise hal.InvalidInput(
            f"the checkpoint in {checkpoint.folder} holds {_some(unread)}, for which its config has no place"
        )
    checkpoint.release()


def _warn_of_leftovers(checkpoint: Checkpoint, config: Config) -> None:
    first = config.num_hidden_layers
    count = min(config.num_nextn_predict_layers or 0, first)
    prediction_layers = tuple(f"layers.{first + index}." for index in range(count))
    unread = checkpoint.unread("")
    checkpoint.release()
    if left := [name for name in unread if not (_OUTSIDE_TEXT_MODEL.match(name) or name.startswith(prediction_layers))]:
        warnings.warn(f"the config has no place for {_some(left)}; left out, as transformers does", stacklevel=4)


def _some(names: list[str]) -> str:
    return repr(names[0]) if len(names) == 1 else f"{names[0]!r} and {len(names) - 1} more tensors"
