"""Replay keeps a healthy script healthy, and skips what is not new."""

from dataclasses import replace

import pytest
import torch

from dry_runs import LONG, dry_run, real_run

pytestmark = pytest.mark.slow
#: With one attempt, a failure that replay has caused cannot be made good by a second.
ONCE = replace(LONG, attempts=1)
NET = """
    model = nn.Sequential(nn.Linear(4, 200), nn.BatchNorm1d(200), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(160, 4), torch.arange(160) % 3), 8, shuffle=True)
"""
HEALTHY = {
    "counters advance": """
        swa = torch.optim.swa_utils.AveragedModel(model)
        for x, y in loader:
            optimizer.zero_grad(set_to_none=False)
            F.cross_entropy(model(x), y).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 1) > 0 and model[0].weight.grad.norm() > 0
            optimizer.step()
            swa.update_parameters(model)
        counts = optimizer.state[model[0].weight]["step"], model[1].num_batches_tracked, swa.n_averaged
        assert counts == (20, 20, 20), counts
    """,
    "an optimizer of the user's counts its steps": """
        class Counting(torch.optim.SGD):
            steps = 0

            def step(self, closure=None):
                self.steps = self.steps + 1
                return super().step(closure)

        optimizer = Counting(model.parameters(), 0.1)
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        assert optimizer.steps == 20
    """,
    "a closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        for x, y in loader:
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                return loss
            assert optimizer.step(closure).isfinite()
    """,
    "gradients of inputs and of weights": """
        for x, y in loader:
            loss = F.cross_entropy(model(x.requires_grad_()), y)
            slope, *others = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
            assert [each.shape for each in others] == [each.shape for each in model.parameters()]
            (loss + slope.view(8, -1).norm(dim=1).mean()).backward()
            assert x.grad.sign().shape == x.shape
    """,
    "results and batches that are written to": """
        wide = nn.Sequential(nn.Linear(4, 3000), nn.Sigmoid())
        for epoch in range(3):
            for x, y in loader:
                with torch.no_grad():
                    scores = wide(x)
                    assert 0 <= scores.min() and scores.max() <= 1 and y.max() < 3
                    scores[0] = 5
                    y += 3
    """,
    "results in inference mode": """
        wide = nn.Linear(4, 3000)
        with torch.inference_mode():
            assert torch.cat([wide(x).relu_() for x, y in loader]).shape == (160, 3000)
    """,
    "a hook that comes later": """
        seen = []
        for step, (x, y) in enumerate(loader):
            if step == 10:
                model[2].register_forward_hook(lambda *call: seen.append(call[2]))
            model(x).sum().backward()
        assert len(seen) == 10
    """,
    "a hook on a weight": """
        seen = []
        model[4].bias.register_hook(seen.append)
        for x, y in loader:
            model(x).sum().backward()
        assert len(seen) == 20
    """,
    "a model that passes ids on": """
        class Tagging(nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, x, ids):
                return {"scores": self.model(x), "ids": ids + 0}

        tagging = Tagging()
        ids = [tagging(torch.randn(8, 4), torch.full((8,), step % 2))["ids"] for step in range(20)]
        assert torch.cat(ids).sum() == 80
    """,
    "a shape that follows the data": """
        class Selecting(nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, x, y):
                return self.model(x)[y > 0]

        selecting = Selecting()
        for x, y in loader:
            assert len(selecting(x, y)) == (y > 0).sum()
    """,
    "a distribution as the result": """
        class Policy(nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, x):
                return torch.distributions.Categorical(logits=self.model(x))

        policy = Policy()
        for x, y in loader:
            policy(x).log_prob(y).sum().backward()
    """,
    "activation checkpoints": """
        from torch.utils.checkpoint import checkpoint
        for x, y in loader:
            checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False).sum().backward()
    """,
    "swapped weights and transforms": """
        for step, (x, y) in enumerate(loader):
            model(x).sum().backward()
            if step % 9 == 8:
                own = {name: weight * 1 for name, weight in model.named_parameters()}
                torch.autograd.grad(torch.func.functional_call(model, own, x).sum(), list(own.values()))
                assert torch.vmap(model[0])(x).shape == (8, 200)
    """,
    "pruning on the way": """
        from torch.nn.utils import prune
        for step, (x, y) in enumerate(loader):
            if step == 1:
                prune.l1_unstructured(model[0], "weight", 0.5)
            optimizer.zero_grad()
            model(x).sum().backward()
            assert all(weight.grad is not None for weight in model.parameters())
    """,
    "a compiled model keeps its keys": """
        compiled = torch.compile(model, backend="eager")
        for x, y in loader:
            with torch.autocast("cpu"):
                assert compiled(x).dtype == torch.bfloat16
        assert all(key.startswith("_orig_mod.") for key in compiled.state_dict())
    """,
    "real ids in each validation": """
        held_out = DataLoader(TensorDataset(torch.arange(100), torch.randn(100, 4), torch.randn(100, 999)), 8)
        for epoch in range(5):
            ids = [ids for ids, x, _ in held_out if model.eval()(x) is not None]
            assert torch.cat(ids).tolist() == list(range(100))
    """,
    "data that the script changes": """
        class Images(Dataset):
            side = 4
            __len__ = lambda self: 80
            __getitem__ = lambda self, index: torch.ones(self.side, 4)

        images = DataLoader(Images(), 8)
        for side in (4, 4, 4, 6, 6):
            images.dataset.side = side
            for x in images:
                assert x.shape == (8, side, 4)
                model[0](x).sum().backward()
    """,
    "a stream keeps its length": """
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(torch.randn(83, 4))

        stream = DataLoader(Stream(), 8)
        for epoch in range(4):
            assert [len(x) for x in stream if model(x).sum().backward() is None] == [8] * 10 + [3]
    """,
    "an endless sampler, and workers that are left": """
        import itertools, multiprocessing
        endless = DataLoader(torch.randn(50, 4), 8, sampler=itertools.cycle(range(50)), num_workers=1)
        for epoch in range(3):
            for step, x in zip(range(30), endless):
                model(x).sum().backward()
            assert not multiprocessing.active_children()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_is_replayed_to_its_end(name):
    report = dry_run(NET, HEALTHY[name], budgets=ONCE)
    assert report.ok, (report.undecided, report.findings, report.log)
    assert report.steps_replayed > 3 and real_run() is None


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_is_real_and_a_traced_module_is_replayed():
    report = dry_run(NET, """
        for x, y in loader:
            model.eval()(x)
        torch.jit.trace(model, x).save("model.pt")
        teacher, other = torch.jit.load("model.pt"), torch.randn(8, 4)
        assert torch.allclose(teacher(other), model.forward(other), atol=1e-5)
        for x, y in loader:
            teacher(x).sum().backward()
    """, budgets=ONCE)  # fmt: skip
    assert report.ok and report.steps_replayed > 30


