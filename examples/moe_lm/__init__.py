"""The runner's earlier home. New code imports `hal.models`."""

from hal.models import Decoder, Ranks, Refused, Token, generate, load

__all__ = ["Decoder", "Ranks", "Refused", "Token", "generate", "load"]
