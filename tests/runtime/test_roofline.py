"""A roofline bounds the bandwidth at every working set, whichever cache holds it."""

import math

from tensorglass.runtime.cpu import limits
from tensorglass.runtime.roofline import Roofline, bandwidth_levels


def test_the_fastest_level_that_holds_the_bytes_applies():
    roofline = Roofline(1.0, [(100, 9.0), (400, 5.0), (1600, 2.0)])
    assert [roofline.bandwidth_for(size) for size in (0, 100, 101, 400, 401, 10**9)] == [9, 9, 5, 5, 2, 2]


def test_levels_bound_a_machine_whose_caches_lie_between_the_measured_sizes():
    def true_rate(size):
        return 100.0 if size <= 48 else 40.0 if size <= 1000 else 10.0

    roofline = Roofline(1.0, bandwidth_levels(true_rate, 16, 4096))
    assert all(roofline.bandwidth_for(size) >= true_rate(size) for size in range(10_000))
    assert roofline.bandwidth_for(1025) == 10


def test_a_disturbed_measurement_does_not_lower_a_level():
    rates = {16: 100.0, 64: 1.0, 256: 40.0, 1024: 10.0}
    assert bandwidth_levels(rates.get, 16, 1024) == [(64, 100), (256, 40), (1024, 40), (4096, 10)]


def test_the_processor_is_measured_with_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(limits, "_LARGEST_WORKING_SET", 1 << 18)
    roofline = limits.measure_roofline(3)
    capacities, rates = zip(*roofline.bandwidths, strict=True)
    assert len(capacities) == 2 and capacities[0] < capacities[1]
    assert all(0 < rate < math.inf for rate in (roofline.flops, *rates))
