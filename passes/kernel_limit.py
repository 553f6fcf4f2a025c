from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxguard.rules import Fault, Repair, Rule, Study
from fxguard.rules.arguments import by_key
from fxguard.rules.rows import Rows
from fxguard.rules.suspects import rows_of, suspects
from fxguard.rules.writing import in_pieces


class SplitKernel(Repair):
    summary = "runs in pieces under the limit"
    compared_with = "row by row"
    uses_module = False

    def __init__(self, rows: Rows, limit: int) -> None:
        self.rows, self.limit = rows, limit

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_key(args, kwargs)
        return (
            self.rows.under(self.limit, call, given) if self.rows.count(given) > self.limit else call(*args, **kwargs)
        )

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.rows.one_by_one(call, by_key(args, kwargs))

    def rehearsal(self) -> Repair | None:
        return _Rehearsal(self.rows, self.limit) if self.limit > 4096 else None


class _Rehearsal(SplitKernel):
    """Splits calls that are under the limit, where the kernel's own result shows whether splitting is right."""

    compared_with = "one call"

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return SplitKernel(self.rows, 1)(module, call, *args, **kwargs)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.rows.count(by_key(args, kwargs)) > self.limit:
            return super().reference(module, call, *args, **kwargs)
        return call(*args, **kwargs)


class KernelLimit(Rule):
    """A kernel of the model's own refuses more than some number of rows.

    Video and windowed models fold other axes into the batch, and a kernel's launch grid then runs out. fxguard finds
    the limit by probing the kernel alone.

    The repair calls the kernel in pieces under the limit. It is made only where a test shows the rows to be
    independent.
    """

    code = "FXG402"
    name = "kernel-limit"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for suspect in suspects(study):
            failed = suspect.probes.failed
            limit = min((rows for rows in failed if failed[rows]), default=0) - 1
            if limit > 1 and limit in failed and all(bad == (rows > limit) for rows, bad in failed.items()):
                rows = rows_of(suspect.kernel)
                yield Fault.at(
                    suspect.failures[0],
                    suspect.sizes,
                    f"{suspect.kernel.name} takes at most {limit:,} rows",
                    repair=SplitKernel(rows, limit) if rows else None,
                    suggestion=f"use a smaller batch, or call {suspect.kernel.name} on {limit:,} rows at a time",
                    edits=in_pieces(suspect.failures[0].call, rows, limit, "use a smaller batch, or write {}"),
                    explains=suspect.failures,
                    evidence=suspect.evidence,
                    site=suspect.site,
                )
