"""Telling a fault of the machine, which may be gone tomorrow, from a fault of the kernel."""

import re
import subprocess

from hal.core.errors import BackendUnavailable

_ERRORS = (BackendUnavailable, MemoryError, OSError, ImportError, subprocess.SubprocessError)
# SDKs raise RuntimeError for everything, or abort, so only their words are left to go by.
_WORDS = re.compile(
    r"out ?of ?memory|\boom\b|bad_alloc|alloc\w*[ _]?fail|memory ?alloc|(fail\w* to|can.?not|can't|unable to) allocate"
    r"|(not enough|insufficient) (\w+ )?memory|busy|temporarily unavailable|not[ _]initialized|no space left|disk quota"
    r"|permission denied|too many open files|can't start new thread|thread creation failed|driver"
    r"|(find|no( working)?) (\w+ )?(c|c\+\+) compiler|(find|no) (ptxas|nvcc|gcc|ninja)|\.so\b.*(cannot|not found)",
    re.IGNORECASE,
)


def blames_the_environment(message: str) -> bool:
    return bool(_WORDS.search(message))


def is_the_environments(error: BaseException | None) -> bool:
    """Whether this error, or one that it was raised from, is."""
    while error is not None:
        if isinstance(error, _ERRORS) or blames_the_environment(f"{type(error).__name__}: {error}"):
            return True
        error = error.__cause__ or error.__context__
    return False
