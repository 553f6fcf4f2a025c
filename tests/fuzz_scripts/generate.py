"""Write a training script from a seed. Whether it fails, and where, is left to its real run to say.

A part is risky by chance, and most risks strike only if the sizes that were drawn happen to meet them.
"""

import random
import textwrap

MODELS = {
    "plain": "return self.head(self.body(x).relu())",
    "norm": "return self.head(self.norm(self.body(x)))",
    "squeezing": "return self.head(self.body(x)[:, :, None].squeeze())",
    "coin": "hidden = self.body(x)\nreturn self.head(self.norm(hidden) if random.random() < 0.5 else hidden)",
    "attribute": "self.hidden = self.body(x).tanh()\nreturn self.head(self.hidden)",
    "queue": """
        hidden = self.body(x)
        if self.training:
            start = int(self.cursor)
            self.queue[start : start + len(x)] = hidden.detach()
            self.cursor.fill_((start + len(x)) % len(self.queue))
        return self.head(hidden)""",
    "counter": """
        self.calls += self.training
        return self.head(self.body(x) + self.places(torch.tensor(self.calls // 8)))""",
    "global": """
        hidden = self.body(x)
        return self.head(hidden[:, :LATE_WIDTH] if epoch >= 3 else hidden)""",
    "selecting": """
        hidden, picked = self.body(x), x[:, 0] > 0
        return self.head(hidden + self.again(hidden[picked]).sum(0))""",
}
FEEDS = {
    "loader": "batches = loader",
    "anew": "batches = DataLoader(TensorDataset(x, y), BATCH, shuffle=True, drop_last=DROPS)",
    "stream": "batches = stream",
    "slices": "batches = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]",
    "wrapped": "batches = ((a.clone(), b) for a, b in loader)",
}
SCRIPT = """
import copy, random
BATCH, EPOCHS, DROPS, LATE_WIDTH = {batch}, {epochs}, {drops}, {late_width}
x, y = torch.randn({count}, 5), torch.arange({count}) % 3
{spoil}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.again, self.head = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.norm, self.places, self.calls = nn.BatchNorm1d(6), nn.Embedding({places}, 6), 0
        self.register_buffer("queue", torch.zeros({queue}, 6))
        self.register_buffer("cursor", torch.zeros((), dtype=torch.long))

    def forward(self, x):
{forward}

class Stream(IterableDataset):
    def __iter__(self):
        return zip(x, y)

model = Net()
average, seen = copy.deepcopy(model), []
model.body.requires_grad_(not {unfreezes})
optimizer = torch.optim.{optimizer}(model.parameters(), 0.01)
loader = DataLoader(TensorDataset(x, y), BATCH, shuffle={shuffles}, drop_last=DROPS)
stream = DataLoader(Stream(), BATCH, drop_last=DROPS)
held_out = DataLoader(TensorDataset(torch.arange({held}) + 100, torch.randn({held}, 5)), BATCH)
scaler = torch.amp.GradScaler("cpu", enabled={scales})
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps={total}, cycle_momentum=False)
{hook}
for epoch in range(EPOCHS):
    model.train()
    if epoch == 2:
        model.body.requires_grad_(True)
    {feed}
    for step, (inputs, labels) in enumerate(batches):
        seen.clear()
        scores = model(inputs)
        loss = {loss}
        scaler.scale(loss).backward()
        if step % {accumulates} == 0:
            {clip}
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none={to_none})
            schedule.step()
            {ema}
    if epoch % {validates} == {validates} - 1:
        model.eval()
        by_id, parts = {{}}, []
        with torch.no_grad():
            for ids, inputs in held_out:
                scores = model(inputs)
                parts.append(scores[..., :1].{squeeze})
                by_id.update(zip(ids.tolist(), scores.view(len(ids), -1).tolist()))
        print(torch.cat(parts).mean().item(), [by_id[100 + i] for i in range({held})][0])
    torch.save({{"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}}, f"{{epoch}}.pt")
saved = torch.load(f"{{{last}}}.pt")
{restored}.load_state_dict(saved["{key}"])
"""


def script(seed):
    draw = random.Random(seed)

    def risky(usual, *others, chance=0.08):
        return draw.choice(others) if draw.random() < chance else usual

    batch, epochs = draw.choice([4, 6, 8]), draw.randint(4, 6)
    count = batch * draw.randint(6, 12) + risky(draw.choice([0, 2, 3]), 1, chance=0.25)
    steps, hooks = epochs * (count // batch + 1), draw.random() < 0.2
    losses = ["F.cross_entropy(scores, labels)" + " + seen[0].square().mean()" * hooks]
    losses += ["F.cross_entropy(scores.view(BATCH, -1), labels)", f"{losses[0]} + scores.std(0).mean()"]
    losses += [
        f"{losses[0]} + scores.topk(3, 0).values.mean()",
        f"{losses[0]} * (scores.sum() * 0 + 30 - steps()).sqrt()",
    ]
    sample = draw.randrange(count // batch * batch)
    scales = draw.random() < 0.2
    fields = {
        "batch": batch,
        "epochs": epochs,
        "count": count,
        "drops": draw.random() < 0.3,
        "late_width": risky(6, 5, chance=0.4),
        "spoil": risky("", f"y[{sample}] = 3", f"x[{sample}, 2] = float('nan')" * (not scales), chance=0.12)
        + "\nsteps = lambda: schedule.last_epoch",
        "places": risky(steps // 8 + 1, steps // 16, chance=0.5),
        "queue": risky(count * epochs, batch * 10, chance=0.6),
        "forward": textwrap.indent(textwrap.dedent(draw.choice(list(MODELS.values()))).strip(), " " * 8),
        "unfreezes": draw.random() < 0.3,
        "optimizer": draw.choice(["SGD", "Adam", "AdamW", "RMSprop"]),
        "shuffles": draw.random() < 0.5,
        "held": batch * draw.randint(3, 5) + risky(draw.choice([0, 2]), 1, chance=0.4),
        "scales": scales,
        "total": risky(steps + 1, steps // 2),
        "hook": "model.body.register_forward_hook(lambda module, given, made: seen.append(made))" * hooks,
        "feed": draw.choice(list(FEEDS.values())),
        "loss": risky(losses[0], *(losses[1:2] if scales else losses[1:]), chance=0.25),
        "accumulates": draw.choice([1, 1, 2, 3]),
        "clip": draw.choice(
            ["pass", "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1).item()"]
        ),
        "to_none": draw.random() < 0.7,
        "ema": draw.choice(
            ["pass", "[a.data.lerp_(b.data, 0.1) for a, b in zip(average.parameters(), model.parameters())]"]
        ),
        "validates": draw.randint(1, 4),
        "squeeze": risky("squeeze(-1)", "squeeze()", chance=0.4),
        "last": risky("EPOCHS - 1", "EPOCHS"),
        "restored": risky("average", "nn.Sequential(average)"),
        "key": risky("model", "state_dict"),
    }
    return SCRIPT.format(**fields)
