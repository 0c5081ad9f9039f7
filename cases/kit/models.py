"""The suite's own models: small, but wide enough for every recipe's blocks and groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HIDDEN, VOCABULARY, TOKENS = 128, 256, 256, 32


@dataclass(frozen=True)
class Blueprint:
    name: str
    build: Callable[[], nn.Module]
    """Makes a float model from torch's global random state."""
    sample: Callable[[torch.Generator, int], Tensor]
    """Makes a batch from a generator, for a rank. The input that all ranks share has rank -1."""
    disturb: Callable[[nn.Module], None] = lambda model: None
    """Gives other weights to a model that builds the same ones whatever the seed."""
    foreign: bool = False
    """It is a user's, whose parameters may have any dtype, and whose output any form."""


def features(width: int) -> Callable[[torch.Generator, int], Tensor]:
    def sample(generator: torch.Generator, rank: int) -> Tensor:
        # Outliers, as in a language model's activations, and others on each rank.
        loud = torch.arange(width) % 5 == rank % 5
        scales = torch.where(loud, 8.0 + rank % 3, 1)
        return torch.randn(TOKENS, width, generator=generator) * scales

    return sample


def tokens(vocabulary: int) -> Callable[[torch.Generator, int], Tensor]:
    return lambda generator, rank: torch.randint(vocabulary, (2, TOKENS // 2), generator=generator)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Its rows differ tenfold in magnitude, so a scale given to the wrong row shows."""
    layer = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        layer.weight.normal_(std=inputs**-0.5).mul_(10 ** (torch.rand(outputs, 1) - 0.7))
    return layer


class FeedForward(nn.Module):
    def __init__(self, width: int = WIDTH, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.up, self.down = linear(width, hidden), linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(F.gelu(self.up(x)))
        return output


class Stack(nn.Module):
    """Residual blocks, which become nested units, then a norm and a head in the root unit."""

    def __init__(
        self,
        blocks: list[nn.Module],
        outputs: int = VOCABULARY,
        embed: bool = False,
        tie: bool = False,
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH) if embed else nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = linear(WIDTH, outputs)
        if tie:
            self.embed.weight = self.head.weight

    def mix(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.head(self.norm(self.mix(self.embed(x))))
        return output


class Experts(Stack):
    """Two experts. The sign of a token's first feature routes it, so rounding cannot."""

    def mix(self, x: Tensor) -> Tensor:
        mixed = x
        for expert, chosen in zip(self.blocks, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            rows = chosen.nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, expert(x[rows]))
        return mixed


def routed(generator: torch.Generator, rank: int) -> Tensor:
    """Half the tokens for each expert, except on rank 1, where the second expert gets none."""
    x = features(WIDTH)(generator, rank)
    x[:, 0] = 1.0
    if rank != 1:
        x[::2, 0] = -1.0
    return x


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH, False), linear(WIDTH, WIDTH, False)
        self.gate_proj, self.up = linear(WIDTH, HIDDEN, False), linear(WIDTH, HIDDEN, False)
        self.down = linear(HIDDEN, WIDTH, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        attended = self.out(heads.transpose(1, 2).flatten(2))
        hidden = self.mlp_norm(x + attended)
        update: Tensor = attended + self.down(F.silu(self.gate_proj(hidden)) * self.up(hidden))
        return update


def _pair() -> list[nn.Module]:
    return [FeedForward(), FeedForward()]


_FEATURES, _TOKENS = features(WIDTH), tokens(VOCABULARY)

BASE = Blueprint("base", lambda: Stack(_pair()), _FEATURES)
SINGLE_LINEAR = Blueprint("single_linear", lambda: linear(WIDTH, HIDDEN), _FEATURES)
ODD_DIMS = Blueprint("odd_dims", lambda: FeedForward(10, 20), features(10))
ONE_ROW_HEAD = Blueprint("one_row_head", lambda: Stack(_pair(), outputs=1), _FEATURES)
TIED = Blueprint("tied", lambda: Stack(_pair(), embed=True, tie=True), _TOKENS)
EXPERTS = Blueprint("experts", lambda: Experts(_pair()), routed)
DECODER = Blueprint("decoder", lambda: Stack([DecoderLayer(), DecoderLayer()], embed=True), _TOKENS)
# Tensor parallelism sums in another order. A quantizer after that sum would turn the last bit into
# a whole step, so nothing follows it.
ONE_BLOCK = Blueprint("one_block", FeedForward, _FEATURES)


def uneven(ranks: int) -> Blueprint:
    """The head's rows do not divide by the ranks."""
    rows = VOCABULARY + (VOCABULARY % ranks == 0)
    return Blueprint(f"head_of_{rows}", lambda: Stack(_pair(), rows), _FEATURES)


def block_names(model: nn.Module) -> list[str]:
    """The names of the modules that users wrap: the members of the outermost lists of layers."""
    names: list[str] = []
    for name, module in model.named_modules():
        inside = any(f"{name}.".startswith(f"{block}.") for block in names)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not inside:
            names += [
                f"{name}.{key}".lstrip(".")
                for key, child in module.named_children()
                if any(isinstance(layer, nn.Linear) for layer in child.modules())
                and not isinstance(child, nn.ModuleList)
            ]
    return names
