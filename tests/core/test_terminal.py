"""Text from a config, a document or a plugin never steers the terminal."""

import json
import logging
import warnings

import pytest

import hal
from hal.core.terminal import printable_diagnostics, printable_json

STEERING = "\x1b\x9b\r\x7f\u202e"


def is_harmless(text):
    return "RED" in text and not set(STEERING) & set(text)


def test_errors_warnings_and_reasons():
    text = f"{STEERING}RED"
    for shown in (hal.InvalidInput(text), hal.FallbackWarning(text), hal.Support(op="norm", reasons=(text,))):
        assert is_harmless(str(shown))


def test_json_keeps_its_values():
    target = hal.vendor.Target(device="cpu", chip=f"{STEERING}RED")
    shown = printable_json(target.model_dump_json(indent=2))
    assert is_harmless(shown) and json.loads(shown)["chip"] == target.chip


def test_what_other_code_says_during_a_command(capsys, caplog):
    with pytest.raises(SystemExit), printable_diagnostics():
        warning = warnings.formatwarning(f"{STEERING}RED", UserWarning, "plugin.py", 1)
        logging.getLogger("plugin").warning("%sRED", STEERING)
        raise KeyError from ValueError(f"{STEERING}RED")
    assert all(map(is_harmless, (warning, caplog.records[0].getMessage(), capsys.readouterr().err)))
