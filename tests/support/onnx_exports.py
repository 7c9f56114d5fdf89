"""A program for mjlab's Python, which has PyTorch and RSL-RL export policies into a folder."""

import pathlib
import sys

import torch
from rsl_rl.models import MLPModel, RNNModel
from tensordict import TensorDict

FOLDER = pathlib.Path(sys.argv[1])
OBS, ACTIONS = 4, 1


def rsl_rl(kind, **options):
    seen = TensorDict({"policy": 0.1 + 0.3 * torch.randn(64, OBS)}, [64])
    gaussian = {"class_name": "GaussianDistribution"}
    model = kind(
        seen,
        {"actor": ["policy"]},
        "actor",
        ACTIONS,
        (16, 16),
        obs_normalization=True,
        distribution_cfg=gaussian,
        **options,
    )
    model.update_normalization(seen)
    return model.as_onnx(verbose=False)


def export(name, model, dynamo=False, opset=18):
    own = hasattr(model, "get_dummy_inputs")
    (FOLDER / name).parent.mkdir(exist_ok=True)
    torch.onnx.export(
        model.eval(),
        model.get_dummy_inputs() if own else (torch.zeros(1, OBS),),
        FOLDER / f"{name}.onnx",
        opset_version=opset,
        input_names=model.input_names if own else ["obs"],
        output_names=model.output_names if own else ["continuous_actions"],
        dynamo=dynamo,
    )


class Squashed(torch.nn.Module):
    """The form of Playground's files, which end in a split and a tanh."""

    def __init__(self, *between):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(OBS, 8), *between, torch.nn.Linear(8, 2))

    def forward(self, obs):
        return torch.tanh(
            torch.split(self.layers(((obs - 0.1) / 0.3).clamp(-5, torch.inf)), 1, -1)[0]
        )


class Sorting(torch.nn.Module):
    def forward(self, obs):
        return torch.cumsum(obs, 1)[:, -1:]


class Recurring(torch.nn.Module):
    """Takes its observation as a window of `steps`, and starts from zeros or from its buffers."""

    def __init__(self, kind, steps, buffered=False):
        super().__init__()
        self.layer, self.steps, self.buffered = kind(OBS // steps, 8), steps, buffered
        self.head = torch.nn.Linear(8, ACTIONS)
        self.register_buffer("h", torch.zeros(1, 1, 8))
        self.register_buffer("c", torch.zeros(1, 1, 8))

    def forward(self, obs):
        state = (self.h, self.c) if self.buffered else None
        return self.head(self.layer(obs.reshape(self.steps, 1, -1), state)[0][-1])


class Unrolled(Recurring):
    def forward(self, obs):
        state = None
        for row in obs.reshape(self.steps, 1, 1, -1):
            output, state = self.layer(row, state)
        return self.head(output[0])


class Remembering(Recurring):
    input_names, output_names = ("obs", "h_in"), ("actions", "h_out")

    def get_dummy_inputs(self):
        return torch.zeros(1, OBS), torch.zeros(1, 1, 8)

    def forward(self, obs, h):
        output, h = self.layer(obs[None], h)
        return self.head(output[0]), h


class Cell(Recurring):
    """Runs a cell over a window of `steps`, from its buffers or from a state that it is given."""

    def forward(self, obs, *state):
        is_given, state = bool(state), state or (self.h[0], self.c[0])
        for row in obs.reshape(self.steps, 1, -1):
            is_lstm = isinstance(self.layer, torch.nn.LSTMCell)
            state = self.layer(row, state) if is_lstm else (self.layer(row, state[0]),)
        return (self.head(state[0]), *state) if is_given else self.head(state[0])


class RememberingCell(Cell):
    def __init__(self, kind, parts):
        super().__init__(kind, 1)
        self.input_names = ["obs", *(f"{part}_in" for part in parts)]
        self.output_names = ["actions", *(f"{part}_out" for part in parts)]

    def get_dummy_inputs(self):
        return torch.zeros(1, OBS), *(torch.zeros(1, 8) for _ in self.input_names[1:])


class Gated(torch.nn.Module):
    """Has gates and constant scales, as a cell has, but it is feed-forward."""

    def forward(self, x):
        a, b, c = torch.nn.functional.glu(torch.cat([x, -x], 1)), torch.nn.functional.silu(x), x + 1
        x = a.sigmoid() * torch.linspace(1, 2, 8) + b.sigmoid() * c.tanh()
        return (1 - x.tanh()) * a.sigmoid() + x.tanh()


torch.manual_seed(0)
nn = torch.nn
for step in (50, 100):
    export(f"series/model_{step}", rsl_rl(MLPModel))
for way, dynamo in (("traced", False), ("dynamo", True)):
    export(f"mlp_{way}", rsl_rl(MLPModel), dynamo)
    for cell in ("lstm", "gru"):
        export(
            f"{cell}_{way}",
            rsl_rl(RNNModel, rnn_type=cell, rnn_hidden_dim=8, rnn_num_layers=2),
            dynamo,
        )
export("opset11", Squashed(nn.SiLU(), nn.LayerNorm(8), nn.GELU()), opset=11)
activations = (
    nn.SELU(),
    nn.CELU(),
    nn.LeakyReLU(),
    nn.LayerNorm(8),
    nn.Softplus(),
    nn.Mish(),
    nn.ReLU(),
)
export("activations", Squashed(*activations))
export("unknown", Sorting())
broken = Squashed()
broken.layers[0].weight.data[0, :2] = torch.nan
export("nan", broken)
for kind in (nn.LSTM, nn.GRU, nn.RNN):
    export(f"forgetful_{kind.__name__}", Recurring(kind, 1))
export("buffered_LSTM", Recurring(nn.LSTM, 1, buffered=True))
export("window", Recurring(nn.LSTM, 2))
export("unrolled", Unrolled(nn.GRU, 2))
export("rnn", Remembering(nn.RNN, 1))
for kind, parts in ((nn.LSTMCell, "hc"), (nn.GRUCell, "h")):
    export(f"buffered_{kind.__name__}", Cell(kind, 1))
    export(f"window_{kind.__name__}", Cell(kind, 2))
    export(f"remembering_{kind.__name__}", RememberingCell(kind, parts))
export("gated", Squashed(Gated()))

(FOLDER / "run").mkdir()
weights = Squashed().state_dict()
checkpoint = {"actor_state_dict": weights, "optimizer_state_dict": {}, "iter": 9, "infos": None}
for step in (9, 10):
    torch.save(checkpoint, FOLDER / "run" / f"model_{step}.pt")
torch.save(checkpoint, FOLDER / "old.pt", _use_new_zipfile_serialization=False)
torch.save(weights, FOLDER / "series" / "weights.pth")
torch.jit.trace(Squashed(), torch.zeros(1, OBS)).save(FOLDER / "script.pt")
torch.export.save(torch.export.export(Squashed(), (torch.zeros(1, OBS),)), FOLDER / "program.pt2")
