"""Dry runs of scripts that use the machine's real GPU."""

import json
import os
import subprocess
import sys

import pytest

from dry_runs import LONG, dry_run, line_of, on_ranks, only_error, repaired_run, write
from fxguard.confine import landlock

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.usefixtures("project")]

#: A GPU machine in a sandbox may have no Landlock, and these scripts write only in their own folder.
UNGUARDED = {"may_be_unconfined": not landlock.version()}
NET = """
    model = nn.Sequential(nn.Conv2d(3, 8, 4), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 5)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    images, labels = torch.randn(ROWS, 3, 4, 4), torch.randint(5, (ROWS,))
"""
PLAIN = """
    for epoch in range(3):
        for x, y in DataLoader(TensorDataset(images, labels), 8):
            optimizer.zero_grad()
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()  # step
            optimizer.step()
"""
SCALED = """
    scaler = torch.amp.GradScaler("cuda")
    for epoch in range(3):
        for x, y in DataLoader(TensorDataset(images, labels), 8, shuffle=True, pin_memory=True, num_workers=2):
            with torch.autocast("cuda"):
                loss = F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    model.load_state_dict(torch.load("last.pt", map_location="cpu")["model"])
"""
HEALTHY = {
    "plain": ({}, PLAIN),
    "a scaler": ({}, SCALED),
    "a scaler and a fused optimizer": ({"fused": True}, SCALED),
    "counters on the GPU": ({"capturable": True}, PLAIN),
    "bf16, channels last and a compiled model": (
        {},
        """
        fast = torch.compile(model.to(memory_format=torch.channels_last))
        for x, y in DataLoader(TensorDataset(images.cuda(), labels.cuda()), 8):
            with torch.autocast("cuda", torch.bfloat16):
                F.cross_entropy(fast(x.to(memory_format=torch.channels_last)), y).backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "a side stream": (
        {},
        """
        side = torch.cuda.Stream()
        for x, y in DataLoader(TensorDataset(images, labels), 8, pin_memory=True):
            with torch.cuda.stream(side):
                x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            F.cross_entropy(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "a recurrent model": (
        {},
        """
        rnn, state = nn.LSTM(4, 4, 2, dropout=0.1).cuda(), None
        for x in torch.randn(50, 6, 8, 4, device="cuda"):
            out, state = rnn(x, state and tuple(each.detach() for each in state))
            out.mean().backward()
        """,
    ),
    "DataParallel": ({}, "model = nn.DataParallel(model, [0, 0])\n", PLAIN),
    "checkpointing": (
        {},
        """
        from torch.utils.checkpoint import checkpoint
        for x in DataLoader(images, 8):
            checkpoint(model, x.cuda(), use_reentrant=False).mean().backward()
        """,
    ),
    "a CUDA graph": (
        {},
        """
        graphed = torch.cuda.make_graphed_callables(model, (images[:8].cuda(),))
        for x in DataLoader(images, 8):
            graphed(x.cuda()).mean().backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
}


def net(rows=400, **options):
    return NET.replace("OPTIONS", repr(options)).replace("ROWS", str(rows))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_is_computed_on_the_gpu_and_replayed(name):
    options, *parts = HEALTHY[name]
    report = dry_run(net(**options), *parts, **UNGUARDED)
    assert report.ok and not report.findings and not report.notes[1:], (str(report), report.log)
    assert report.devices == ("cuda",) and report.steps_replayed, report.scope


@pytest.mark.parametrize("loop", [PLAIN, SCALED], ids=["plain", "scaled"])
def test_a_last_batch_of_one_is_found_and_repaired(loop):
    report = dry_run(net(rows=401), loop, **UNGUARDED)
    assert (only_error(report).rule, report.finished, report.devices) == ("batch-norm", True, ("cuda",)), report.log


def test_the_real_job_gets_the_repair():
    write(net(rows=401), PLAIN)
    report, outcome, _ = repaired_run(**UNGUARDED)
    assert only_error(report).rule == "batch-norm" and outcome is None


ASSERTING = {
    "a label": (net(), "labels[333] = 5\n", PLAIN),
    "an id": (
        """
        class Tagger(nn.Embedding):
            def forward(self, ids):
                return super().forward(ids).mean(1)  # step

        model, ids = Tagger(50, 4).cuda(), torch.randint(50, (400, 6))
        ids[333, 2] = 50
        for batch in DataLoader(ids, 8):
            scores = model(batch.cuda())
            scores.mean().backward()
        """,
    ),
    "an index in the loop": (
        net(),
        """
        weights = torch.ones(45, device="cuda")
        for step, x in enumerate(DataLoader(images, 8)):
            weight = weights[torch.tensor([step], device="cuda")]  # step
            (model(x.cuda()).mean() * weight).backward()
        """,
    ),
}


@pytest.mark.parametrize("name", ASSERTING)
def test_an_assert_on_the_device_is_reported_at_its_own_line(name):
    report = dry_run(*ASSERTING[name], budgets=LONG, **UNGUARDED)
    (error,) = report.errors
    assert error.location.line == line_of("step"), str(report)


def test_a_tensor_that_was_left_on_the_cpu():
    evaluates = "model.eval()\nfor x in DataLoader(images, 8):\n    model(x)  # left\n"
    (error,) = dry_run(net(), PLAIN, evaluates, **UNGUARDED).errors
    assert error.location.line == line_of("left") and "should be the same" in error.error


def test_a_kernels_limit_is_met_for_real():
    script = """
        class Attends(nn.Linear):
            def forward(self, x):
                return F.scaled_dot_product_attention(*[super().forward(x)] * 3, dropout_p=0.1)

        Attends(8, 8).cuda()(torch.randn(70_000, 1, 2, 8, device="cuda")).mean().backward()
    """
    report = dry_run(script, **UNGUARDED)
    assert [finding.rule for finding in report.findings] == ["cuda-limit"] and report.finished, str(report)


def test_a_nan_under_autocast_is_traced():
    script = """
        for step, x in enumerate(DataLoader(images, 8)):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x.cuda()).mean() + torch.tensor(40.5 - step, device="cuda").log()  # nan
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    """
    (error,) = dry_run(net(), script, **UNGUARDED).errors
    assert error.location.line == line_of("nan")


@pytest.mark.parametrize(("ranks", "device"), [(1, "cuda"), (2, "cpu")])
def test_only_a_job_of_one_rank_stays_on_the_gpu(ranks, device):
    wraps = "model = DDP(model, device_ids=[0])\n"
    report = dry_run(on_ranks(net(), wraps, PLAIN, ranks=ranks, backend="nccl"), **UNGUARDED)
    assert report.ok and report.devices == (device,) and report.steps_replayed, (str(report), report.log)


def test_the_command_itself():
    write(net(rows=401), SCALED)
    flags = ["--unconfined"] * UNGUARDED["may_be_unconfined"]
    done = subprocess.run(
        [sys.executable, "-m", "fxguard", "dry-run", *flags, "--format", "json", "train.py"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    report = json.loads(done.stdout)
    assert [finding["rule"] for finding in report["findings"]] == ["batch-norm"], done.stderr
    assert report["finished"] and report["devices"] == ["cuda"] and os.listdir() == ["train.py"]
