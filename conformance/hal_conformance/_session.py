"""Running cases: the oracle and the backend work side by side, each in its own process."""

from __future__ import annotations

import platform
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import hal
from hal_conformance._cases import EFFORT_BY_EVIDENCE, EFFORTS, Case, matches
from hal_conformance._checks import all_checks, checks_of
from hal_conformance._features import features_of
from hal_conformance._generated import explore
from hal_conformance._given_plan import plan_of_model, plan_of_replay
from hal_conformance._options import Options
from hal_conformance._plan import CLAIMS_CHECK, Plan, make_plan
from hal_conformance._processes import Died, Remote
from hal_conformance._ranks import Ranks
from hal_conformance._report import Report, Result, Status
from hal_conformance._scope import Scope
from hal_conformance._waivers import load_waivers, stale_notes

_PROBLEMS_SHOWN = 4
# A failure is tried again in a fresh process, to tell whether it needs the cases before it.
_RETRIES_PER_KERNEL = 2
# Each hang costs a whole timeout.
_HANGS_PER_KERNEL = 3


@dataclass
class _Verdict:
    problems: list[str] = field(default_factory=list)
    error: float | None = None
    skipped: bool = False
    needs_history: bool = False


class Session:
    """The plan for one backend, and the processes that run it."""

    def __init__(self, options: Options) -> None:
        self._started, self._clock = datetime.now(timezone.utc), time.monotonic()
        self._waivers = load_waivers(options.waivers) if options.waivers is not None else []
        self._oracle: Remote | None = None
        self._ranks = {1: Ranks(options)}
        try:
            self.capabilities = self._ranks[1].capabilities()
            self.options = replace(options, backend=self.capabilities.backend)
            self.effort = EFFORTS.get(options.effort or "") or EFFORT_BY_EVIDENCE[self.capabilities.target.evidence]
            self._plan = self._make_plan()
            self.cases = self._select(self._plan.cases)
        except BaseException:
            self.close()
            raise
        self._retries: Counter[tuple[str, str]] = Counter()
        self._hangs: Counter[tuple[str, str]] = Counter()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for count in list(self._ranks):
            self._ranks.pop(count).close()
        if self._oracle:
            self._oracle.close()

    def run(self, case: Case) -> Result:
        clock = time.monotonic()
        if case.check == CLAIMS_CHECK:
            limits = "; ".join(f"{trait}: {limit}" for trait, limit in case.claims.limits.items())
            verdict = _Verdict([f"no spec fits the kernel's limits on this target, so nothing tested it ({limits})"])
        elif case.check == "generated":
            case, verdict = self._explore(case)
        else:
            verdict = self._attempt(case)
        return self._result(case, verdict, time.monotonic() - clock)

    def report(self, results: Sequence[Result], *, interrupted: bool = False) -> Report:
        options, target = self.options, self.capabilities.target
        why = "as asked" if options.effort else f"since the evidence is {target.evidence}"
        notes = [f"Effort is {self.effort.name}, {why}: {self.effort.summary}.", *self._plan.notes]
        if len(results) < len(self.cases):
            notes.append(f"The run stopped after {len(results)} of {len(self.cases)} cases.")
        if not any(result.native for result in results):
            notes.append("No native kernel ran: this says nothing about the backend's own code.")
        return Report(
            backend=self.capabilities.backend,
            target=target,
            versions={
                "hal": hal.__version__,
                **{name: metadata.version(name) for name in ("torch", "hypothesis")},
                "python": platform.python_version(),
                **_backend_version(self.capabilities.backend),
            },
            seed=options.seed,
            tier="full" if options.full else "default",
            effort=self.effort.name,
            world_size=options.world_size,
            command=options.command(self.capabilities.backend, *options.selection),
            started=self._started.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._clock, 1),
            notes=(*notes, *stale_notes(self._waivers, results, self._every_case)),
            interrupted=interrupted,
            results=tuple(results),
        )

    def _make_plan(self) -> Plan:
        options, known = self.options, (self.capabilities, self.effort)
        if options.replay is not None:
            return plan_of_replay(*known, Path(options.replay))
        if options.model is None:
            sizes: dict[str, Any] = {"full": options.full, "world_size": options.world_size}
            return make_plan(*known, **sizes, ops=options.ops, patterns=options.cases)
        plan = plan_of_model(*known, options.model, full=options.full)
        return replace(plan, cases=[case for case in plan.cases if not options.ops or case.claims.op in options.ops])

    def _select(self, cases: list[Case]) -> list[Case]:
        patterns = self.options.cases
        for pattern in patterns:
            if not any(matches(case.id, pattern) for case in cases):
                check, hint = all_checks().get(pattern), "--list shows them"
                if check and check.full:
                    hint = "it needs --full"
                elif pattern == "parallel" and self.options.world_size == 1:
                    hint = "it needs --world-size"
                raise hal.InvalidInput(f"no case of {self.capabilities.backend} matches {pattern!r}; {hint}")
        return [case for case in cases if not patterns or any(matches(case.id, pattern) for pattern in patterns)]

    def _explore(self, case: Case) -> tuple[Case, _Verdict]:
        tried: list[tuple[Case, _Verdict]] = []

        def fails(example: Case) -> bool:
            tried.append((example, self._attempt(example)))
            return bool(tried[-1][1].problems)

        explore(case, Scope(self.capabilities, case.claims, case.effort), self.options.seed, fails)
        if not tried:
            return case, _Verdict(["hypothesis drew no spec that fits the kernel's limits"], skipped=True)
        failed = [pair for pair in tried if pair[1].problems]
        return failed[-1] if failed else max(tried, key=lambda pair: pair[1].error or 0)

    def _attempt(self, case: Case) -> _Verdict:
        kernel = (case.claims.op, case.claims.name)
        if self._hangs[kernel] >= _HANGS_PER_KERNEL:
            return _Verdict([f"not run, as this kernel has hung {_HANGS_PER_KERNEL} times"])
        hangs = self._hangs[kernel]
        is_fresh = case.world_size not in self._ranks or not self._ranks[case.world_size].jobs_run
        verdict = self._once(case)
        may_retry = not is_fresh and hangs == self._hangs[kernel] and self._retries[kernel] < _RETRIES_PER_KERNEL
        if verdict.problems and not verdict.skipped and may_retry:
            self._retries[kernel] += 1
            self._discard(case.world_size)
            if not self._once(case).problems:
                verdict.needs_history = True
                verdict.problems.insert(0, "it passes in a fresh process: suspect a race, or state left by other ops")
        return verdict

    def _once(self, case: Case) -> _Verdict:
        if self._oracle is None:
            self._oracle = Remote("hal_conformance._oracle.judge:Oracle")
            self._oracle.receive()
        if case.world_size not in self._ranks:
            self._ranks[case.world_size] = Ranks(self.options, case.world_size, self.capabilities.target.device)
        ranks = self._ranks[case.world_size]
        is_full = checks_of(case.claims.op)[case.check].full
        timeout = self.options.timeout or case.effort.timeout * (10 if is_full else 1)
        try:
            ranks.start(self._oracle.call("prepare", case, self.options.seed))
            self._oracle.send("compute")
            try:
                replies = ranks.receive(timeout)
            except Died as died:
                self._hangs[case.claims.op, case.claims.name] += died.hung
                self._discard(case.world_size)
                self._oracle.receive()
                return _Verdict([str(died)])
            self._oracle.receive()
            if reason := next((reply.no_room for reply in replies.values() if reply.no_room), None):
                return _Verdict([reason], skipped=True)
            if any(reply.raised for reply in replies.values()):
                self._discard(case.world_size)  # an error can leave a device unusable
            found = self._oracle.call("judge", {rank: reply.outcomes for rank, reply in replies.items()})
        except (Died, RuntimeError, hal.HalError) as error:
            self._discard(case.world_size)
            self._oracle.close()
            self._oracle = None
            return _Verdict([f"the suite could not make or judge this case; please report it to hal: {error}"])
        return _Verdict(found.problems, found.error)

    def _discard(self, count: int) -> None:
        if count in self._ranks:
            self._ranks.pop(count).close()

    def _result(self, case: Case, verdict: _Verdict, seconds: float) -> Result:
        claims, spec = case.claims, case.extra.get("shard", case.spec)
        traits = spec.traits() if spec else {}
        parts = Scope(self.capabilities, claims, case.effort).parts(spec) if claims.composed else {}
        waiver = next((waiver for waiver in self._waivers if waiver.covers(case.id, traits)), None)
        status: Status = "waived" if waiver else "failed"
        problems = verdict.problems[:_PROBLEMS_SHOWN]
        if len(verdict.problems) > _PROBLEMS_SHOWN:
            problems.append(f"and {len(verdict.problems) - _PROBLEMS_SHOWN} more")
        return Result(
            id=case.id,
            op=claims.op,
            kernel=claims.name,
            parts={role: str(part.kernel) for role, part in parts.items()},
            native=all(part.native for part in parts.values()) if parts else claims.native,
            check=case.check,
            features=features_of(spec) if spec else (),
            spec=spec and spec.model_dump(mode="json", exclude_defaults=True),
            status="skipped" if verdict.skipped else status if problems else "passed",
            error=None if verdict.error is None else round(verdict.error, 3),
            problems=tuple(problems),
            waiver=waiver and waiver.reason,
            reproduce=self.options.command(
                self.capabilities.backend, *(self.options.selection if verdict.needs_history else ("--case", case.id))
            ),
            seconds=round(seconds, 3),
        )

    def _every_case(self, pattern: str) -> list[Case]:
        """Those of other tiers and selections too, for which a waiver may be meant."""
        ranks = max(self.options.world_size, 2)
        return make_plan(self.capabilities, self.effort, full=True, world_size=ranks, patterns=[pattern]).cases


def _backend_version(name: str) -> dict[str, str]:
    entries = metadata.entry_points(group="hal.backends", name=name)
    return {entry.dist.name: entry.dist.version for entry in entries if entry.dist and entry.dist.name != "hal-ops"}
