"""Minibatch training with AdamW."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.training.cuda_graphs import CUDAGraphRunner
from botorch_opuq.training.soap import SOAP_BETAS, SOAPPhase, SOAPPreconditioner, get_soap_phase
from botorch_opuq.utils.validation import check_count

# The default schedule. All four values are empirical compromises between error and fit time.
_DEFAULT_LEARNING_RATE = 3e-3
_DEFAULT_STEP_COUNT = 1200
_MIN_EPOCH_COUNT = 12
_WARMUP_FRACTION = 0.05

# The defaults of `torch.optim.AdamW`.
_ADAM_BETAS = (0.9, 0.999)

# Divergence handling (empirical). Each check synchronises with the device, so there are few.
_DIVERGENCE_CHECK_COUNT = 10
_DIVERGENCE_LOSS_RATIO = 100
_MAX_ATTEMPT_COUNT = 3
_RETRY_LEARNING_RATE_FACTOR = 0.1


@dataclass(frozen=True)
class Adam:
    """The training configuration of a network.

    Attributes:
        epochs: The number of passes over the data. By default 12, or as many more as give 1,200
            steps; after a warm start, it shrinks with the fraction of the data that is new.
        batch_size: The number of runs per step; None for full-batch training.
        rate: The peak learning rate of a linear warm-up followed by a cosine decay, or a tuple of
            learning rates that each apply to an equal fraction of the steps. By default the
            architecture's own, or 0.003.
        decay: The decoupled weight decay.
        precondition: Whether to run Adam in the eigenbases of each weight matrix's gradient
            covariance (SOAP). It lowers the error on dense networks with large batches.
    """

    epochs: int | None = None
    batch_size: int | None = 8
    rate: float | tuple[float, ...] | None = None
    decay: float = 0.05
    precondition: bool = False

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_count(self.epochs, "epochs")
        if self.batch_size is not None:
            check_count(self.batch_size, "batch_size")
        rates = self.rate if isinstance(self.rate, tuple) else (self.rate,)
        if not (rates and all(rate is None or rate > 0 for rate in rates)):
            raise ValueError(
                f"Expected `rate` to be positive, or a tuple of positive values, got {self.rate}. "
                "Pass None for the default."
            )
        if not self.decay >= 0:
            raise ValueError(
                f"Expected `decay` to be at least 0, got {self.decay}. "
                "Pass 0 to disable weight decay."
            )

    def minimize_loss(
        self,
        parameters: Iterable[Tensor],
        compute_loss: Callable[[Tensor], Tensor],
        row_indices: Tensor,
        step_fraction: float = 1.0,
        learning_rate_factor: float = 1.0,
    ) -> None:
        """Minimise a loss in place, with a new optimiser.

        After a divergence, training restarts from the initial parameters at a tenth of the
        learning rate.

        Args:
            parameters: The leaf tensors to update. They do not require gradients afterwards.
            compute_loss: Maps a minibatch of `row_indices` to the scalar loss.
            row_indices: The `n` indices of the training rows, on the parameters' device.
            step_fraction: The multiplier of the number of steps.
            learning_rate_factor: The multiplier of the learning rate.

        Raises:
            FloatingPointError: If every attempt diverges.
        """
        trainable = [parameter for parameter in parameters if parameter.numel()]
        initial_values = [parameter.detach().clone() for parameter in trainable]
        batch_count = math.ceil(len(row_indices) / (self.batch_size or len(row_indices)))
        epoch_count = self.epochs or max(_MIN_EPOCH_COUNT, _DEFAULT_STEP_COUNT / batch_count)
        step_count = math.ceil(epoch_count * batch_count * step_fraction)
        for attempt in range(_MAX_ATTEMPT_COUNT):
            factor = learning_rate_factor * _RETRY_LEARNING_RATE_FACTOR**attempt
            if self._try_training(
                trainable, compute_loss, row_indices, step_count, batch_count, factor
            ):
                return
            for parameter, initial_value in zip(trainable, initial_values, strict=True):
                parameter.data.copy_(initial_value)
        raise FloatingPointError(
            f"Training diverged in all {_MAX_ATTEMPT_COUNT} attempts, the last at {factor:.2g} "
            "times the learning rate. Check that the network gives finite outputs and gradients."
        )

    @torch.enable_grad()
    def _try_training(
        self,
        parameters: list[Tensor],
        compute_loss: Callable[[Tensor], Tensor],
        row_indices: Tensor,
        step_count: int,
        batch_count: int,
        learning_rate_factor: float,
    ) -> bool:
        """Run the schedule once, and return False if the loss on the first batch diverges."""
        for parameter in parameters:
            parameter.requires_grad_(True)
        training_step = _TrainingStep(self, parameters, compute_loss, row_indices.device)
        graph_runner = CUDAGraphRunner(training_step)
        check_interval = math.ceil(step_count / _DIVERGENCE_CHECK_COUNT)
        is_stable = True
        for step in range(step_count):
            if step % batch_count == 0:
                batches = _sample_batches(row_indices, batch_count)
            learning_rate = self._compute_learning_rate((step + 0.5) / step_count)
            training_step.learning_rate.fill_(learning_rate_factor * learning_rate)
            phase = get_soap_phase(step) if training_step.preconditioners else SOAPPhase.PROJECT
            # The eigendecomposition synchronises with the device, so a graph cannot capture it.
            run_step = training_step if phase is SOAPPhase.UPDATE_BASES else graph_runner
            loss = run_step(batches[step % batch_count], phase=phase)
            if step == 0:
                first_batch = batches[0]
                max_loss = _DIVERGENCE_LOSS_RATIO * (abs(float(loss)) + 1)
            if step == step_count - 1 or (step + 1) % check_interval == 0:
                with torch.no_grad():
                    is_stable = float(compute_loss(first_batch)) < max_loss
                if not is_stable:
                    break
        for parameter in parameters:
            parameter.requires_grad_(False)
        return is_stable

    def _compute_learning_rate(self, progress: float) -> float:
        """Evaluate the schedule at `progress`, the completed fraction of the steps."""
        if isinstance(self.rate, tuple):
            return self.rate[int(progress * len(self.rate))]
        warmup_factor = progress / _WARMUP_FRACTION
        cosine_factor = (1 + math.cos(math.pi * progress)) / 2
        return (self.rate or _DEFAULT_LEARNING_RATE) * min(warmup_factor, cosine_factor)


class _TrainingStep:
    """One AdamW update, with its optimiser state.

    Attributes:
        learning_rate: A scalar tensor, so that a captured CUDA graph reads its current value.
        preconditioners: One for each parameter that SOAP applies to.
    """

    def __init__(
        self,
        config: Adam,
        parameters: list[Tensor],
        compute_loss: Callable[[Tensor], Tensor],
        device: torch.device,
    ) -> None:
        self.compute_loss = compute_loss
        self.weight_decay = config.decay
        self.learning_rate = torch.zeros((), dtype=torch.float32, device=device)
        self.preconditioners: list[SOAPPreconditioner] = []
        optimized_tensors = []
        for parameter in parameters:
            if config.precondition and SOAPPreconditioner.supports_parameter(parameter):
                preconditioner = SOAPPreconditioner(parameter)
                self.preconditioners.append(preconditioner)
                optimized_tensors.append(preconditioner.projected_update)
            else:
                optimized_tensors.append(parameter)
        self.optimizer = torch.optim.AdamW(
            optimized_tensors,
            lr=self.learning_rate,
            betas=SOAP_BETAS if config.precondition else _ADAM_BETAS,
            weight_decay=config.decay,
            fused=not any(parameter.is_complex() for parameter in parameters),
            capturable=device.type == "cuda",
        )

    def __call__(self, batch: Tensor, phase: SOAPPhase) -> Tensor:
        """Update the parameters on the row indices `batch`, and return the loss before it."""
        loss = self.compute_loss(batch)
        loss.backward()
        for preconditioner in self.preconditioners:
            adam_state = self.optimizer.state[preconditioner.projected_update]
            preconditioner.project_gradient(phase, adam_state)
        self.optimizer.step()
        for preconditioner in self.preconditioners:
            preconditioner.apply_update(1 - self.learning_rate * self.weight_decay)
        self.optimizer.zero_grad()
        return loss.detach()


def _sample_batches(row_indices: Tensor, batch_count: int) -> tuple[Tensor, ...]:
    """Split `row_indices` into one epoch's minibatches. A single batch is not shuffled."""
    if batch_count == 1:
        return (row_indices,)
    permutation = torch.randperm(len(row_indices), device=row_indices.device)
    return row_indices[permutation].tensor_split(batch_count)
