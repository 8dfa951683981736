"""Seeded property tests, which `make test` runs briefly and `make test-all` in full."""

import pytest
from hypothesis import HealthCheck, given, settings


def searched(examples, **strategies):
    """As hypothesis's `given`, for a test that takes no fixture."""

    def decorate(check):
        @pytest.mark.parametrize(
            "count", [examples // 5, pytest.param(examples, marks=pytest.mark.slow)]
        )
        def test(count):
            seeded = settings(
                max_examples=count,
                derandomize=True,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            seeded(given(**strategies)(check))()

        return test

    return decorate
