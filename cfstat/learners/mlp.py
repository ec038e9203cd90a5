"""A multilayer perceptron, trained with torch and stored as numpy arrays so that prediction does not need torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
lazy import torch

from cfstat import tuning
from cfstat.core.errors import DataError, require_count, require_proportion
from cfstat.data.trajectories import Array
from cfstat.learners.base import Learner, require_positive

_BLOCK_SIZE = 512  # rows per block, so that the hidden activations fit in the CPU cache


@dataclass(frozen=True, eq=False)
class Network:
    """A ReLU network, held constant beyond the range of its training inputs."""

    layers: tuple[Array, ...]  # weight, bias, weight, bias, ...
    low: Array
    high: Array
    centre: Array
    input_scale: Array
    target_scale: Array
    losses: Array  # (epochs, 2): training and validation loss, as shares of the targets' variance

    def predict(self, inputs: Array) -> Array:
        scaled = np.array(inputs.T, dtype=float, order="C")  # transposed, since numpy is slow along a short axis
        np.minimum(np.maximum(scaled, self.low[:, None], out=scaled), self.high[:, None], out=scaled)
        augmented = np.ones((len(scaled) + 1, len(inputs)), dtype=np.float32)
        augmented[:-1] = (scaled - self.centre[:, None]) / self.input_scale[:, None]
        first_layer, *later_layers = self._affine_matrices
        outputs = np.empty((len(self.target_scale), len(inputs)))
        # np.maximum is faster with an array operand than with a scalar.
        zeros = [
            np.zeros((matrix.shape[1], min(_BLOCK_SIZE, len(inputs))), dtype=np.float32) for matrix in later_layers
        ]
        for start in range(0, len(inputs), _BLOCK_SIZE):
            activations = first_layer @ augmented[:, start : start + _BLOCK_SIZE]
            for matrix, zero in zip(later_layers, zeros):
                activations = matrix @ np.maximum(activations, zero[:, : activations.shape[1]], out=activations)
            outputs[:, start : start + _BLOCK_SIZE] = activations[:-1]
        return outputs.T * self.target_scale

    @cached_property
    def _affine_matrices(self) -> list[Array]:
        """One augmented matrix per layer; a final constant unit of 1 multiplies the biases."""
        return [
            np.block([[weight.T, bias[:, None]], [np.zeros(len(weight)), 1]]).astype(np.float32)
            for weight, bias in zip(self.layers[::2], self.layers[1::2])
        ]

    def build_loss_table(self, name: str) -> pd.DataFrame:
        """Return the training and validation loss by epoch, with `name` in the "network" column."""
        epochs = np.arange(1, len(self.losses) + 1)
        training, validation = self.losses.T
        return pd.DataFrame({"network": name, "epoch": epochs, "training": training, "validation": validation})


@dataclass(frozen=True, kw_only=True)
class NN(Learner):
    """Settings for ``model="nn"``: an MLP fitted to the linear fit's residuals. Also accepts the settings of `LM`.

    Parameters
    ----------
    hidden : tuple of int
        Widths of the hidden layers.
    epochs : int
        Maximum number of passes over the training rows.
    learning_rate : float
        Adam's step size.
    batch_size : int
        Number of rows per gradient step.
    validation : float
        Fraction of people held out to compute the validation loss. If 0, all epochs are run.
    early_stopping : bool
        Stop after `patience` epochs in a row that lower the validation loss by no more than the share `min_delta`,
        and keep the best weights.
    patience : int
    min_delta : float
    standardize : bool
        Centre and scale the inputs. Targets are always scaled.
    one_hot : bool
        Give a transition network one input for each action, not the action's number.
    device : str
        The torch device for training, such as ``"cpu"`` or ``"cuda"``.

    Examples
    --------
    >>> NN(hidden=[32, 32]).hidden
    (32, 32)
    """

    min_ensemble_weight: ClassVar[float] = 0.05  # positive, so that the settings always affect the result, as in PyCFRL
    hidden: tuple[int, ...] = (64, 64)
    epochs: int = 200
    learning_rate: float = 0.005
    batch_size: int = 512
    validation: float = 0.2
    early_stopping: bool = True
    patience: int = 10
    min_delta: float = 0.0005
    standardize: bool = True
    one_hot: bool = True
    device: str = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hidden, list | tuple | np.ndarray):
            raise DataError(f"hidden={self.hidden!r} must list the widths of the layers, such as (64, 64).")
        for width in self.hidden:
            require_count("a hidden width", width)
        object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))
        object.__setattr__(self, "device", str(self.device))
        for name in ("epochs", "batch_size", "patience"):
            require_count(name, getattr(self, name))
        require_positive("learning_rate", self.learning_rate)
        require_proportion("validation", self.validation, zero=True)
        if not isinstance(self.min_delta, Real) or not self.min_delta >= 0:
            raise DataError(f"min_delta={self.min_delta!r} must be a number, at least 0.")

    @property
    def name(self) -> str:
        return "nn"

    def splits(self, units: Any, rng: np.random.Generator, folds: int) -> list[Array]:
        """Return a single validation mask; with early stopping, in-sample and held-out residuals are similar in
        size.
        """
        return [units.draw_validation_set(self.validation, rng)]

    def fit(self, inputs: Array, response: Array, weights: Array, *, held_out: Array, seed: int) -> Network:
        low = inputs.min(axis=0)
        high = inputs.max(axis=0)
        centre = inputs.mean(axis=0)
        spread = np.where(high > low, inputs.std(axis=0), 1.0)
        if not self.standardize:
            centre = np.zeros_like(centre)
            spread = np.ones_like(spread)
        weights = weights / np.maximum(weights.mean(axis=0), 1e-300)
        scale = np.sqrt((weights * response**2).mean(axis=0)) + 1e-300
        data = (inputs - centre) / spread, response / scale, weights
        with _configure_torch(self.device):
            layers, losses = self._train_network(data, held_out, np.random.default_rng(seed))
        if not np.isfinite(losses[:, 0]).all():
            raise DataError(
                f"The network's loss overflowed with learning_rate={self.learning_rate}. Lower learning_rate."
            )
        return Network(layers, low, high, centre, spread, scale, losses)

    def _train_network(
        self, data: tuple[Array, ...], held_out: Array, rng: np.random.Generator
    ) -> tuple[tuple[Array, ...], Array]:
        """Minimise the weighted squared error with Adam; return the layers and the losses, shape (epochs, 2).

        Validation and the returned layers use a running average of the parameters.
        """
        training, validation = (
            [torch.tensor(array[rows], dtype=torch.float32, device=self.device) for array in data]
            for rows in (~held_out, held_out)
        )
        widths = [data[0].shape[1], *self.hidden, data[1].shape[1]]
        network, averaged_network = (_build_network(widths, rng).to(self.device) for _ in range(2))
        parameters = list(network.parameters())
        averaged_parameters = [parameter.requires_grad_(False) for parameter in averaged_network.parameters()]
        optimizer = torch.optim.Adam(parameters, lr=self.learning_rate, fused=True)
        use_early_stopping = held_out.any() and self.early_stopping
        row_count = len(training[0])

        def compute_loss(model: Any, x: Any, y: Any, w: Any) -> Any:
            return (w * (model(x) - y) ** 2).mean()

        losses = []
        best_loss = np.inf
        epochs_without_improvement = 0
        step_count = 0
        best_parameters = averaged_parameters
        for _ in range(self.epochs):
            # With early stopping, an epoch has at most SAMPLE_ROWS rows, so large tables are validated more often.
            order = torch.as_tensor(
                rng.permutation(row_count)[: tuning.SAMPLE_ROWS if use_early_stopping else row_count]
            )
            total_loss = 0.0
            for batch in zip(*(array[order].split(self.batch_size) for array in training)):
                optimizer.zero_grad()
                batch_loss = compute_loss(network, *batch)
                batch_loss.backward()
                optimizer.step()
                step_count += 1
                for mean, parameter in zip(averaged_parameters, parameters):
                    mean.lerp_(
                        parameter.detach(),
                        tuning.WEIGHT_AVERAGING_DIVISOR / (step_count + tuning.WEIGHT_AVERAGING_DIVISOR - 1),
                    )
                total_loss += batch_loss.detach() * len(batch[0])
            validation_loss = float(compute_loss(averaged_network, *validation)) if held_out.any() else np.nan
            losses.append((float(total_loss) / len(order), validation_loss))
            epochs_without_improvement = (
                0 if validation_loss < best_loss * (1 - self.min_delta) else epochs_without_improvement + 1
            )
            if use_early_stopping and validation_loss < best_loss:
                best_loss = validation_loss
                best_parameters = [parameter.clone() for parameter in averaged_parameters]
            if use_early_stopping and epochs_without_improvement >= self.patience:
                break
        return tuple(parameter.cpu().numpy().T.astype(np.float64) for parameter in best_parameters), np.array(losses)


def _build_network(widths: list[int], rng: np.random.Generator) -> Any:
    """Build a ReLU network with layer sizes `widths`.

    The output layer is initialised to 0, so training starts at the linear fit. The other layers are drawn from
    `rng`, which leaves torch's global random state unchanged.
    """
    modules = []
    for layer_number, (fan_in, fan_out) in enumerate(pairwise(widths), start=2):
        layer = torch.nn.Linear(fan_in, fan_out, device="meta")
        weight_sd = (layer_number < len(widths)) / np.sqrt(fan_in)
        layer.weight, layer.bias = (
            torch.nn.Parameter(torch.tensor(rng.normal(0, sd, shape), dtype=torch.float32))
            for sd, shape in ((weight_sd, (fan_out, fan_in)), (weight_sd / 2, fan_out))
        )
        modules += [layer, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1])


@contextmanager
def _configure_torch(device: str) -> Iterator[None]:
    """Validate `device` and limit torch to one thread, which is faster here and independent of the core count."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DataError(f"torch cannot use device={device!r}: {str(error).splitlines()[0]}") from None
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(thread_count)
