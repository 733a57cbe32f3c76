"""From text to token ids, and the ids that end an answer."""

from __future__ import annotations

from typing import Any

from hal import InvalidInput
from hal.core.files import brief, read_json
from hal.models._config_file import levels
from hal.models._hub import ModelName, find_config

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "*tokens*.json", "*chat_template*")
GENERATION_CONFIG = "generation_config.json"


def load_tokenizer(model: ModelName) -> Any:
    """The model's tokenizer, from transformers. No code of the checkpoint's is run."""
    folder = find_config(model, TOKENIZER_FILES).parent
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise InvalidInput(f"{folder} holds no tokenizer ({', '.join(_VOCABULARIES)}); give the prompt as token ids")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InvalidInput(
            "text needs a tokenizer; run: pip install 'hal-ops[transformers]', or give the prompt as token ids"
        ) from None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, clean_up_tokenization_spaces=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split())[:300]
        raise InvalidInput(f"transformers cannot load the tokenizer in {folder}: {cause}") from error


def encode_prompt(tokenizer: Any, prompt: str, *, chat: bool = True) -> list[int]:
    """The prompt as a user's turn if the model has a chat template. Bytes that are not UTF-8 become U+FFFD."""
    prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")
    if not prompt.strip():
        return []
    if not (chat and tokenizer.chat_template):
        return tokenizer.encode(prompt)
    turn = [{"role": "user", "content": prompt}]
    try:
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise InvalidInput(f"the model's chat template failed: {error}; leave it out with --no-chat") from error
    return tokenizer.encode(text, add_special_tokens=False)


def stop_tokens(model: ModelName, tokenizer: Any = None) -> set[int]:
    """The ids that end an answer: the tokenizer's, and those of the first config that names any.

    As in transformers, generation_config.json comes before config.json, and that before its text_config.
    """
    config_path = find_config(model, [GENERATION_CONFIG])
    paths = [path for path in (config_path.with_name(GENERATION_CONFIG), config_path) if path.exists()]
    stops = {tokenizer.eos_token_id} - {None} if tokenizer is not None else set()
    for path in paths:
        for level in levels(read_json(path)):
            if (found := level.get("eos_token_id")) is None:
                continue
            ids = found if isinstance(found, list) else [found]
            if not all(type(token) is int for token in ids):
                raise InvalidInput(f"eos_token_id is {brief(found)} in {path}; expected a token id or a list of them")
            return stops | set(ids)
    return stops
