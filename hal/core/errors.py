"""The errors and warnings that `hal` raises."""

from hal.core.terminal import printable


class _Printable(Exception):
    """Messages quote configs, documents and plugins, and end up on a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__())


class HalError(_Printable):
    """Base of every error that `hal` raises."""


class BackendUnavailable(HalError):
    """The backend cannot run here. The message gives the cause and the remedy."""


class Unsupported(HalError):
    """No kernel fits the spec. The message gives every kernel's objection."""


class InvalidInput(HalError, ValueError):
    """An argument is wrong. The call changed no state."""


class CaptureError(Unsupported):
    """Code did something that a captured graph cannot replay."""


class CollectiveError(HalError):
    """An exchange between ranks failed, as when a rank has died."""


class FallbackWarning(_Printable, UserWarning):
    """The portable tier, or another backend, runs in place of a native kernel."""