COUNTING = """
    from torch.profiler import profile
    model = nn.Sequential(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 5000))
    average, optimizer = [p.detach().clone() for p in model.parameters()], torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu")

    def step():
        scaler.scale(F.cross_entropy(model(torch.ones(8, 200)), torch.arange(8))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=False)
        for mean, weight in zip(average, model.parameters()):
            mean.mul_(0.9).add_(weight.data * 0.1)

    for _ in range(5):
        step()
    with profile(record_shapes=True) as calls:
        step()
    sizes = [(torch.Size(shape).numel(), e.name) for e in calls.events() for shape in e.input_shapes if shape]
    print("HEAVY", {name for size, name in sizes if size >= 40_000 and name.startswith("aten")} - {"aten::detach"})
"""


def test_a_replayed_step_does_no_arithmetic_on_weights_or_logits():
    assert "HEAVY set()" in dry_run(COUNTING, budgets=ONCE).log


def test_a_sleep_is_skipped():
    report = dry_run(NET, "from time import sleep\nfor x, y in loader:\n    model(x)\n    sleep(3600)\n", budgets=ONCE)
    assert report.ok and report.steps == 20


SAVING = {
    "state": ("torch.save({'model': model.state_dict(), 'epoch': epoch}, name)", "torch.load(name)['model']"),
    "whole": ("torch.save(model, name)", "torch.load(name, weights_only=False).state_dict()"),
    "safetensors": ("st.save_file(model.state_dict(), name)", "st.load_file(name)"),
}


