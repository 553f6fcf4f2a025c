"""Every budget that decides how much is run. None is in seconds, so a busy machine gives the same report."""

from __future__ import annotations

from dataclasses import dataclass

from .shortcuts import Shortcut

KIB = 2**10
MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Policy:
    """A cost is counted in recorded calls. One CPU core does about 10,000 of them in a second."""

    shortcuts: frozenset[Shortcut] = frozenset(Shortcut)  # those that may be taken

    # What a run costs.
    cost_of_a_run: int = 25  # copying the model, and putting torch's settings back
    bytes_per_call: int = 2**15  # making or reading this many bytes takes as long as recording one call
    backward_factor: int = 2  # on calls and bytes alike
    fake_call_factor: int = 40  # fake tensors need no memory, but work out each shape in Python

    # Memory for the activations of a real run. The example's size, and 2, are run whatever they need.
    optional_bytes: int = 64 * MIB  # a run that only confirms what shapes have proven
    optional_size: int = 1025
    #: Where only real runs can tell: (bytes, size) pairs. Usual batch sizes are worth more memory than rare ones.
    probe_limits: tuple[tuple[int, int], ...] = ((4 * GIB, 257), (256 * MIB, 4097))
    few_sizes: int = 8  # no pattern can be drawn from so few, so each is run
    few_sizes_bytes: int = 4 * GIB  # at any size, since the caller asked for just those
    few_sizes_cost: int = 300_000  # for all of them, where shapes can speak for the rest

    # `time_limit`. The clock lets this much pass, so that a small model's proof does not depend on it.
    trifling_cost: int = 100  # of a real run
    calls_before_clock: int = 64  # at the start of any run

    # The example's own runs.
    skipped_backward_bytes: int = 64 * MIB  # above this, a backward of well-behaved ops is left to the run at batch 1
    #: Tried in turn in a mode that rejects the example, to tell a fault at some sizes from a mode that cannot run.
    other_sizes: tuple[int, ...] = (2, 4, 1, 8, 3, 5, 6, 7, 9, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256)
    other_sizes_cost: int = 100_000
    small_batch: int = 4  # up to this a size is doubled to get a second one, and above it halved
    kept_mask_elements: int = 2**20  # the values of a mask say what a selection picked; larger ones are not kept
    sampled_kernel_calls: int = 64  # at one site; a loop's later calls repeat the earlier ones
    digest_values: int = 4096  # of each output, to tell whether two runs returned the same

    # Symbolic runs. Past any of these, size-by-size runs are quicker.
    most_classes: int = 16
    classes_always_tried: int = 3  # also the most that hold one size alone, and the most that differ in length
    classes_cost: int = 400_000  # for all of them

    # Real runs beside the proof, for faults that show in values alone.
    spot_sizes: tuple[int, ...] = (2, 3, 4, 5, 6, 7, 8, 9, 16, 17)
    spot_cost: int = 1200  # for all of them
    largest_size_cost: int = 20_000  # sums that overflow show at the largest size first

    # The calls that can fail on their values, replayed without the rest of the model.
    replay_cost: int = 4000  # for one size
    replay_every_size_cost: int = 10_000  # for lookups, where a replay may be a proof

    # Size-by-size runs of the model.
    shown_at: int = 65  # code works in blocks of up to 64 rows, so a pattern must be seen past that to be extended
    shown_at_for_lists: int = 3  # a model that takes a list handles one sample at a time, and meets no large batch
    probe_cost: int = 40_000  # past that size, stop climbing at a run that costs this
    probe_cost_for_lists: int = 10_000  # a larger batch has less to show there
    every_size_cost: int = 100_000  # run every size if all of them together cost no more
    most_probes: int = 4096
    most_hints: int = 6  # numbers in the model that may be the size of its groups, each probed with the next size
    kept_calls: int = 100_000  # past this, a run that works is kept without its calls
    kept_up_to: int = 16  # unless it is this small, since most faults show at small sizes

    # Fitting a pattern to probes.
    climb_cost: int = 150_000  # of all probes so far, after which the climb goes no further than it must
    cheap_share: float = 0.1  # of the limit on one probe; below it, the less likely sizes are probed too
    shortest_climb: int = 8  # where memory ends the climb, a pattern seen this far is still extended
    most_fits: int = 6  # each failed prediction adds probes, and the pattern is fitted again
    exact_boundaries: int = 3  # found by bisection before a cycle is looked for
    most_boundaries: int = 8  # with more, and no cycle, the failures follow no pattern
    short_periods: int = 16  # every period up to this is tried; a longer one must show among the probes
    fresh_probes: int = 3  # in the gaps, to test a pattern
    runs_in_a_linear_fit: int = 5  # the largest, which a length must agree with to be given a formula
    runs_in_a_staircase: int = 8  # there are many such formulas, so one needs more runs to rule chance out

    # Other axes.
    most_grid_classes: int = 24  # each axis has its own small cases, so a grid has more classes than the batch alone
    most_pinned_classes: int = 3  # that work at one length alone, as in a loop over time
    formula_work: int = 250  # divisions in the lengths that torch's fake kernels get; past this, sympy takes minutes
    formula_work_in_all: int = 500  # past this, the classes that are left are quicker to probe
    spots_on_an_axis: int = 4  # the smallest sizes of a region, which run for real if that is cheap
    most_batch_classes: int = 4  # batch sizes at which the other axes are searched
    replay_every_point_cost: int = 4000  # for one class
    most_loader_axes: int = 3

    # A kernel that is probed alone.
    kernel_probe_cost: int = 2500
    kernel_every_size_cost: int = 25_000
    unrecorded_calls: int = 6  # so many of a kernel's own calls take as long as a recorded one
    compiled_factor: int = 4  # the work inside compiled code cannot be counted
    largest_step: int = 1024  # a whole-number argument up to this may be the kernel's step
    largest_awaited_step: int = 512  # a pattern must be seen past such an argument, up to this
    steps_shown: int = 3  # a step and a limit look alike until the next multiples
    kernel_needed_bytes: int = GIB  # for the arguments, to get that far
    kernel_optional_bytes: int = 128 * MIB  # to go further; past it, Python kernels run on fake tensors

    # Other data at one size.
    varied_rows_bytes: int = 16 * MIB  # a larger model's rows are varied only if it is seen to read its data
    kinds_of_row: int = 5  # each is put alone among each other, so the runs grow as the square
    varied_rows_cost: int = 80_000
    rule_cases: int = 64  # for each list of cases that a rule asks for
    rule_cases_cost: int = 50_000
    draws_looked_at: int = 64  # reads of data that are searched for a random number
    draw_depth: int = 4  # calls between a draw and the branch that it steers
    most_seeds: int = 32
    quiet_seeds: int = 6  # in a row with no new path, which ends the search
    quiet_seeds_if_costly: int = 2
    seed_cost: int = 5000  # for the runs of one seed; above it they are costly
    coin_cost: int = 200_000  # for all seeds, while a test of a random number has gone only one way
    extreme_seeds_cost: int = 40_000  # for the seeds that make the first draws highest and lowest

    # Reading a loader.
    sampled_epochs: int = 32  # of a batch sampler, whose sizes may be random
    sampled_indices: int = 1_000_000  # in all of them
    read_bytes: float = 2 * GIB  # the default of the option `read`
    least_sample_bytes: int = 16 * KIB  # what a smaller sample counts as, since measuring it takes as long
    least_row_bytes: int = 2 * KIB  # the same for a row of a table, which is measured in blocks
    drawn_samples: int = 50_000  # so many are read in a random order, and the rest in their own
    samples_before_blocks: int = 1024  # are measured one by one even in a table, to find the ordinary ones
    reading_time_share: float = 0.25  # of `time_limit`
    pool_samples: int = 256  # ordinary ones, which make the batches of each size
    loader_example_size: int = 8
    sifted_samples: int = 64  # tried one by one for some that work, where the example fails
    hopeless_samples: int = 16  # if so many fail and none works, the fault is not theirs
    most_picks: int = 32  # extreme samples that each get a run; the others share batches
    collate_draws: int = 48  # of a collate function that uses random numbers
    collated_bytes: int = 512 * MIB  # for those, and again for the batches of a loader that does not shuffle
    collated_batches: int = 4096
    own_batches_cost: int = 10_000  # past this, such a batch is run only if its labels are new
    drawn_batches: int = 32  # of each size, where some mix of samples fails
    least_chance: float = 1e-5  # for one batch; a mix that is less likely is no fault
    picks_cost: int = 600_000  # past this, each runs among a few ordinary samples, and not in its own batch

    # State that one step leaves for the next.
    horizon: int = 1_000_000  # steps; a job is followed no further
    classifying_steps: int = 17  # of a model with a counter, since code may branch on every few steps
    classifying_cost: int = 2000  # for those; also for one far step of a model whose steps grow
    simulation_cost: int = 60_000  # for the steps at one size, or of all epochs
    least_simulated_steps: int = 128  # whatever they cost
    laps_shown: int = 3  # a cursor that has come round in so many ways may be inferred to go on doing so
    size_patience: int = 2000  # the cost past which it is, at one size of many
    epoch_patience: int = 20_000  # and in an epoch
    sequence_probe_cost: int = 20_000
    sequence_every_size_cost: int = 150_000
    sequence_rerun_cost: int = 200_000  # of taking every step of a sequence that leaps have found

    # Rules.
    twin_runs: tuple[int, int] = (18, 6)  # the first and last runs, in which the same call is looked up
    sorting_cost: int = 200  # of a run; a model that is no dearer, and may sort its rows, is tried on several pairs
    rules_time_share: float = 0.25  # of `time_limit`, which the sweeps leave to the rules

    # Parity.
    parity_bytes: int = 4 * GIB
    parity_cost: int = 600_000  # for one run
    outlined_bytes: int = 32 * MIB  # of activations; a larger run is compared in outline, if that can vouch for it
    repairs_blamed_singly: int = 8  # of one kind; more are withdrawn together

    # Advice.
    nearby_batch_sizes: int = 64  # on each side of an epoch's, searched for one that needs no repair
    nearby_every_size_cost: int = 25_000  # it is only advice, so less is run than for the verdict
    tries_time_first: bool = True  # a model that fails at most sizes is checked again, with its batch on axis 1
    other_loader_bytes: int = MIB  # read of each other loader of the job, to try a batch size on it
    largest_example: int = 1024  # an example function is tried at the requested sizes up to this
    memory_corrections: int = 8  # of the linear fit to the measured peaks
    memory_loop_size: int = 256  # shows whether the model loops over its rows, and is as far as such a model is run

    def cost(self, calls: float, moved_bytes: int, backward: bool) -> float:
        """Of a run on real tensors."""
        work = calls + moved_bytes / self.bytes_per_call
        return self.cost_of_a_run + work * (self.backward_factor if backward else 1)

    def fake_cost(self, calls: float) -> float:
        return self.cost_of_a_run + calls * self.fake_call_factor

    def second_size(self, size: int) -> int:
        """A size to compare a run with, to see what follows the batch."""
        return 2 * size if size <= self.small_batch else size // 2
