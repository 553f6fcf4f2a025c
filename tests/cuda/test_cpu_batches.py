"""A model on the GPU with batches on the CPU gets the verdict that it gets where all is on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import fxguard
from support import Net, caveats, norm_net

X, LABELS = torch.randn(70, 4), torch.randint(2, (70,))


def loader(*columns, size=23, **options):
    return DataLoader(TensorDataset(*columns), size, **options)


def verdict(report):
    return list(report.failing), list(report.undecided), [finding.code for finding in report.findings]


def in_groups(size):
    return Net(lambda m, x: m.fc(x.view(-1, size, 4)).flatten(0, 1))


def wants_even_batches():
    def body(m, x):
        assert len(x) % 2 == 0, "per_device_batch_size must be even on each gpu"
        return m.fc(x)

    return Net(body)


def moves_its_own_input():
    return Net(lambda m, x: m.net(torch.from_numpy(x.numpy() * 2).to(m.fc.weight.device)), net=norm_net())


FAIL_AT_THE_EXAMPLES_SIZE = {
    "sized for its loader": (lambda: in_groups(32), loader(X, LABELS, size=32), {"loss": F.cross_entropy}, [6]),
    "sized for a larger batch than is tried": (
        lambda: in_groups(128), loader(X.repeat(2, 1), LABELS.repeat(2), size=128), {"loss": F.cross_entropy}, [12],
    ),
    "an odd example": (lambda: in_groups(2), X[:3], {"batch": 6}, [1, 3, 5]),
    "an error that names a device": (wants_even_batches, X[:3], {"batch": 6}, [1, 3, 5]),
    "the batch of one": (norm_net, X[:1], {"batch": 8}, [1]),
    "the batch of one, which the model moves": (moves_its_own_input, X[:1], {"batch": 8}, [1]),
    "the batch of one, in the second mode": (lambda: norm_net().eval(), X[:1], {"batch": 8}, [1]),
}  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("name", FAIL_AT_THE_EXAMPLES_SIZE)
def test_a_fault_at_the_examples_size_is_no_device_mismatch(gpu, name):
    build, example, options, failing = FAIL_AT_THE_EXAMPLES_SIZE[name]
    report = fxguard.check(build().to(gpu), example, **options)
    assert list(report.failing) == failing and report.device == str(gpu), report
    assert verdict(report) == verdict(fxguard.check(build(), example, device="cpu", **options))


def test_the_batch_that_crashed_is_compared_on_the_gpu_too(gpu):
    _, report = fxguard.transform(norm_net(), X[:1], batch=4, mode="train")
    assert report.ok and not caveats(report) and {entry.device for entry in report.parity} == {"cpu", "cuda:0"}


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(4))
def test_labels_that_start_at_one(gpu, seed):
    labels = torch.randint(1, 3, (70,), generator=torch.Generator().manual_seed(seed))
    report = fxguard.check(norm_net().to(gpu), loader(X, labels, size=32, shuffle=True), loss=F.cross_entropy)
    assert list(report.failing) == [6, 32] and all("out of bounds" in f.error for f in report.findings), report


def last_state(rnn, tokens, lengths):
    return rnn(pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False))[1][0]


TOKENS, LENGTHS = torch.randn(70, 5, 4), torch.randint(1, 6, (70,))
WITH_LENGTHS = {
    "one beside labels": (lambda m, x, n: m.net(last_state(m.rnn, x, n)), (TOKENS, LENGTHS)),
    "two beside labels": (
        lambda m, x, n, y, k: m.net(last_state(m.rnn, x, n) + last_state(m.rnn, y, k)),
        (TOKENS, LENGTHS, TOKENS, LENGTHS),
    ),
    "one between a speaker and labels": (
        lambda m, speaker, x, n: m.net(last_state(m.rnn, x, n) + m.table(speaker)), (LABELS, TOKENS, LENGTHS),
    ),
}  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("name", WITH_LENGTHS)
def test_lengths_stay_on_the_cpu_while_labels_move(gpu, name):
    body, columns = WITH_LENGTHS[name]
    model = Net(body, rnn=nn.GRU(4, 4, batch_first=True), table=nn.Embedding(2, 4), net=norm_net()).to(gpu)
    batches = loader(*(column[:9] for column in (*columns, LABELS)), size=4)
    report = fxguard.check(model, batches, loss=F.cross_entropy, mode="train")
    assert verdict(report) == ([1], [], ["FXG101"]), report


def test_a_real_mismatch_is_still_named(gpu):
    model = Net(lambda m, x: m.fc(x) + torch.ones(len(x), 4)).to(gpu)
    with pytest.raises(fxguard.UsageError, match="same device"):
        fxguard.check(model, X[:4], batch=8)


def lightning_module(**methods):
    lightning = pytest.importorskip("lightning")

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0] + torch.zeros(batch[0].shape, device=self.device)), batch[1])

    module = type("Module", (lightning.LightningModule,), {"training_step": training_step, **methods})()
    module.net = norm_net()
    return module


def through_numpy(self, batch, index):
    return torch.from_numpy(batch[0].numpy() * 2), batch[1]


def moving_by_hand(self, batch, device, index):
    return batch[0].to(device), torch.from_numpy(batch[1].numpy()).to(device)


HOOKS = {
    "none": {},
    "before the transfer": {"on_before_batch_transfer": through_numpy},
    "its own transfer": {"transfer_batch_to_device": moving_by_hand},
}


@pytest.mark.libraries
@pytest.mark.parametrize("is_there", [True, False])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_lightning_module_gets_its_batch_and_its_device_as_from_a_trainer(gpu, hook, is_there):
    module = lightning_module(**HOOKS[hook])
    _, report = fxguard.transform(module.to(gpu) if is_there else module, loader(X, LABELS), device=gpu)
    assert verdict(report) == ([1], [], ["FXG101"]) and report.ok and report.device == str(gpu), report
    assert module.device == (gpu if is_there else torch.device("cpu"))


@pytest.mark.libraries
def test_a_lightning_module_on_the_cpu_is_compared_on_the_gpu_too(gpu):
    _, report = fxguard.transform(lightning_module(on_before_batch_transfer=through_numpy), loader(X, LABELS))
    assert report.ok and {entry.device for entry in report.parity} == {"cpu", "cuda:0"}, report


@pytest.mark.libraries
def test_a_lightning_module_whose_data_module_keeps_lengths_on_the_cpu(gpu):
    def training_step(self, batch, index):
        return F.cross_entropy(self.net(last_state(self.rnn, *batch[:2])), batch[2])

    module = lightning_module(training_step=training_step)
    module.rnn = nn.GRU(4, 4, batch_first=True)
    report = fxguard.check(module.to(gpu), loader(TOKENS[:9], LENGTHS[:9], LABELS[:9], size=4))
    assert verdict(report) == ([1], [], ["FXG101"]), report
