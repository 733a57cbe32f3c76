import pytest

import hal
import hal_conformance

pytestmark = pytest.mark.slow


OPS = sorted({claims.op for claims in hal.known_capabilities("cuda")["h100"].kernels if claims.native})


@pytest.mark.parametrize("ops", [OPS[0::2], OPS[1::2]], ids="-".join)
def test_the_interpreted_kernels_conform(ops):
    """In two halves, which run side by side."""
    report = hal_conformance.run("cuda", emulate=True, ops=ops, cases=["triton", *["cublas"] * ("linear" in ops)])
    assert report
    assert report.target.evidence == "interpreted"
    assert {result.op for result in report.results if result.native and result.status == "passed"} == set(ops)


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"world_size": 2, "ops": ["moe"]}], ids=["whole suite", "two ranks"])
def test_the_rest_of_the_suite(options):
    assert hal_conformance.run("cuda", emulate={"chip": "a100"}, seed=1, **options)
