"""A script that names CUDA runs on the CPU, and what only a GPU could show is undecided."""

import pytest
import torch

from dry_runs import LONG, NET, dry_run, line_of, on_ranks, only_error

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")]

ON_THE_CPU = "What the script asks of CUDA ran on the CPU"
TRAINS = "for x in DataLoader(torch.randn(400, 4), 8):\n    update(model(x).mean())\n"
WAYS = {
    "moves": """
        device = torch.device("cuda", 1)
        model.to(device).cuda(0).to(1).to(device="cuda:3", dtype=torch.float32)
        x = torch.ones(2, device=device).to("cuda", non_blocking=True).pin_memory().type("torch.cuda.FloatTensor")
        x += torch.cuda.FloatTensor([1, 2]) + torch.tensor([1.0], device=0) + torch.empty(2, pin_memory=True).zero_()
        noise = torch.randn(2, generator=torch.Generator(device="cuda").manual_seed(0), device="cuda")
        assert isinstance(torch.default_generator, torch.Generator) and str(device) == "cuda:1"
    """,
    "a default device": """
        with torch.device("cuda"):
            torch.ones(1)
        torch.set_default_device("cuda")
        assert torch.ones(2).sum() == 2
    """,
    "housekeeping": """
        torch.cuda.set_device(2)
        start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(), torch.cuda.Stream()
        with torch.cuda.device(0), torch.cuda.stream(side):
            start.record(), end.record(), torch.ones(1).record_stream(side)
        torch.cuda.current_stream().wait_stream(side), torch.cuda.synchronize(), torch.cuda.reset_peak_memory_stats()
        print(1 / start.elapsed_time(end), torch.cuda.get_device_name(0), torch.cuda.max_memory_allocated())
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        assert torch.cuda.current_device() == 2 and torch.cuda.get_device_properties(0).total_memory
    """,
    "checkpoints": """
        torch.save(model.state_dict(), "a.pt")
        model.load_state_dict(torch.load("a.pt", map_location="cuda:1"))
        model.load_state_dict(torch.load("a.pt", map_location=lambda storage, place: storage.cuda(0)))
        model.load_state_dict(torch.load("a.pt", map_location=torch.device("cuda")))
    """,
    "statistics and states": """
        model.cuda()
        share = torch.cuda.max_memory_allocated() / torch.cuda.max_memory_reserved()
        print(torch.cuda.memory_stats()["allocated_bytes.all.peak"], torch.amp.GradScaler("cuda").state_dict()["scale"])
        print(torch.cuda.get_rng_state_all()[0], torch.cuda.default_generators[0].initial_seed())
        with torch.random.fork_rng(devices=[0]):
            torch.cuda.nvtx.range("part")(torch.ones)(1, device=f"cuda:{model[0].weight.get_device()}")
    """,
    "a thread": """
        from concurrent.futures import ThreadPoolExecutor
        model.cuda()
        assert ThreadPoolExecutor().submit(lambda: torch.ones(2).cuda().sum()).result() == 2
    """,
    "the forward": """
        model.cuda().register_forward_hook(lambda module, inputs, output: output + torch.ones(1, device="cuda"))
    """,
    "an assertion": "assert torch.cuda.is_available(), 'no device'\nmodel.cuda()\n",
    "an exit": "if torch.cuda.device_count() < 2:\n    sys.exit(1)\nmodel.cuda()\n",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_script_that_names_cuda_runs(way):
    report = dry_run(NET, WAYS[way], TRAINS)
    assert report.ok and report.steps_replayed and ON_THE_CPU in report.scope, (report.verdict, report.log)


def test_a_script_that_picks_its_device_is_left_to():
    picks = "assert torch.device('cuda' if torch.cuda.is_available() else 'cpu').type == 'cpu'\n"
    report = dry_run(NET, picks, TRAINS)
    assert report.ok and "CUDA" not in report.scope and "GPU" not in report.scope


def test_cudas_limits_are_predicted_only_for_a_script_that_names_it():
    script = """
        class Attends(nn.Linear):
            def forward(self, x):
                return F.scaled_dot_product_attention(*[super().forward(x)] * 3, dropout_p=0.1)

        Attends(8, 8){}(torch.randn(70_000, 1, 2, 8)).mean().backward()
    """
    assert [finding.rule for finding in dry_run(script.format(".cuda()")).findings] == ["cuda-limit"]
    assert not dry_run(script.format("")).findings


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("torch.cudnn_grid_sampler(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 2))", "aten::cudnn_grid_sampler"),
        ("torch._assert(False, 'x must be a CUDA tensor')", "torch._assert"),
        ("assert x.is_cuda", "a real GPU might not"),
        ("torch.cuda.CUDAGraph().capture_begin()", "a real GPU might not"),
    ],
)
def test_what_needs_a_real_gpu_is_undecided(line, name):
    report = dry_run(NET, "model.cuda()\n", TRAINS, f"{line}\n")
    assert name in report.undecided and not report.errors, report.verdict


def test_an_error_on_a_line_that_names_cuda_is_the_scripts():
    error = only_error(
        dry_run(NET, TRAINS, "torch.ones(3).cuda().view(2, -1)  # fails\n", "open('/gpu/best.pt')\n", budgets=LONG)
    )
    assert error.location.line == line_of("fails")


def test_cuda_in_a_forked_worker_fails_as_it_would():
    loads = "list(DataLoader([1.0], num_workers=1, collate_fn=lambda rows: torch.tensor(rows).cuda()))\n"
    (error,) = dry_run(NET, "model.cuda()\n", loads).errors
    assert "loader's worker" in error.error


def test_a_script_that_counts_its_gpus_is_told_how_many():
    ranks = """
        torch.cuda.set_device(rank)
        model = DDP(nn.Linear(4, 1).cuda(rank), device_ids=[rank], output_device=rank)
        loss = model(torch.ones(2, 4, device=rank)).mean()
        loss.backward()
        dist.barrier(device_ids=[rank])
        assert dist.get_backend() == "nccl"
        stacked, uneven = torch.zeros(size, 2), [torch.zeros(each + 1) for each in range(size)]
        dist.all_gather_into_tensor(stacked, torch.ones(2))
        dist.all_gather(uneven, torch.full((rank + 1,), rank + 1.0))
        assert stacked.sum() == 6 and torch.cat(uneven).tolist() == [1, 2, 2, 3, 3, 3]
    """
    script = on_ranks(ranks, ranks="torch.cuda.device_count()", backend="nccl")
    assert "--gpus tells it" in dry_run(script).undecided
    report = dry_run(gpus=3)
    assert report.ok and len(report.ranks) == 3 and ON_THE_CPU in report.scope, (report.verdict, report.log)


def test_data_parallel_cuts_its_batches_for_the_gpus():
    script = """
        model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).cuda()
        for x in DataLoader(torch.randn(87, 4), 16):
            model(x.cuda()).mean().backward()
    """
    assert "told of no GPU" in dry_run(script).scope
    report = dry_run(gpus=4)
    assert (only_error(report).rule, report.finished) == ("batch-norm", True)
