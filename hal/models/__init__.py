"""From a model's config to its specs, to the answer to "will it run here?", and to the running model."""

from hal.models._capability_file import read_capabilities
from hal.models._check import check
from hal.models._config_file import read_config
from hal.models._report import CheckReport, OpCheck
from hal.models._runner.decoder import Decoder
from hal.models._runner.engine import Refused, Token, generate
from hal.models._runner.load import load
from hal.models._runner.ranks import Ranks
from hal.models._runner.text import encode_prompt, load_tokenizer, stop_tokens
from hal.models._runner.weight_files import find_folder
from hal.models._shard import Shard
from hal.models._specs import ModelSpecs, model_specs

__all__ = [
    "CheckReport",
    "Decoder",
    "ModelSpecs",
    "OpCheck",
    "Ranks",
    "Refused",
    "Shard",
    "Token",
    "check",
    "encode_prompt",
    "find_folder",
    "generate",
    "load",
    "load_tokenizer",
    "model_specs",
    "read_capabilities",
    "read_config",
    "stop_tokens",
]
