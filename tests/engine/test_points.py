"""A set of points knows its grid."""

import pytest

from fxguard.contract.points import NO_POINTS, Points, union_of
from fxguard.contract.records import Case
from fxguard.grid import Axis, Grid
from fxguard.sizes import SizeSet

GRID = Grid((Axis("batch", SizeSet([2, 4]), 4), Axis("side", SizeSet([8, 16, 32]), 16)))
ALL = Points.all_of(GRID)


def at(size, side):
    return Case(size, lengths=(("side", side),))


def test_a_point_is_named_by_a_case_that_has_lengths_only_if_they_are_not_the_examples():
    assert list(ALL.with_sizes([4])) == [at(4, 8), Case(4), at(4, 32)]
    assert (ALL.first, ALL.last) == (at(2, 8), at(4, 32))
    assert at(3, 8) not in ALL and at(2, 9) not in ALL and at(2, 8) not in Points.of_sizes([2])


def test_points_of_two_grids_cannot_be_mixed():
    for operator in ("__and__", "__or__", "__sub__"):
        with pytest.raises(ValueError, match="were mixed"):
            getattr(ALL, operator)(Points.of_sizes([2]))
    assert Points(GRID, SizeSet([2])) != Points.of_sizes([2])


def test_an_empty_set_goes_with_any_grid_and_does_not_change_it():
    assert union_of([ALL]) == ALL - NO_POINTS == ALL
    assert (NO_POINTS & ALL).grid == (ALL.none | NO_POINTS).grid == GRID


def test_the_sizes_of_points_are_not_their_numbers():
    longest = ALL.among([at(4, 32)])
    assert (list(longest.numbers), list(longest.sizes), list(longest.sizes_on("side"))) == ([6], [4], [32])
    assert list(longest.at_every_batch_size()) == [at(2, 32), at(4, 32)]
