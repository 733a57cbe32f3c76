import re
import runpy
from pathlib import Path

import pytest

SPECIMEN = Path(__file__).parent / "specimen"
LISTS = runpy.run_path(str(SPECIMEN / "faults.py"))
FAULTS = [
    pytest.param(fault, id=fault.name, marks=[pytest.mark.extended] if fault.name in LISTS["EXTENDED"] else [])
    for fault in LISTS["FAULTS"]
]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught_with_a_message_that_leads_to_it(run_specimen, fault):
    report = run_specimen(
        fault.cases,
        {"fault": fault.name, "formats": fault in LISTS["IN_FORMATS"], "caches": fault in LISTS["IN_CACHES"]}
        | {"recurrent": fault in LISTS["IN_MIXERS"]},
        fail_fast=True,
        full=fault.name in LISTS["FULL"],
        world_size=2 if fault.name in LISTS["PARALLEL"] else 1,
        timeout=4 if fault.name == "hangs" else None,
    )
    assert report.failures, report
    assert fault.words in "\n".join(report.failures[0].problems)
    assert "the suite could not" not in str(report)


def test_every_planted_fault_is_listed():
    source = "".join(path.read_text() for path in SPECIMEN.glob("*.py"))
    planted = set(re.findall(r'(?:bug\(|, |fault=)"([a-z0-9-]*sum-in-16-bits|(?<=bug\(")[a-z0-9-]+)"', source))
    assert planted - {"says"} == {fault.name for fault in LISTS["FAULTS"]}
