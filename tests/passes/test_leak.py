"""Each leak has a twin with the edit made. The oracle for both is to run the samples one at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard import models_zoo
from support import Net, clean, codes

TOKENS, HEADS = 5, 2
X = torch.randn(4, TOKENS, 4)


def net(body):
    model = Net(
        body,
        time_first=nn.LSTM(4, 4),
        batch_first=nn.LSTM(4, 4, batch_first=True),
        cell=nn.GRUCell(4, 4),
        attention=nn.MultiheadAttention(4, HEADS, dropout=0.5),
        by_batch=nn.MultiheadAttention(4, HEADS, dropout=0.5, batch_first=True),
        conv=nn.Conv1d(4, 4, 3, padding=1),
        norm=nn.BatchNorm1d(TOKENS),
        places=nn.Embedding(64, 4),
    )
    model.register_buffer("table", torch.randn(64, 1, 4))
    return model


def depends_on_mates(model, x=X):
    model.eval()
    return not torch.allclose(model(x), torch.cat([model(row[None]) for row in x]), atol=1e-5)


def stepping(m, x, axis):
    state, states = None, []
    for frame in x.unbind(axis):
        state = m.cell(frame, state)
        states.append(state)
    return torch.stack(states, axis)


def masked(m, x, spread):
    mask = x[..., 0, None] * x[:, None, :, 1]
    return m.by_batch(x, x, x, attn_mask=spread(mask))[0]


def written_out(q):
    return (q @ q.mT).softmax(-1) @ q


def sdpa(q):
    return F.scaled_dot_product_attention(q, q, q)


def last_token(m, x, offset):
    return m.fc(x).flatten(0, 1)[x[..., 0].argmax(1) + offset]


PAIRS = {
    "softmax": (
        lambda m, x: m.fc(x).softmax(0),
        lambda m, x: m.fc(x).softmax(-1),
    ),
    "implicit softmax": (
        lambda m, x: F.log_softmax(m.fc(x)),
        lambda m, x: F.log_softmax(m.fc(x).flatten(1)),
    ),
    "lstm": (
        lambda m, x: m.time_first(x)[0][:, -1],
        lambda m, x: m.time_first(x.transpose(0, 1))[0][-1],
    ),
    "lstm that is given time first": (
        lambda m, x: m.batch_first(x.transpose(0, 1))[0][-1],
        lambda m, x: m.batch_first(x)[0][:, -1],
    ),
    "cell": (
        lambda m, x: stepping(m, x, 0),
        lambda m, x: stepping(m, x, 1),
    ),
    "attention": (
        lambda m, x: m.attention(x, x, x)[0],
        lambda m, x: m.by_batch(x, x, x)[0],
    ),
    "fused attention": (
        lambda m, x: sdpa(m.fc(x).transpose(0, 1)).transpose(0, 1),
        lambda m, x: sdpa(m.fc(x)),
    ),
    "written-out attention": (
        lambda m, x: written_out(m.fc(x).transpose(0, 1)).transpose(0, 1),
        lambda m, x: written_out(m.fc(x)),
    ),
    "convolution": (
        lambda m, x: m.conv(x.permute(1, 2, 0)).permute(2, 0, 1),
        lambda m, x: m.conv(x.permute(0, 2, 1)).permute(0, 2, 1),
    ),
    "view for permute": (
        lambda m, x: m.time_first(x.view(TOKENS, -1, 4))[0][-1],
        lambda m, x: m.time_first(x.permute(1, 0, 2))[0][-1],
    ),
    "view of a state": (
        lambda m, x: torch.stack([m.fc(x[:, 0]), x[:, 1]]).view(-1, 8),
        lambda m, x: torch.stack([m.fc(x[:, 0]), x[:, 1]]).transpose(0, 1).reshape(-1, 8),
    ),
    "tiled mask": (
        lambda m, x: masked(m, x, lambda mask: mask.repeat(HEADS, 1, 1)),
        lambda m, x: masked(m, x, lambda mask: mask.repeat_interleave(HEADS, 0)),
    ),
    "position table": (
        lambda m, x: m.fc(x + m.table[: x.size(0)]),
        lambda m, x: m.fc(x + m.table[: x.size(1), 0]),
    ),
    "learnt positions": (
        lambda m, x: m.fc(x + m.places(torch.arange(len(x)))[:, None]),
        lambda m, x: m.fc(x + m.places(torch.arange(x.size(1)))),
    ),
    "flat index": (
        lambda m, x: last_token(m, x, 0),
        lambda m, x: last_token(m, x, torch.arange(len(x)) * TOKENS),
    ),
    "behind dropout and BatchNorm": (
        lambda m, x: m.norm(F.dropout(m.norm(x), 0.5, m.training).softmax(0)),
        lambda m, x: m.norm(F.dropout(m.norm(x), 0.5, m.training).softmax(1)),
    ),
}


@pytest.mark.many_cases
@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", PAIRS)
def test_a_leak_is_reported_once_and_its_edit_silences_it(name):
    leaky, edited = map(net, PAIRS[name])
    report = fxguard.check(leaky, X, batch=12, device="cpu")
    (finding,) = report.findings
    assert (finding.code, finding.severity, finding.evidence) == ("FXG308", "error", "reproduced"), report
    assert list(report.failing) == list(range(2, 13)) and not report.undecided
    assert finding.location.file == __file__ and finding.suggestion
    clean(edited, X)
    assert depends_on_mates(leaky) and not depends_on_mates(edited)


def two_leaks(m, x):
    hidden = m.fc(x)
    first = hidden.softmax(0)
    return m.time_first(first)[0]


def test_the_line_is_the_one_where_the_samples_first_mix():
    (finding,) = fxguard.check(net(two_leaks), X, batch=12, device="cpu").findings
    assert "softmax(0)" in finding.location.text()


def test_a_tiled_mask_is_blamed_on_the_repeat():
    (finding,) = fxguard.check(net(PAIRS["tiled mask"][0]), X, batch=12, device="cpu").findings
    assert "mask.repeat(" in finding.location.text() and "repeat_interleave" in finding.suggestion


def test_a_leak_on_a_path_that_large_batches_take_has_those_sizes():
    model = net(lambda m, x: m.fc(x).softmax(0 if len(x) > 8 else 1) if len(x) > 8 else m.fc(x))
    assert list(fxguard.check(model, X, batch=12, device="cpu").failing) == [9, 10, 11, 12]


def mixup(m, x):
    return m.fc(0.7 * x + 0.3 * x[torch.randperm(len(x))])


def contrastive(m, x):
    z = m.fc(x.mean(1))
    return F.cross_entropy(z @ z.T, torch.arange(len(z))), z


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "body",
    [
        mixup,
        lambda m, x: m.fc(x + m.table[np.random.randint(0, 64, len(x))]),
        contrastive,
        lambda m, x: m.fc(x) - m.fc(x).mean(0),
        lambda m, x: (m.fc(x), m.fc(x).softmax(0).square().sum()),
        lambda m, x: m.fc(x).flip(0),
        lambda m, x: m.fc(x.view(-1, 4)).view(-1, TOKENS, 4),
        lambda m, x: m.fc(x.transpose(0, 1).reshape(-1, 4)).view(TOKENS, -1, 4).transpose(0, 1),
        lambda m, x: sum(m.fc(torch.cat([x, -x])).chunk(2)),
        lambda m, x: m.fc(x.repeat(3, 1, 1)).view(3, -1, TOKENS, 4).mean(0),
    ],
)
def test_mixing_that_is_meant_or_undone_is_not_reported(body):
    clean(net(body), X)


def test_a_model_that_takes_time_first_is_clean_once_its_batch_axis_is_named():
    model, x = net(lambda m, x: m.time_first(x)[0]), X.transpose(0, 1).contiguous()
    clean(model, x, batch_dim=1)
    assert "batch_dim=1" in fxguard.check(model, x, batch=12, device="cpu").other_batch_axis


@pytest.mark.parametrize("body", [lambda m, x: m.fc(x).cumsum(0), lambda m, x: m.time_first(x)[0].sum()])
def test_what_may_be_meant_or_cannot_be_shown_is_a_warning(body):
    report = fxguard.check(net(body), X, batch=12, device="cpu")
    assert report.ok and [(f.code, f.severity) for f in report.findings] == [("FXG308", "warning")]


def test_the_scope_says_when_a_leak_could_not_be_looked_for():
    report = fxguard.check(net(lambda m, x: m.fc(x).softmax(0).square().sum()), X, batch=12, device="cpu")
    assert "whether samples leak into each other, since no output tensor has a row for each sample" in report.scope


def test_a_leak_is_found_before_a_selection_by_label():
    def body(m, x, label):
        hidden = m.fc(x).softmax(0)
        return hidden + hidden[label == 1].mean() if (label == 1).any() else hidden

    assert codes(fxguard.check(net(body), (X, torch.tensor([1, 0, 1, 0])), batch=12, device="cpu")) == ["FXG308"]


def test_one_row_is_enough_of_an_example():
    assert codes(fxguard.check(net(PAIRS["lstm"][0]), X[:1], batch=12, device="cpu")) == ["FXG308"]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "ids", [torch.arange(TOKENS)[None] + 3, torch.ones(2, TOKENS).long(), torch.full((3, TOKENS), 7)], ids=str
)
def test_equal_rows_of_token_ids_do_not_hide_a_leak(ids):
    leaky, edited = (net(lambda m, x, body=body: body(m, m.places(x))) for body in PAIRS["attention"])
    assert list(fxguard.check(leaky, ids, batch=4, device="cpu").failing) == [2, 3, 4]
    clean(edited, ids)


def test_an_example_of_zeros_does_not_hide_a_leak():
    assert list(fxguard.check(net(PAIRS["softmax"][0]), torch.zeros_like(X), batch=3, device="cpu").failing) == [2, 3]


def test_a_nan_in_small_batches_does_not_hide_a_leak():
    report = fxguard.check(net(lambda m, x: x.softmax(0) * torch.tensor(len(x) - 3.5).log()), X, batch=6, device="cpu")
    assert "FXG308" in codes(report) and list(report.failing) == [1, 2, 3, 4, 5, 6]


def test_the_scope_says_when_no_two_rows_can_be_made_to_differ():
    model = net(lambda m, x: m.places(x).softmax(0))
    report = fxguard.check(model, torch.zeros(2, TOKENS).long(), batch=4, device="cpu")
    assert "whether samples leak into each other, since the example's rows are alike" in report.scope


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * m.fc(x[:, 0]).expand(len(x), TOKENS, 4),
        lambda m, x: m.fc(x).softmax(0) * (x.abs().sum().item() > 0),
        lambda m, x: m.time_first(x)[0] * (x.abs().sum().item() > 0),
    ],
    ids=["runs only at a size that equals a length", "reads its data", "a recurrence that reads its data"],
)
def test_a_leak_is_found_when_one_size_alone_is_asked_for(body):
    report = fxguard.check(net(body), torch.randn(TOKENS, TOKENS, 4), batch=[TOKENS], device="cpu")
    assert codes(report) == ["FXG308"] and list(report.failing) == [TOKENS]


def test_the_scope_says_when_the_one_size_asked_for_is_the_only_one_that_runs():
    model = net(lambda m, x: m.fc(x[:, 0]) @ x[:, 0] @ x[:, 0])
    report = fxguard.check(model, X, batch=[4], device="cpu")
    assert "whether samples leak into each other" in report.short_scope


def test_the_scope_says_when_the_model_runs_at_one_size_alone():
    model = net(lambda m, x: (m.fc(x[:, 0]) @ x[:, 0]).softmax(0) * x.sum().item())
    report = fxguard.check(model, X, batch=6, device="cpu")
    assert "whether samples leak into each other, since the model runs at one size alone" in report.scope


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.gumbel_softmax(m.fc(x), dim=0),
        lambda m, x: m.fc(x).softmax(0).detach().numpy(),
        lambda m, x: x + m.gate * m.fc(x).softmax(0),
    ],
)
def test_a_draw_an_array_or_a_closed_gate_does_not_hide_a_leak(body):
    model = net(body)
    model.gate = nn.Parameter(torch.zeros(1))
    assert list(fxguard.check(model, X, batch=4, device="cpu").failing) == [2, 3, 4]
    assert not model.gate.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_neither_hide_a_leak_nor_make_one(dtype):
    leaky, edited = (net(body).to(dtype) for body in PAIRS["view of a state"])
    assert codes(fxguard.check(leaky, X.to(dtype), batch=12, device="cpu")) == ["FXG308"]
    clean(edited, X.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_leak_that_is_weaker_than_the_rounding_of_its_type_is_found(dtype):
    entry = models_zoo.load("sentiment")
    assert codes(fxguard.check(entry.model.to(dtype), entry.example, batch=12, device="cpu")) == ["FXG308"]


@pytest.mark.parametrize("name", PAIRS)
def test_no_edited_model_leaks_in_half_precision(name):
    assert not fxguard.check(net(PAIRS[name][1]).bfloat16(), X.bfloat16(), batch=4, device="cpu", mode="eval").findings


@pytest.mark.slow
def test_a_leak_is_found_on_a_gpu(gpu):
    leaky, edited = (net(body).to(gpu) for body in PAIRS["view of a state"])
    assert codes(fxguard.check(leaky, X.to(gpu), batch=12)) == ["FXG308"]
    assert not fxguard.check(edited, X.to(gpu), batch=12).findings


def test_a_mask_that_tells_two_samples_apart_at_few_tokens_shows_no_order_of_rows():
    """They differ at tokens 0 and 3. In a batch of three that fits either order, and the noise looks like a mix."""

    def routed(m, x):
        tokens = (x + 0.01 * torch.rand_like(x)).flatten(0, 1)
        chosen = (tokens[:, 0] > 0) & (tokens[:, 1] > 0)
        suspect = x.transpose(0, 1).flatten(0, 1)  # so that the rule looks at all
        return (m.fc(tokens) * chosen.float()[:, None]).view_as(x) + suspect.mean() * 0

    x = torch.ones(2, TOKENS, 4)
    x[0, [0, 3], 0] = -1
    assert not fxguard.check(Net(routed), x, batch=3, mode="train", device="cpu").findings


def test_a_mask_that_is_made_inside_vmap_does_not_stop_the_search():
    def masked(m, x):
        places = torch.arange(TOKENS)
        mask = torch.vmap(lambda place: place >= places)(places)
        return (mask.float() @ m.fc(x)).softmax(0)

    report = fxguard.check(Net(masked), X, batch=3, mode="eval", device="cpu")
    assert codes(report) == ["FXG308"] and not report.undecided
