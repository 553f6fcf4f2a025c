"""Split the grid into classes that take the same path, with one symbolic run for each, and check them for real.

Whatever a real run contradicts stays in the ledger, for the probes.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...contract.cover import Basis, Cover
from ...contract.records import CallKey
from ...core.formula import Dim
from ...grid import BATCH_AXIS
from ...record.symbolic_grid import Proof
from ...sizes import SizeSet
from ..grid.ledger import GridLedger
from .grid_values import examine_values, has_lookups
from .shapes import telling_lengths


def cover_by_proof(ledger: GridLedger) -> None:
    """Raises NeedsData at a path that only real runs can follow."""
    runner, grid, policy, unseen = ledger.runner, ledger.grid, ledger.policy, ledger.left
    point, pinned, work = runner.usual_point, 0, 0
    for _ in range(policy.most_grid_classes):
        proof = runner.prove(point)
        for call, points in proof.breaks:
            _enter_failing(ledger, points & unseen, call.key)
        symbolic = runner.cover(proof.trace, proof.points & unseen)
        if symbolic.symptom:
            _enter_failing(ledger, symbolic.sizes, None)
        elif symbolic.sizes:
            _enter_working(ledger, proof, symbolic)
            pinned += _is_pinned(symbolic)
        unseen, work = unseen - proof.reached, work + proof.work
        is_stuck = grid.number(point) in unseen  # its own guards exclude it
        if not unseen or is_stuck or pinned >= policy.most_pinned_classes or work > policy.formula_work_in_all:
            return
        runner.clock.require()
        # The widest classes lie around the example. Never a large batch first: the code may loop over its rows.
        point = grid.nearest(unseen, {BATCH_AXIS: 1, **grid.example_lengths})


def _is_pinned(cover: Cover) -> bool:
    """Whether it holds for one length alone, though the axis has several. One itself is often a special case."""
    grid = cover.grid
    assert grid is not None
    sizes = [grid.sizes_on(axis.name, cover.sizes) for axis in grid.axes[1:] if len(axis.sizes) > 1]
    return any(len(each) == 1 and each.first > 1 for each in sizes)


def _enter_failing(ledger: GridLedger, points: SizeSet, call: CallKey | None) -> None:
    """A run at the first point speaks for them all, since it has torch's own error, with numbers in it."""
    first = (points & ledger.runner.runnable).first
    if not first:
        return
    witness = ledger.runner.run_if_it_fits(first) or ledger.runner.run_without_data(first)
    symptom = witness.symptom
    if symptom is None or (call and (symptom.call is None or symptom.call.key != call)):
        return
    if all(spot.symptom for spot in _spots(ledger, points)):
        ledger.enter(witness, points, Basis.PROVEN)


def _enter_working(ledger: GridLedger, proof: Proof, symbolic: Cover) -> None:
    runner = ledger.runner
    shown = examine_values(ledger, symbolic)
    needs_its_end = has_lookups(symbolic)
    for piece in _pieces(proof, symbolic):
        piece &= shown
        runnable = piece & runner.runnable
        if not runnable:
            continue
        is_usual = runner.grid.number(runner.usual_point) in piece and not runner.cover(runner.reference, piece).symptom
        known = next((number for number in runner.real if number in piece), runnable.first)
        numbers = [] if is_usual else [known]
        numbers += ledger.grid.far_ends(runnable) if needs_its_end else []
        runs = [*filter(None, map(runner.run_if_it_fits, numbers)), *_spots(ledger, piece)]
        if any(run.symptom for run in runs):
            continue
        for run in runs:
            ledger.enter_alone(run)
        if not runs and not is_usual and not runner.program.is_meta:  # neither its values nor its backward were seen
            ledger.inferred |= piece
        ledger.enter(symbolic, piece, Basis.PROVEN)


def _pieces(proof: Proof, symbolic: Cover) -> list[SizeSet]:
    """The class, split by which of its lengths are one or none. `std` is NaN there, and its shape is as ever."""
    pieces = [symbolic.sizes]
    for formula in telling_lengths([call for call in proof.trace.calls if call not in proof.ruled]):
        for most in (0, 1):
            short = symbolic.where(lambda at: at(Dim(0, formula)) <= most)
            pieces = [part for piece in pieces for part in (piece & short, piece - short) if part]
    return pieces


def _spots(ledger: GridLedger, points: SizeSet) -> Iterator[Cover]:
    """Real runs that are cheap enough to make in any case: the ends of a class, and its shortest lengths."""
    runner, grid, policy = ledger.runner, ledger.grid, ledger.policy
    points &= runner.runnable
    for number in ledger.grid.far_ends(points):  # sums that overflow show there first
        is_cheap = runner.can_afford(number) and runner.cost_at(number) < policy.largest_size_cost
        if is_cheap and ledger.spot_budget > 0 and (cover := runner.run_if_it_fits(number)):
            ledger.spot_budget -= cover.trace.cost
            yield cover
    if ledger.spot_budget <= 0:
        return
    numbers = [points.last]
    for name in grid.names[1:]:
        lengths = grid.sizes_on(name, points).array()[: policy.spots_on_an_axis].tolist()
        numbers += [grid.number(grid.nearest(points, {name: n, BATCH_AXIS: runner.reference.size})) for n in lengths]
    for number in numbers:
        if runner.cost_at(number) < ledger.spot_budget and (cover := runner.run_if_it_fits(number)):
            ledger.spot_budget -= cover.trace.cost
            yield cover
