"""Measures how much an error in each weight costs, by one pass forwards and one backwards for each input.

A vector that a matrix is applied to has an *importance*: the squared length of the gradient of its result.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.core.errors import GateError
from exportgate.make.quantising.costs import ACTIVATION_BLOCKS, NARROWEST_BLOCK, STEP_VARIANCE_DIVISOR, Sensitivity
from exportgate.make.quantising.differentiable import STANDARDISED, DifferentiableModel
from exportgate.make.quantising.matrix_uses import MatrixUse, MatrixWatcher, ParameterMatrix
from exportgate.pipelines.items import Item

_FEWEST_INPUTS = 4
# A narrow model needs no more vectors than this many times its width.
_VECTORS_PER_CHANNEL = 8
_INT8_MAX = 127


@dataclass
class GradientSums:
    """Sums over the vectors that one matrix was applied to."""

    # For each output, the square of its gradient.
    outputs: Tensor
    # For each input, its square times the vector's importance.
    inputs: Tensor
    # For each column of a table, the square of its gradient.
    columns: Tensor
    # [ACTIVATION_BLOCKS, inputs]: the variance of each input's rounding to 8 bits, times the vector's importance.
    activation_noise: Tensor
    vectors: int = 0
    # Whether the matrix was ever a factor of a product.
    multiplied: bool = False

    @classmethod
    def zeros(cls, matrix: ParameterMatrix) -> "GradientSums":
        """Return the sums of a matrix that has met no vector yet."""
        height, width = matrix.rows.shape
        return cls(
            torch.zeros(height), torch.zeros(width), torch.zeros(width), torch.zeros(len(ACTIVATION_BLOCKS), width)
        )


@dataclass(frozen=True)
class MeasuredProduct:
    """One product with a matrix, and the importance of each of its vectors."""

    matrix: ParameterMatrix
    importances: Tensor


@dataclass
class SensitivityMeasurement:
    """What running some inputs has shown of a model's matrices."""

    sums: dict[ParameterMatrix, GradientSums] = field(default_factory=dict)
    # The inputs that were run, and for each its products in order.
    items: list[Item] = field(default_factory=list)
    products: list[list[MeasuredProduct]] = field(default_factory=list)
    # How many rows of logits, or vectors, the model gave for them.
    answers: int = 0
    # Whether some gradient could not be had, so that a matrix's cost is only the error in its own result.
    guessed: bool = False

    def sensitivity(self, matrix: ParameterMatrix) -> Sensitivity:
        """Return what errors in the matrix add to the mean loss of an answer."""
        sums = self.sums[matrix]
        # The loss is half a square: see `_random_projection`.
        per_answer = 0.5 / self.answers
        outputs = sums.outputs / sums.outputs.sum().clamp_min(1e-30)
        inputs = sums.inputs * per_answer
        columns = sums.columns * per_answer / len(outputs)
        activations = torch.zeros(len(ACTIVATION_BLOCKS))
        if sums.multiplied:
            activations = sums.activation_noise @ (outputs @ matrix.rows.square()) * per_answer
        return Sensitivity(outputs.numpy(), inputs.numpy(), columns.numpy(), activations.numpy())


