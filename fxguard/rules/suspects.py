"""The kernels behind a study's failures, for the rules that split kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from . import Evidence, Failure, Kernel, Kind, Probes, Site, SizeSet, Study, tree, union
from .rows import Rows


@dataclass
class Suspect:
    site: Site
    kernel: Kernel
    probes: Probes
    failures: list[Failure]

    @property
    def sizes(self) -> SizeSet:
        return union(failure.sizes for failure in self.failures)

    @property
    def evidence(self) -> Evidence:
        """A kernel that is probed alone has failed for real, whatever kind of run met it."""
        return Evidence.REPRODUCED if self.probes.reproduced else Evidence.PREDICTED


def rows_of(kernel: Kernel | None) -> Rows | None:
    """None unless the kernel's rows are independent, and it takes and returns plain tensors."""
    if kernel is None or not kernel.axes or any(len(path) != 2 for path in (*kernel.axes, *kernel.counts)):
        return None
    if any(len(path) > 1 or type(path[0]) is not int for path in kernel.result_axes if path) or not kernel.independent:
        return None
    results = tuple(kernel.result_axes.get(path, 0) for path, _ in tree.leaves(kernel.result))
    axes = {path[1]: kernel.axes[path] for path in sorted(kernel.axes, key=kernel.multiples.__getitem__)}
    multiples = {path[1]: kernel.multiples[path] for path in kernel.axes}
    return Rows(axes, results, tuple(path[1] for path in kernel.counts), multiples)


def suspects(study: Study) -> Iterator[Suspect]:
    by_site: dict[Site, list[Failure]] = {}
    for failure in study.failures:
        if not any(value.is_empty for value in failure.operands):
            by_site.setdefault(failure.site, []).append(failure)
    for site, failures in by_site.items():
        call = failures[0].call
        kernel = study.kernel(call) if call else None
        if kernel is None and failures[0].kind is Kind.RAISES and site.steps and (call is None or not call.is_kernel):
            # A plain function can be a kernel too: an extension that is called directly, or the code that raised.
            site = site if call is None and failures[0].run.trace.extension and site.repairable else site.caller
            module = study.module(site.module)
            stateless = not any(True for _ in module.buffers()) and not any(True for _ in module.children())
            kernel = study.kernel_at(site) if call is None and (site.steps or stateless) else None
            if kernel is not None and not kernel.independent:
                continue
        if kernel is not None and kernel.axes:
            most = max((v.shape[0] for v in failures[0].operands if v.rank and failures[0].run.real), default=0)
            first = min(failure.sizes.first for failure in failures)
            size = study.grid.point(first)["batch"] if study.grid else first
            rows = max(most, 3 * kernel.rows, size * kernel.rows)
            yield Suspect(site, kernel, study.probe(kernel, rows), failures)
