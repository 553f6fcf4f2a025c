"""What a dry run calls a loader and a bad sample, and when it advises `drop_last`."""

import pytest

from dry_runs import NET, dry_run

pytestmark = pytest.mark.slow

PHOTOS = """
    class Photos(Dataset):
        files = [f"photos/{{number}}.jpg" for number in range(40)]

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {}

    classifier = nn.Linear(4, 2)
    for x, y in DataLoader(Photos(), 8, shuffle=True):
        F.cross_entropy(classifier(x), y).backward()
"""


@pytest.mark.parametrize(
    "sample",
    ["torch.ones(4), 1 // (index != 29)", "torch.ones(4 + (index == 29)), 0", "torch.ones(4), 2 if index == 29 else 1"],
)
def test_a_bad_sample_is_named_by_its_file(sample):
    (error,) = dry_run(PHOTOS.format(sample)).errors
    assert (error.sample, error.sample_files) == (29, ("photos/29.jpg",))


@pytest.mark.parametrize(
    ("loader", "use", "is_advised"),
    [
        ("DataLoader(data, 8)", "norm(x).sum().backward()", True),
        ("DataLoader(data, 1, drop_last=True)", "norm(x).sum().backward()", False),
        ("DataLoader(data, 8)", "norm(x)", False),
        ("DataLoader(data, batch_sampler=[[0, 1], [2]])", "norm(x).sum().backward()", False),
    ],
)
def test_drop_last_is_advised_only_for_the_short_batch_of_a_training_pass(loader, use, is_advised):
    (error,) = dry_run(
        f"""
        norm, data = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(17, 4)
        loader = {loader}
        for x in loader:
            {use}
        """
    ).errors
    assert error.code == "FXG101" and ("give loader drop_last=True" in error.suggestion) == is_advised


def test_loaders_have_the_names_that_the_script_gives_them():
    report = dry_run(
        NET,
        """
        def make(count):
            return DataLoader(torch.randn(count, 4), 4)

        def val_dataloader():
            return make(9)

        loaders = {"train": make(8)}
        for loader in loaders.values():
            [model(x) for x in loader]
        [model(x) for x in val_dataloader()]
        [model(x) for x in make(10)]
        [model(x) for x in make(11)]
        """,
    )
    names = [feed.name.partition(" from train.py:")[0] for feed in report.feeds]
    assert names == ["loaders['train']", "val_dataloader", "the loader", "the second loader"]
