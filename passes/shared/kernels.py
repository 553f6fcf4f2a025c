"""The kernels behind a study's failures, for the rules that split kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fxguard.rules import Failure, Site, Study
from fxguard.sizes import SizeSet, union
from fxguard.sweep.kernel import Kernel
from fxguard.sweep.survey import UNKNOWN


@dataclass
class Suspect:
    site: Site
    kernel: Kernel
    failures: list[Failure]

    @property
    def sizes(self) -> SizeSet:
        return union(failure.sizes for failure in self.failures)

    @property
    def evidence(self) -> str:
        """A kernel that is probed alone has failed for real, whatever kind of run met it."""
        return "reproduced" if any(n <= self.kernel.largest_real for n in self.kernel.errors) else "predicted"


def outcomes(kernel: Kernel) -> dict[int, bool]:
    """Whether the kernel failed, at each row count that was probed and fitted in memory."""
    return {rows: label is not None for rows, label in kernel.pattern.probes.items() if label != UNKNOWN}


def suspects(study: Study) -> Iterator[Suspect]:
    by_site: dict[Site, list[Failure]] = {}
    for failure in study.failures:
        if not any(value.is_empty for value in failure.operands):
            by_site.setdefault(failure.site, []).append(failure)
    for site, failures in by_site.items():
        call = failures[0].call
        kernel = study.kernel(call) if call else None
        if kernel is None and failures[0].kind == "raises" and site.steps and (call is None or not call.is_kernel):
            # A plain function can be a kernel too: an extension that is called directly, or the code that raised.
            site = site if call is None and failures[0].run.extension and site.repairable else site.caller
            module = study.model.get_submodule(site.module)
            stateless = not any(True for _ in module.buffers()) and not any(True for _ in module.children())
            kernel = study.kernel_at(site) if call is None and (site.steps or stateless) else None
            if kernel is not None and not kernel.independent:
                continue
        if kernel is not None and kernel.axes:
            most = max((v.shape[0] for v in failures[0].operands if v.rank and failures[0].run.real), default=0)
            kernel.survey(
                max(most, 3 * kernel.rows, min(f.sizes.first for f in failures) * kernel.rows), study.spare_time()
            )
            yield Suspect(site, kernel, failures)
