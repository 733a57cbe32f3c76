"""The command, the pytest entry, waivers and reports, as a vendor meets them."""

import json
import os
import shlex
import signal
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser
from pathlib import Path

import pytest

import hal
import hal_conformance
from hal.cli import main
from hal_conformance._regressions import regressions

pytestmark = pytest.mark.slow
HERE = str(Path(__file__).parent)
HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="y"> [bold red]]]> \x1b[2J\x00 é'
TWO_CASES = ["norm/sample/values/0", "norm/portable/values/0"]


@pytest.fixture
def conform(monkeypatch, capsys, run_specimen):
    """The command, in this process. Returns its exit status, output and errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hal", "conform", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return call


def test_a_report_records_how_it_was_obtained(conform):
    status, out, _ = conform("--backend", "specimen", "--seed", 7, "--json", *(f"--case={c}" for c in TWO_CASES))
    document = json.loads(out)
    assert status == 0 and document["passed"] and document["format_version"] == 1
    assert document["counts"] == {"native": 1, "fallback": 1, "failed": 0, "waived": 0, "skipped": 0}
    assert (document["seed"], document["target"]["evidence"], document["target"]["device"]) == (7, "device", "cpu")
    assert document["versions"]["hal"] == hal.__version__ and document["versions"]["specimen"] == "0"
    assert {(cell["kernel"], cell["native"]) for cell in document["matrix"]} == {("sample", True), ("portable", False)}
    assert hal_conformance.Report.model_validate_json(out).counts == document["counts"]


def test_a_failure_gives_the_spec_the_place_and_a_command_that_reproduces_it(conform, run_specimen):
    (failure,) = run_specimen("linear/sample/switches/0", {"fault": "wrong-at-switch"}, seed=3).failures
    assert "in_features=48" in failure.describe() and "in token 36" in failure.describe()
    status, out, _ = conform(*shlex.split(failure.reproduce)[2:], "--json")
    assert status == 1 and json.loads(out)["results"][0]["problems"] == list(failure.problems)


def test_the_run_goes_on_after_a_crash(run_specimen):
    report = run_specimen(TWO_CASES, {"fault": "segfaults"})
    assert [result.status for result in report.results] == ["failed", "passed"]
    assert "dense.py" in report.failures[0].problems[0]


def test_a_failure_that_needs_earlier_cases_says_so(run_specimen):
    report = run_specimen("norm/sample/values", {"fault": "constant-cached-by-shape"}, ops="norm", fail_fast=True)
    assert "passes in a fresh process" in report.failures[0].problems[0]
    assert report.failures[0].reproduce.endswith("--op norm --case norm/sample/values")


def test_generated_cases_find_a_fault_and_shrink_it(run_specimen):
    (failure,) = run_specimen("norm/sample/generated", {"fault": "residual-updated-in-place"}).failures
    assert failure.spec["size"] == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend", "nonesuch"], "no backend is named 'nonesuch'"),
        (["--backend", "specimen", "--op", "conv"], "op is 'conv'"),
        (["--backend", "specimen", "--op", "norm", "--case", "nonesuch"], "no case of specimen matches"),
        (["--backend", "specimen", "--op", "linear", "--case", "many-rows"], "needs --full"),
        (["--backend", "specimen", "--option", "a=1"], "expected --emulate"),
        (["--backend", "specimen", "--emulate", "--option", "a"], "NAME=VALUE"),
        (["--backend", "specimen", "--world-size", 0], "world_size is 0"),
        (["--backend", "specimen", "--html", Path(__file__) / "report.html"], "cannot write"),
        (["--backend", "specimen", "--waivers", "nonesuch.toml"], "nonesuch.toml cannot be read"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(conform, arguments, words):
    status, _, errors = conform(*arguments)
    assert status == 2 and words in errors


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('format_version = 1\n[[waiver]]\ncase = "norm"', "waiver 1 reason"),
        ('format_version = 1\n[[waiver]]\ncase = "norm"\nreason = " "', "waiver 1 reason"),
        ('format_version = 1\n[[waivers]]\ncase = "norm"\nreason = "x"', "waivers"),
        ("format_version = 2", "format_version 2"),
        ("", "no format_version"),
        ("[[waiver]\n", "line 1"),
    ],
)
def test_a_broken_waiver_file_is_refused(tmp_path, text, words):
    (tmp_path / "waivers.toml").write_text(text)
    with pytest.raises(hal.InvalidInput, match=words):
        hal_conformance.run("cpu", waivers=tmp_path / "waivers.toml")


def waiver_file(folder, *cases, encoding="utf-8"):
    entries = "".join(f'[[waiver]]\r\ncase = "{case}"\r\nreason = "known: {case}"\r\n' for case in cases)
    (folder / "waivers.toml").write_bytes(f"format_version = 1\r\n{entries}".encode(encoding))
    return folder / "waivers.toml"


def test_waivers_cover_failures_and_stale_ones_are_reported(run_specimen, tmp_path):
    waivers = waiver_file(tmp_path, "norm/sample", "norm/portable", "norm/typo", "norm/spare", encoding="utf-8-sig")
    report = run_specimen(TWO_CASES, {"fault": "exits"}, waivers=waivers)
    assert report and [result.status for result in report.results] == ["waived", "passed"]
    assert [note for note in report.notes if note.startswith("Waiver")] == [
        "Waiver 'norm/portable': 1 of its 1 cases pass; remove it.",
        "Waiver 'norm/typo' matches no case; correct or remove it.",
    ]


def test_a_run_in_which_nothing_passed_does_not_pass(run_specimen, tmp_path):
    report = run_specimen(TWO_CASES[0], {"fault": "exits"}, waivers=waiver_file(tmp_path, "*", encoding="utf-16"))
    assert not report and not report.failures


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_a_vendors_text_stays_text(conform, tmp_path):
    said = [f"--option={name}={json.dumps(HOSTILE)}" for name in ("text", "chip")]
    files = ["--html", tmp_path / "new" / "report.html", "--junit", tmp_path / "report.xml"]
    status, out, _ = conform(
        "--backend=specimen", "--emulate", "--option=fault=says", *said, "--case", TWO_CASES[0], *files
    )
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00")
    assert status == 1 and shown in out and "\x1b[2J" not in out
    page = Page((tmp_path / "new" / "report.html").read_text("utf-8"))
    assert shown in page.text and not page.tags & {"script", "img", "link", "src", "onerror"}
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert shown in suite.find("testcase/failure").text


def test_a_terminated_run_keeps_its_results_and_does_not_pass(conform, monkeypatch):
    from hal_conformance._session import Session

    run = Session.run
    monkeypatch.setattr(
        Session, "run", lambda *a: signal.raise_signal(signal.SIGTERM) if "portable" in a[1].id else run(*a)
    )
    status, out, _ = conform("--backend", "specimen", "--json", *(f"--case={case}" for case in TWO_CASES))
    assert status == 1 and json.loads(out)["interrupted"] and json.loads(out)["counts"]["native"] == 1


def test_pytest_runs_the_suite_from_anywhere(tmp_path):
    command = [sys.executable, "-m", "pytest", "--pyargs", "hal_conformance", "--backend", "specimen", "--emulate"]
    command += ["--option", "fault=exits", *(f"--case={case}" for case in TWO_CASES)]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": HERE}, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert "reproduce: hal conform --backend specimen" in done.stdout


def test_a_run_needs_no_main_guard_short_tmpdir_or_clean_working_folder(tmp_path):
    long_folder, work = tmp_path / ("x" * 120), tmp_path / "work"
    long_folder.mkdir()
    work.mkdir()
    (work / "json.py").write_text("raise SystemExit('the working folder was imported')")
    script = tmp_path / "script.py"
    script.write_text(
        "import hal_conformance\nprint('top')\nprint(hal_conformance.run('cpu', cases=['norm/native/padding']).passed)"
    )
    environment = os.environ | {"TMPDIR": str(long_folder)}
    done = subprocess.run([sys.executable, script], cwd=work, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["top", "True"], done.stderr


def test_only_a_regression_fails_a_comparison(conform, tmp_path):
    case, fault = ["--case", "linear/sample/switches/0"], ["--option", "fault=wrong-at-switch"]
    specimen, good, bad = ["--backend", "specimen", "--emulate", *case], tmp_path / "good", tmp_path / "bad"
    good.write_text(conform(*specimen, "--json")[1], "utf-16")  # as PowerShell redirects it
    bad.write_text(conform(*specimen, *fault, "--json")[1])
    status, _, errors = conform(*specimen, *fault, "--compare", good)
    assert status == 1 and "REGRESSION: linear/sample/switches/0 passed, and is now failed" in errors
    assert conform(*specimen, *fault, "--compare", bad)[0] == conform(*specimen, "--compare", good)[0] == 0

    saved = hal_conformance.Report.model_validate_json(good.read_text("utf-16"))
    portable = saved.results[0].model_copy(update={"native": False, "id": "linear/portable/switches/0"})
    fallen = saved.model_copy(update={"results": (portable,)})
    assert "now falls back" in regressions(saved, fallen, is_whole=True)[0]
    good.write_text("{}")
    assert conform(*specimen, "--compare", good)[0] == 2
