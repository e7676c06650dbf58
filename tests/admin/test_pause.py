import pytest

from gauss.bench.pause import longest_pause


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(10, 12, 1), (10.5, 13.5, 5), (14, 15, 5), (18, 19, 1), (17.5, 18.5, 5), (9, 10.5, 10)],
)
def test_a_pause_counts_whole_if_any_of_it_falls_in_the_window(start, end, expected):
    assert longest_pause([0, 10, 11, 12, 13, 18, 19, 40], start, end) == expected
