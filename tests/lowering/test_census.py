"""No Op that PyTensor or PyMC ships is left without a rule by oversight."""

import pymc
import pytensor
import pytest

from tests.lowering import census
from tests.lowering.random.cases import NO_SAMPLER


def test_each_op_has_a_rule_or_a_reason():
    unexplained = [
        f"{cls.__module__}.{cls.__name__}"
        for cls in census.op_classes()
        if not census.is_lowered(cls) and census.reason(cls) is None
    ]
    assert unexplained == []


def test_each_variable_without_a_sampler_is_listed():
    assert all(census.reason(cls) for cls in NO_SAMPLER)


def test_the_docs_show_the_census():
    page = census.PAGE.read_text()
    if f"PyTensor {pytensor.__version__} and PyMC {pymc.__version__}," not in page:
        pytest.skip("the page is for other versions; `python -m tests.lowering.census` renews it")
    assert page.endswith(census.section())
