"""A block around one of torch's functions, drawn from all that torch lists, with arguments that suit their names."""

import inspect
import re

import torch
from torch.overrides import get_testing_overrides

from .blocks import WIDTH, Block

HOMES = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft)
# Random or uninitialised results have no oracle. The rest write to operands, need other types, or check no argument.
LEFT_OUT = re.compile(
    r"^_|_$|rand|drop|bernoulli|multinomial|poisson$|normal$|gumbel|rrelu|fractional|lowrank|lobpcg|empty|sym_|quant_|"
    r"quantize|fbgemm|cudnn|miopen|mkldnn|native_|batch_norm_|sparse|strided|ldl_solve|lu_solve|lu_unpack|unpool|"
    r"embedding_bag|ctc_loss|segment_reduce|saddmm|hsmm|qparams|_cell$|^(gru|lstm|rnn_.*)$"
)
#: The forms that the batch is put in. `h` is (B, WIDTH), between 0.1 and 0.9.
OPERANDS = {
    "rows": lambda h: h,
    "signed": lambda h: 2 * h - 1,
    "columns": lambda h: h.T,
    "scores": lambda h: h[:, 0],
    "flat": lambda h: h.flatten(),
    "sequence": lambda h: h.T[None],
    "signals": lambda h: h.view(-1, 2, 3),
    "image": lambda h: h[None, None],
    "images": lambda h: h.view(-1, 1, 2, 3),
    "channels": lambda h: h.view(1, -1, 2, 3),
    "volume": lambda h: h.view(1, 1, -1, 2, 3),
    "moments": lambda h: h.T @ h + 0.01 * torch.eye(WIDTH),
    "pairs": lambda h: h[:48] @ h[:48].T + torch.eye(min(len(h), 48)),
    "totals": lambda h: h.sum(0),
    "share": lambda h: h.sum(0) / 64,
    "head": lambda h: h[:4],
    "odd": lambda h: h[1::2],
}
NUMBERS = {
    "2": lambda n: 2, "3": lambda n: 3, "4": lambda n: 4, "1": lambda n: 1, "8": lambda n: 8, "B": lambda n: n,
    "B // 2": lambda n: n // 2, "B // 4": lambda n: n // 4, "B - 2": lambda n: n - 2,
}  # fmt: skip
INDICES = {
    "arange(B)": lambda n: torch.arange(n),
    "arange(B) // 16": lambda n: torch.arange(n) // 16,
    "arange(B) % 2": lambda n: torch.arange(n) % 2,
    "arange(B)[:, None] // 8": lambda n: torch.arange(n)[:, None] // 8,
    "arange(4)": lambda n: torch.arange(4),
}
COUNT = re.compile(r"^(k|n|r|pad|chunks|n_fft|start|length|index|shifts|repeats|groups)$|size|sections|factor|num_")
AXIS = re.compile(r"^(dims?|dim[01]|axis\d?|source|destination|dimension)$")
INDEX = re.compile(r"index|indices|target")
LIST = re.compile(r"tensors|matrices")
_TRIES = 12  # of arguments, before another function is drawn
_SIZES = (4, 6, 8, 12)  # it must work at one of these


def functions():
    """Each by its full name, with the names of its required parameters and of any `dim`."""
    signatures, found = get_testing_overrides(), {}
    for home in HOMES:
        for name, function in sorted(vars(home).items()):
            if inspect.isroutine(function) and function in signatures and not LEFT_OUT.search(name):
                parameters = inspect.signature(signatures[function]).parameters.values()
                needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
                takes_dim = "dim" in {p.name for p in parameters} - set(needed)
                if needed:
                    found[f"{home.__name__}.{name}"] = function, needed, takes_dim
    return found


FUNCTIONS = functions()


def draw_argument(rng, name, usual_operand):
    """As a pair of its sort and its key, which can be copied and printed."""
    if AXIS.search(name):
        return "axis", rng.choice([0, 0, -1, 1])
    if INDEX.search(name) and rng.random() < 0.7:
        return "index", rng.choice(list(INDICES))
    if COUNT.search(name):
        return rng.choice(["number", "number", "numbers"]), rng.choice(list(NUMBERS))
    operand = usual_operand if rng.random() < 0.7 else rng.choice(list(OPERANDS))
    return "list" if LIST.search(name) else "operand", operand


def make_argument(sort, key, h):
    if sort in ("number", "numbers"):
        number = NUMBERS[key](h.size(0))
        return number if sort == "number" else (number, number)
    if sort == "index":
        return INDICES[key](h.size(0))
    if sort == "list":
        return [OPERANDS[key](h), OPERANDS[key](h.flip(1))]
    return key if sort == "axis" else OPERANDS[key](h)


class Drawn(Block):
    """It means whatever it computes, so it is wrong only where it raises or is not finite."""

    repairable = False

    def __init__(self, rng):
        super().__init__(rng)
        self.double()
        while True:
            self.name = rng.choice(list(FUNCTIONS))
            self.function, needed, takes_dim = FUNCTIONS[self.name]
            for _ in range(_TRIES):
                operand = rng.choice(list(OPERANDS))
                self.arguments = [draw_argument(rng, name, operand) for name in needed]
                self.keywords = {"dim": rng.choice([0, -1])} if takes_dim and rng.random() < 0.7 else {}
                if any(map(self.works, _SIZES)):
                    return

    def works(self, size):
        try:
            y = self.written(torch.randn(size, WIDTH, dtype=torch.float64), None)
            y.sum().backward()
            return bool(y.isfinite().all() and self.fc.weight.grad.isfinite().all())
        except Exception:
            return False
        finally:
            self.zero_grad()

    def written(self, x, kind):
        h = 0.5 + 0.4 * self.fc(x).sin()
        result = self.function(*(make_argument(*pair, h) for pair in self.arguments), **self.keywords)
        result = result[0] if isinstance(result, (tuple, list)) else result
        result = result.real if result.is_complex() else result
        return x + h + result.double().mean().sin()

    def extra_repr(self):
        return f"{self.name}{tuple(key for _, key in self.arguments)} {self.keywords or ''}"