@pytest.mark.parametrize("form", [*list(SAVING)[:2], pytest.param("safetensors", marks=pytest.mark.libraries)])
def test_later_checkpoints_take_no_space_and_load_with_their_weights(form):
    report = dry_run(f"""
        {"import safetensors.torch as st" * (form == "safetensors")}
        model, files = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600)), {{}}
        for epoch in range(12):
            for step in range(5):
                model(torch.randn(8, 600)).sum().backward()
            name = f"{{epoch}}.pt"
            {SAVING[form][0]}
            files[os.stat(name).st_ino] = os.path.getsize(name)
        assert sum(files.values()) < 4 * model[0].weight.nbytes, files
        loaded = {SAVING[form][1]}
        assert torch.equal(loaded["0.weight"], model[0].weight) and loaded["0.weight"].is_contiguous()
    """, budgets=ONCE)  # fmt: skip
    assert report.ok, (report.undecided, report.findings)


def test_the_light_checkpoints_of_two_lines_keep_their_own_values():
    report = dry_run("""
        model, squares = nn.Linear(600, 600), torch.rand(600, 600)
        for step in range(12):
            model(torch.randn(8, 600)).sum().backward()
            torch.save(squares, "squares.pt")
            torch.save(model.weight.data, "weight.pt")
        assert os.path.getsize("squares.pt") < 100_000 and torch.equal(torch.load("squares.pt"), squares)
    """, budgets=ONCE)  # fmt: skip
    assert report.ok


def test_the_scope_says_what_was_read_and_what_never_ran():
    report = dry_run(NET, """
        class Images(Dataset):
            def __len__(self):
                return 1000

            def __getitem__(self, index):
                return torch.ones(4)

            def show(self):
                pass

        images = DataLoader(Images(), 10, num_workers=1)
        for x in images:
            model(x).sum().backward()
    """, budgets=replace(ONCE, read_bytes=2**20, read_whole_bytes=2**20))  # fmt: skip
    (feed,) = report.feeds
    assert report.ok and (feed.name, feed.steps, feed.samples) == ("images", 100, 1000) and feed.samples_read < 200
    assert f"Read {feed.samples_read} of the 1,000 samples of images" in report.scope and "a part of" in report.verdict
    assert [function.name for function in report.never_ran] == ["Images.show"]


def test_batches_of_ever_new_shapes_are_run_only_at_their_extremes():
    report = dry_run("""
        lengths = (torch.randperm(90) + 5).tolist() + [101]
        model, places = nn.Linear(4, 4), torch.zeros(100, 4)
        for x in DataLoader([torch.ones(length, 4) for length in lengths]):
            (model(x) + places[: x.shape[1]]).sum().backward()
    """, budgets=replace(LONG, shapes_work=0))  # fmt: skip
    assert [error.step for error in report.errors] == [90] and report.steps_computed < 30
    assert "had shapes of their own, and were not run" in report.scope


def test_the_same_script_gives_the_same_report():
    script = NET, "for epoch in range(3):\n    for x, y in loader:\n        model(x[y > 0]).sum().backward()\n"
    assert dry_run(*script).to_json() == dry_run(*script).to_json()


@pytest.mark.parametrize(("anew", "samples"), [("data", 40), ("Caching()", 160)])
def test_a_data_set_that_is_read_again_counts_once(anew, samples):
    report = dry_run(f"""
        class Caching(Dataset):
            def __init__(self):
                self.cache = {{}}

            def __len__(self):
                return 40

            def __getitem__(self, index):
                return self.cache.setdefault(index, torch.randn(4))

        data, model = Caching(), nn.Linear(4, 1)
        for epoch in range(4):
            for x in DataLoader({anew}, 8):
                model(x).sum().backward()
    """)  # fmt: skip
    assert [(feed.samples, feed.samples_read) for feed in report.feeds] == [(samples, samples)]
