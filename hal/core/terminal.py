"""Showing text that came from a file, a plugin or a model."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Controls, those that reorder what follows them, and surrogates, which no encoding takes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelled out, since they steer a terminal. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(document: str) -> str:
    """The same for JSON, which has escapes of its own and requires them only below the space."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", document)


@contextmanager
def printable_diagnostics() -> Iterator[None]:
    """For a command: warnings, log records and a last traceback, whoever's code they come from."""
    format_warning, make_record = warnings.formatwarning, logging.getLogRecordFactory()

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = make_record(*args, **kwargs)
        message = made.getMessage
        made.getMessage = lambda: printable(message())  # type: ignore[method-assign]
        return made

    warnings.formatwarning = lambda *args, **kwargs: printable(format_warning(*args, **kwargs))
    logging.setLogRecordFactory(record)
    try:
        yield
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
    finally:
        warnings.formatwarning = format_warning
        logging.setLogRecordFactory(make_record)