def measure_sensitivity(
    model: DifferentiableModel, items: Iterable[Item], vectors: int, tell: Callable[[str], None]
) -> SensitivityMeasurement:
    """Run the inputs until the model's matrices have met that many `vectors` on average, or the inputs run out."""
    meter = _SensitivityMeter(model)
    with _without_denormals():
        for number, item in enumerate(items, 1):
            tell(f"measuring sensitivity, input {number}")
            meter.run(item)
            if number >= _FEWEST_INPUTS and meter.has_met(vectors):
                break
    return meter.measurement


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Take denormal numbers as 0. Squares of small gradients are such, and arithmetic on them is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _SensitivityMeter:
    """Adds one input after another to a measurement."""

    def __init__(self, model: DifferentiableModel) -> None:
        self.measurement = SensitivityMeasurement()
        self._model = model
        self._generator = torch.Generator().manual_seed(0)
        # Adding this to a result gives it a gradient, though no weight has one.
        self._zero = torch.zeros((), requires_grad=True)
        # The products of the input that is running.
        self._products: list[MeasuredProduct] = []
        # How many vectors each matrix has been applied to. A table that is only looked up is not here.
        self._vectors_met = Counter[ParameterMatrix]()

    def run(self, item: Item) -> None:
        """Add one input to the measurement. If the model turns out to give no gradients, start again without them."""
        outputs = self._forward(item)
        if not all(values.isfinite().all() for values in outputs.values()):
            raise GateError(f"the source's output for {item.name} is not finite, so it cannot be calibrated.")
        projection = _random_projection(outputs, self._generator)
        if not self.measurement.guessed:
            try:
                projection.backward()  # type: ignore[no-untyped-call]
            except RuntimeError as error:
                print(f"no gradients: {error}")
                self.measurement = SensitivityMeasurement(guessed=True)
                self._vectors_met.clear()
                self._forward(item)
        main_output = next(iter(outputs.values()))
        self.measurement.answers += main_output.numel() // main_output.shape[-1]
        self.measurement.items.append(item)
        self.measurement.products.append(_in_one_allocation(self._products))

    def has_met(self, vectors: int) -> bool:
        """Return whether the average weight has met that many vectors, or as many as a narrow model needs."""
        if not self._vectors_met:
            return False
        widest = max(matrix.rows.shape[1] for matrix in self._vectors_met)
        weights = sum(matrix.rows.numel() for matrix in self._vectors_met)
        multiplications = sum(met * matrix.rows.numel() for matrix, met in self._vectors_met.items())
        return multiplications >= min(vectors, _VECTORS_PER_CHANNEL * widest) * weights

    def _forward(self, item: Item) -> dict[str, Tensor]:
        self._products = []
        with torch.set_grad_enabled(not self.measurement.guessed), MatrixWatcher(self._model.matrices, self._on_use):
            return self._model.outputs(item)

    def _on_use(self, use: MatrixUse, call: Callable[[], Tensor]) -> Tensor:
        result = call() + self._zero
        if use.matrix not in self.measurement.sums:
            self.measurement.sums[use.matrix] = GradientSums.zeros(use.matrix)
        sums = self.measurement.sums[use.matrix]
        # These are filled in when the gradient arrives.
        importances = torch.zeros(result.numel() // result.shape[use.axis])
        if use.kind == "product":
            sums.multiplied = True
            self._products.append(MeasuredProduct(use.matrix, importances))
        if use.kind != "table":
            self._vectors_met[use.matrix] += len(importances)

        add_gradient = partial(_add_gradient, sums, use, importances)
        if self.measurement.guessed:
            # With this in place of a gradient, an error costs its size relative to the result.
            add_gradient(torch.ones_like(result) / result.norm(dim=use.axis, keepdim=True).clamp_min(1e-6))
        elif result.requires_grad:
            result.register_hook(add_gradient)  # type: ignore[no-untyped-call]
        return result


def _in_one_allocation(products: list[MeasuredProduct]) -> list[MeasuredProduct]:
    """Return the same products, with their importances copied into one tensor.

    Made during a pass, the small tensors lie among its activations, and would keep the heap from reusing that space.
    """
    if not products:
        return []
    importances = [product.importances for product in products]
    copies = torch.split(torch.cat(importances), [len(each) for each in importances])
    return [MeasuredProduct(product.matrix, copy) for product, copy in zip(products, copies, strict=True)]


def _random_projection(outputs: Mapping[str, Tensor], generator: torch.Generator) -> Tensor:
    """Return a random weighted sum of the outputs, the squares of whose gradients are the Fisher information.

    When the outputs change a little, half the square of this sum's change is on average the loss: the KL divergence of
    logits, and one minus the cosine of a vector.
    """
    total = torch.zeros(())
    for name, values in outputs.items():
        # A single logit is a choice between itself and 0.
        if values.shape[-1] == 1 and not name.startswith(STANDARDISED):
            values = functional.pad(values, (1, 0))
        # Each starts as 1 or -1.
        factors = torch.empty(values.shape).bernoulli_(generator=generator).mul_(2).sub_(1)
        if "logits" in name:
            probabilities = values.detach().softmax(-1)
            factors *= probabilities.sqrt()
            factors -= probabilities * factors.sum(-1, keepdim=True)
        elif name.startswith(STANDARDISED):
            factors /= values.shape[-1] ** 0.5
        else:
            factors /= values.detach().norm(dim=-1, keepdim=True).clamp_min(1e-12)
        total = total + torch.dot(values.flatten(), factors.flatten())
    return total


def _add_gradient(sums: GradientSums, use: MatrixUse, importances: Tensor, gradient: Tensor | None) -> None:
    """Add the gradient of one use's result to its matrix's sums, and to the `importances` of the use's vectors."""
    if gradient is None or len(importances) == 0:
        return
    squared_gradients = use.vectors(gradient).square().nan_to_num_(0, 0)
    sums.vectors += len(importances)
    if use.kind == "table":
        sums.columns += squared_gradients.sum(0)
        return
    importances += squared_gradients.sum(1)
    sums.outputs += squared_gradients.sum(0)
    squared_inputs = use.vectors(use.inputs).square()
    if use.kind == "kernel":
        sums.inputs += importances.sum() * _kernel_input_squares(squared_inputs, len(sums.inputs))
    else:
        sums.inputs += importances @ squared_inputs
        _add_activation_noise(sums, squared_inputs, importances)


def _kernel_input_squares(squared_inputs: Tensor, kernel_width: int) -> Tensor:
    """Return the mean square of what each column of a flattened kernel is multiplied by."""
    by_channel = squared_inputs.mean(0)
    taps, remainder = divmod(kernel_width, len(by_channel))
    # In a grouped convolution the columns are not those of single channels.
    if remainder:
        return by_channel.mean()
    return by_channel.repeat_interleave(taps)


def _add_activation_noise(sums: GradientSums, squared_inputs: Tensor, importances: Tensor) -> None:
    """Add the variance of rounding the inputs to 8 bits, where each block's largest value sets its step."""
    vectors, width = squared_inputs.shape
    padded = functional.pad(squared_inputs, (0, -width % max(ACTIVATION_BLOCKS)))
    narrow_peaks = padded.view(vectors, -1, NARROWEST_BLOCK).amax(2)
    for noise, block in zip(sums.activation_noise, ACTIVATION_BLOCKS, strict=True):
        if block:
            peaks = narrow_peaks.view(vectors, -1, block // NARROWEST_BLOCK).amax(2)
        else:
            peaks = narrow_peaks.max().expand_as(narrow_peaks)
        by_input = (importances @ peaks).repeat_interleave(block or NARROWEST_BLOCK)[:width]
        noise += by_input / (STEP_VARIANCE_DIVISOR * _INT8_MAX**2)
