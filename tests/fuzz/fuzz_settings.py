"""Each property runs twice: seeded and quick in every run of the tests, and at length under `-m long`."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings


def for_all(*strategies, quick, long, shrink=True):
    """Decorates a property, given the number of examples for each run."""

    def decorate(prop):
        @pytest.mark.parametrize("count", [pytest.param(quick), pytest.param(long, marks=pytest.mark.long)])
        def test(count):
            phases = [phase for phase in Phase if shrink or phase not in (Phase.shrink, Phase.explain)]
            unhurried = {"deadline": None, "suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
            settings(derandomize=count == quick, max_examples=count, phases=phases, **unhurried)(
                given(*strategies)(prop)
            )()

        return test

    return decorate
