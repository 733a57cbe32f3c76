"""The trial at build: an unproven kernel is compared with CPU results before its first use.

The kernel runs in one child process, because some SDKs abort. The reference runs in another, because some SDKs take
over CPU ops once they are imported.
"""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from typing import Any

from hal.core.capabilities import Capabilities, Verdict
from hal.core.kernel import Offer
from hal.core.spec import Spec
from hal.runtime.trial import child, verdicts
from hal.runtime.trial.plan import large_calls, plan

_SILENT_SECONDS = 1.0
_NOTICE = "hal: checking %s %s kernel %s against the reference before its first use (HAL_TRIAL=0 skips this)"
_log = logging.getLogger("hal")


def judge(capabilities: Capabilities, offer: Offer, spec: Spec[Any], *, run: bool) -> Verdict:
    """The remembered verdict. If there is none and `run` is set, hold the trial."""
    if os.environ.get("HAL_TRIAL") == "0":
        return Verdict()
    subject = verdicts.subject(capabilities, offer, spec)
    verdict = verdicts.recall(subject)
    if verdict is None and run:
        # A warning, since that reaches stderr with no logging set up.
        notice = threading.Timer(
            _SILENT_SECONDS, _log.warning, (_NOTICE, capabilities.backend, spec.op, offer.claims.name)
        )
        notice.start()
        try:
            failure, conclusive = _hold(capabilities, offer, spec), True
        except (child.Inconclusive, OSError) as error:
            failure, conclusive = str(error), False
        finally:
            notice.cancel()
        verdict = Verdict(passed=failure is None, failure=failure)
        verdicts.remember(subject, verdict, on_disk=conclusive)
    return verdict or Verdict()


def _hold(capabilities: Capabilities, offer: Offer, spec: Spec[Any]) -> str | None:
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
        failure = on_device.ask({"task": "run", "backend": backend, "kernel": offer.claims.name, **request})
        failure = failure or oracle.ask({"task": "compare", **request})
        if failure:
            on_device.stop()  # its device may be left in a state that would fail the next kernel too
        return failure
