"""The conformance suite on the stand-ins. CI runs each native kernel once, at light effort."""

import pytest

import hal
import hal_conformance

pytestmark = pytest.mark.slow

# The first of a vendor's chips runs all its kernels, and each later one those that it adds.
CHIPS = {"ascend": ["a2", "310p", "950"], "corex": ["ivcore11", "ivcore30"], "biren": ["br166m", "br2xx"]}


def assert_conforms(name, emulate, **selection):
    report = hal_conformance.run(name, emulate=emulate or True, **selection)
    assert report, [failure.describe() for failure in report.failures[:3]]
    passed = {
        f"{result.op}/{result.kernel}" for result in report.results if result.native and result.status == "passed"
    }
    assert passed
    return passed


def native_kernels(name, chip):
    return {f"{claims.op}/{claims.name}" for claims in hal.known_capabilities(name)[chip].kernels if claims.native}


@pytest.mark.parametrize(("name", "chip"), [(name, chip) for name in CHIPS for chip in CHIPS[name]])
def test_each_native_kernel_conforms_when_emulated(name, chip):
    earlier = [native_kernels(name, other) for other in CHIPS[name][: CHIPS[name].index(chip)]]
    kernels = native_kernels(name, chip).difference(*earlier)
    assert kernels
    cases = [f"{kernel}/*" for kernel in sorted(kernels)]
    assert assert_conforms(name, {"chip": chip}, cases=cases, effort="light") == kernels


def test_ascends_limits_that_tie_sizes_to_options():
    assert_conforms("ascend", {}, cases=["neighbours"], effort="thorough")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "emulate"),
    [
        *((name, {"chip": chip}) for name in CHIPS for chip in CHIPS[name]),
        ("ascend", {"chip": "a3", "version": "2.10.0.post4"}),
        ("ascend", {"version": "2.8.0"}),
        ("corex", {"version": "0.6.0"}),
        ("biren", {"chip": "br166m", "version": "1.7.0"}),
    ],
    ids=str,
)
def test_the_whole_suite_passes_when_emulated(name, emulate):
    assert_conforms(name, emulate)
