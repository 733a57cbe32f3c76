"""The trial at build: an unproven kernel is compared with CPU results before its first use.

The kernel runs in one child process, because some SDKs abort. The reference runs in another, because some SDKs take
over CPU ops once they are imported.
"""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal.core.capabilities import Capabilities, Verdict
from hal.core.kernel import Offer
from hal.core.spec import Spec
from hal.runtime.trial import child, verdicts
from hal.runtime.trial.plan import large_calls, plan

_SILENT_SECONDS = 1.0
_NOTICE = "hal: checking %s %s kernel %s against the reference before its first use (HAL_TRIAL=0 skips this)"
_log = logging.getLogger("hal")


def judge(
    capabilities: Capabilities, offer: Offer, spec: Spec[Any], libraries: Sequence[Path], *, run: bool
) -> Verdict:
    """The remembered verdict. If there is none and `run` is set, hold the trial."""
    if os.environ.get("HAL_TRIAL") == "0":
        return Verdict()
    subject = verdicts.subject(capabilities, offer, spec, libraries)
    verdict = verdicts.recall(subject)
    if verdict is None and run:
        timeout = child.read_timeout()
        # A warning, since that reaches stderr with no logging set up.
        notice = threading.Timer(
            _SILENT_SECONDS, _log.warning, (_NOTICE, capabilities.backend, spec.op, offer.claims.name)
        )
        notice.start()
        try:
            with verdicts.one_at_a_time(subject):
                verdict = verdicts.recall(subject) or _judge_anew(subject, capabilities, offer, spec, timeout)
        finally:
            notice.cancel()
    return verdict or Verdict()


def _judge_anew(
    subject: dict[str, Any], capabilities: Capabilities, offer: Offer, spec: Spec[Any], timeout: float
) -> Verdict:
    try:
        failure, conclusive = _hold(capabilities, offer, spec, timeout), True
    except (child.Inconclusive, OSError) as error:
        failure, conclusive = f"{error} (this may not be the kernel's fault; HAL_TRIAL=0 uses it untried)", False
    verdict = Verdict(passed=failure is None, failure=failure)
    verdicts.remember(subject, verdict, on_disk=conclusive)
    return verdict


def _hold(capabilities: Capabilities, offer: Offer, spec: Spec[Any], timeout: float) -> str | None:
    small, calls = plan(offer.claims, spec)
    target = capabilities.target
    if target.evidence == "device":
        calls += large_calls(offer.kernel, small)
    with tempfile.TemporaryDirectory(prefix="hal-trial-") as folder, child.pair() as (on_device, oracle):
        request = {"op": spec.op, "spec": small.model_dump(mode="json"), "calls": calls, "results": f"{folder}/results"}
        backend = {
            "name": capabilities.backend,
            "device": target.device,
            "emulate": False if target.evidence == "device" else target.emulation,
        }
        failure = on_device.ask({"task": "run", "backend": backend, "kernel": offer.claims.name, **request}, timeout)
        failure = failure or oracle.ask({"task": "compare", **request}, timeout)
        if failure:
            on_device.stop()  # its device may be left in a state that would fail the next kernel too
        return failure
