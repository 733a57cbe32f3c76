from hal.models import encode_prompt as encode
from hal.models import load_tokenizer, stop_tokens

__all__ = ["encode", "load_tokenizer", "stop_tokens"]
