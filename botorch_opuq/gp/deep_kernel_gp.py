"""Fitting of the deep-kernel GP, and the operations that update a fitted one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_opuq.data.input_encoder import InputSelection, is_sampled_function
from botorch_opuq.data.parameter_transforms import get_fixed_exponents
from botorch_opuq.gp.covariance import KernelEmbedding
from botorch_opuq.gp.cross_fitting import (
    FOLD_COUNT,
    CrossValidationResiduals,
    estimate_ensemble_error_ratio,
    train_covariance_parameters,
    train_cross_fitted_members,
)
from botorch_opuq.gp.error_modes import ErrorModes
from botorch_opuq.gp.input_selection import select_inputs
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.gp.level_validation import cross_validate_levels
from botorch_opuq.gp.marginal_likelihood import KernelTrainingData
from botorch_opuq.gp.means import MEAN_NETWORK_COUNT, NeuralMean, NeuralMeanTrainer
from botorch_opuq.gp.posterior_process import GPPosteriorProcess
from botorch_opuq.gp.solvers import GPSolveResult, solve_exact, solve_sparse
from botorch_opuq.gp.state import GPState
from botorch_opuq.gp.sweeps import find_sweep
from botorch_opuq.gp.variance_calibration import (
    LogVarianceRegression,
    VarianceCalibration,
    calibrate_variance,
)
from botorch_opuq.training.adam import Adam
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.seeding import fork_seeded_rng, sample_seed

MAX_INDUCING_POINTS = 2048
"""Empirical: bounds the cubic cost of a solve. More runs use `solve_sparse` and a neural mean."""


@dataclass(frozen=True)
class _GPConstants:
    """Empirical settings of the fit."""

    # Fewer runs would leave under two held-out runs for the covariance parameters.
    min_runs_for_neural_mean: int = 2 * FOLD_COUNT
    # The leading modes carry most of the mean networks' difference; the limit bounds its cost.
    max_disagreement_modes: int = 64
    # Relative to the total variance. A smaller nugget also arises on noise-free runs.
    min_detectable_noise_variance: float = 1e-6


_CONSTANTS = _GPConstants()


class DeepKernelGP(GPState):
    """A GP from `p` input values to `r` mode coefficients, which share one `DeepKernel`.

    `fit` gives the uncalibrated posterior and its cross-validation residuals. A calibration is
    computed from those separately, and takes effect through `set_variance_calibration` and
    `whiten_outputs`.

    Args:
        kernel_config: The terms of the kernel.
    """

    def __init__(self, kernel_config: KernelConfig) -> None:
        super().__init__(kernel_config, MAX_INDUCING_POINTS)

    def evaluate_at(self, inputs: Tensor) -> GPPosteriorProcess:
        """Return the posterior at `... x q x p` inputs in the user's units."""
        return GPPosteriorProcess(self, inputs)

    def compute_prior_covariance(self, inputs: Tensor) -> Tensor:
        """Return the `n x n` kernel matrix of `n x p` inputs, without the nugget."""
        process = self.evaluate_at(inputs)
        gram_matrix = process.scaled_inputs @ process.scaled_inputs.T
        return process.hyperparameters.compute_covariance(
            process.embedding, process.embedding, gram_matrix
        )

    def compute_input_projection(self) -> Tensor:
        """Return the `p x k` linear map of the inputs that weights them by their relevance."""
        encoder = self.input_encoder
        if encoder.is_reduced:
            return encoder.components / encoder.scale[:, None]
        return torch.diag(self.kernel.log_ard_weights.detach().mean((0, 1)).exp() / encoder.scale)

    def fit(
        self,
        inputs: Tensor,
        targets: Tensor,
        noise_variances: Tensor | None,
        *,
        channel_count: int | None,
        cross_fit: bool = True,
        training_config: Adam | None = None,
        neural_mean: NeuralMean | None = None,
    ) -> CrossValidationResiduals:
        """Train the kernel and solve for the posterior. Any previous calibration is discarded.

        Args:
            inputs: `n x p`, in the user's units.
            targets: `n x r` float64 coefficients with a total variance of about 1.
            noise_variances: `n` known noise variances, summed over the modes, or None.
            channel_count: The number of channels if the inputs are functions; None for parameters.
            cross_fit: Whether to account for the kernel's training on the runs. If False, the
                result is the plain LOO residuals, all flagged as held out.
            training_config: If given, a neural mean is trained with these settings. More than
                `max_inducing_points` runs get a neural mean in any case.
            neural_mean: A mean for `targets`, already trained by `build_mean_trainer`'s result.

        Returns:
            The residuals of the `n` runs.
        """

        def fit_selection(
            gp: DeepKernelGP, selection: InputSelection | None
        ) -> CrossValidationResiduals:
            if neural_mean is None:
                gp.input_encoder.fit(inputs, channel_count, selection)
            return gp._fit_encoded_inputs(
                inputs,
                targets,
                noise_variances,
                channel_count,
                cross_fit,
                training_config,
                neural_mean,
            )

        selections = self._propose_selections(inputs, targets if neural_mean is None else None)
        if len(selections) == 1:
            return fit_selection(self, selections[0])
        # The pilot GP has no warp, so it also favours transforms that harm this model. They are
        # kept only if they lower its cross-validation error, on the same folds.
        seed = sample_seed()
        untransformed_gp = copy.deepcopy(self)
        with fork_seeded_rng(seed, inputs.device):
            residuals = fit_selection(self, selections[0])
        with fork_seeded_rng(seed, inputs.device):
            untransformed_residuals = fit_selection(untransformed_gp, selections[1])
        if residuals.mean_held_out_norm < untransformed_residuals.mean_held_out_norm:
            return residuals
        self.load_state_dict(untransformed_gp.state_dict())
        return untransformed_residuals

    def _fit_encoded_inputs(
        self,
        inputs: Tensor,
        targets: Tensor,
        noise_variances: Tensor | None,
        channel_count: int | None,
        cross_fit: bool,
        training_config: Adam | None,
        neural_mean: NeuralMean | None,
    ) -> CrossValidationResiduals:
        """Do the work of `fit`, with an input encoder that is already fitted."""
        encoded_inputs, squared_norms = self._encode_inputs(inputs)
        if neural_mean is None:
            neural_mean = self._train_neural_mean(encoded_inputs, targets, training_config)
        if neural_mean is not None:
            targets = targets - neural_mean.evaluate_at(self.kernel, encoded_inputs)
        sweep = None
        is_exact = neural_mean is None and len(inputs) <= self.max_inducing_points
        if is_exact and self.input_encoder.has_parameters and not self.input_encoder.is_reduced:
            sweep = find_sweep(inputs, encoded_inputs, self.kernel.config.parameters)
        data = KernelTrainingData(
            lambda rows: self.input_encoder(inputs[rows]),
            encoded_inputs,
            targets,
            noise_variances,
            sweep,
        )
        fold_indices = None
        if neural_mean is None:
            fold_indices = train_cross_fitted_members(
                self.kernel, data, is_pca_reduced=self.input_encoder.is_reduced
            )
        else:
            train_covariance_parameters(self.kernel, data, neural_mean.held_out_rows)

        if noise_variances is None:
            noise_variances = torch.zeros_like(squared_norms)
        hidden_units = self.kernel.compute_hidden_units(encoded_inputs)
        member_embeddings = self.kernel.embed_inputs(encoded_inputs, squared_norms, hidden_units)
        pooled_embedding = self.kernel.pool_embeddings(member_embeddings)
        self._select_inducing_points(inputs, pooled_embedding)
        solution = self._solve_posterior(inputs, pooled_embedding, noise_variances, targets)
        self._store_posterior(solution, noise_variances, neural_mean)
        self._reset_variance_calibration(inputs)
        # With a neural mean, the calibrated band energies of function inputs replace the support.
        has_band_energies = neural_mean is not None and channel_count is not None
        if self.kernel.config.use_support and not has_band_energies:
            self.support.fit(self.input_encoder, inputs)

        residuals = solution.loo_residuals
        is_held_out = torch.ones_like(squared_norms, dtype=torch.bool)
        if cross_fit and neural_mean is not None:
            is_held_out = torch.zeros_like(is_held_out).index_fill(0, neural_mean.held_out_rows, 1)
        elif cross_fit and fold_indices is not None and len(self.inducing_points) == len(inputs):
            residuals = self._compute_cross_fitted_residuals(
                member_embeddings, noise_variances, targets, fold_indices, residuals
            )
        loo_errors = CrossValidationResiduals(residuals, solution.loo_variances, is_held_out)
        if sweep is None:
            return loo_errors
        level_errors = cross_validate_levels(sweep.levels, encoded_inputs, solution, loo_errors)
        self.support.set_levels(sweep.levels, level_errors.level_stds)
        return level_errors.loo_errors if cross_fit else loo_errors

    def build_mean_trainer(
        self, inputs: Tensor, channel_count: int | None, training_config: Adam | None
    ) -> NeuralMeanTrainer:
        """Fit the input encoder and reset the kernel, to train a mean before `fit` is called.

        Args:
            inputs: `n x p`, in the user's units.
            channel_count: The number of channels if the inputs are functions; None for parameters.
            training_config: The optimiser settings, or None for the defaults.

        Returns:
            A trainer of this GP's feature networks.
        """
        (selection,) = self._propose_selections(inputs, None)
        self.input_encoder.fit(inputs, channel_count, selection)
        encoded_inputs, _ = self._encode_inputs(inputs)
        return NeuralMeanTrainer(
            self.kernel, encoded_inputs, self.input_encoder.is_reduced, training_config
        )

    def compute_variance_calibration(
        self, inputs: Tensor, loo_errors: CrossValidationResiduals, *, homoscedastic: bool
    ) -> VarianceCalibration:
        """Call `calibrate_variance` with this GP's features. The GP is not modified.

        Args:
            inputs: The `n x p` training inputs.
            loo_errors: Their residuals, of which only the norms are used.
            homoscedastic: Whether the variance scale is independent of the input.

        Returns:
            The argument of `set_variance_calibration`.
        """
        has_errors = bool(loo_errors.residuals.square().any())
        use_components = self.has_neural_mean and has_errors and not homoscedastic
        feature_chunks = []
        component_chunks = []
        for chunk in iterate_chunks(len(inputs), self.elements_per_input):
            process = self.evaluate_at(inputs[chunk])
            components = None
            if use_components:
                components = process.compute_variance_components(loo_errors.variances[chunk])
                component_chunks.append(components)
            feature_chunks.append(process.compute_log_variance_features(components))
        return calibrate_variance(
            loo_errors,
            torch.cat(feature_chunks),
            torch.cat(component_chunks) if use_components else None,
            homoscedastic=homoscedastic,
        )

    def set_variance_calibration(self, calibration: VarianceCalibration) -> None:
        """Scale all later predictive variances according to `calibration`."""
        self.component_weights = calibration.component_weights
        self._set_log_variance_regression(calibration.regression)

    def whiten_outputs(self, error_modes: ErrorModes, extrapolation_variance_scale: Tensor) -> None:
        """Change the output basis so that the errors are independent, with the GP's variance.

        Args:
            error_modes: The new basis. The previous mean equals the new mean times
                `error_modes.covariance_root.T`.
            extrapolation_variance_scale: The minimum variance scale far from the runs.
        """
        self.mean_cache = self.mean_cache @ error_modes.directions / error_modes.stds
        self.extrapolation_variance_scale = extrapolation_variance_scale

    def split_noise_from_nugget(self, max_noise_variance: float) -> None:
        """Reclassify up to `max_noise_variance` of the learnt nugget as observation noise."""
        noise_variance = (self.nugget - self.jitter).clamp_max(max_noise_variance)
        is_detectable = noise_variance > _CONSTANTS.min_detectable_noise_variance
        self.noise_variance = noise_variance * is_detectable
        self.nugget = self.nugget - self.noise_variance

    def merge_noise_into_nugget(self) -> None:
        """Reclassify all observation noise as nugget, which is part of the posterior variance."""
        self.nugget = self.nugget + self.noise_variance
        self.noise_variance = torch.zeros_like(self.noise_variance)

    def _propose_selections(
        self, inputs: Tensor, targets: Tensor | None
    ) -> Sequence[InputSelection | None]:
        """List the treatments of the inputs to try. Without `targets`, only fixed transforms."""
        parameters = self.kernel.config.parameters
        exponents = get_fixed_exponents(parameters, inputs)
        if not parameters or ((exponents == 1).all() and is_sampled_function(inputs)):
            return [None]
        if targets is None:
            return [InputSelection(exponents, torch.ones_like(exponents))]
        return select_inputs(inputs, targets, parameters)

    def _encode_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `n x k` encoded inputs and the `n` squared norms of the scaled inputs."""
        encoded_chunks = []
        norm_chunks = []
        for chunk in iterate_chunks(*inputs.shape):
            scaled_inputs = self.input_encoder(inputs[chunk])
            encoded_chunks.append(self.input_encoder.encode(scaled_inputs))
            norm_chunks.append(scaled_inputs.square().sum(1))
        return torch.cat(encoded_chunks), torch.cat(norm_chunks)

    def _train_neural_mean(
        self, encoded_inputs: Tensor, targets: Tensor, training_config: Adam | None
    ) -> NeuralMean | None:
        """Return a trained mean, or None if the prior mean is to be zero."""
        run_count = len(encoded_inputs)
        if training_config is None and run_count <= self.max_inducing_points:
            return None
        if run_count < _CONSTANTS.min_runs_for_neural_mean or not targets.any():
            return None
        trainer = NeuralMeanTrainer(
            self.kernel, encoded_inputs, self.input_encoder.is_reduced, training_config
        )
        return trainer.fit_coefficients(targets)

    def _select_inducing_points(self, inputs: Tensor, embedding: KernelEmbedding) -> None:
        """Store a random subset of the inputs and its embedding, in the order of the inputs."""
        permutation = torch.randperm(len(inputs), device=inputs.device)
        rows = permutation[: self.max_inducing_points].sort().values
        self.inducing_points = self.input_encoder(inputs[rows])
        self.squared_norms = embedding.squared_norms[rows]
        self.warped_inputs = embedding.warped_inputs[rows]
        self.features = embedding.features[rows]

    def _solve_posterior(
        self, inputs: Tensor, embedding: KernelEmbedding, noise_variances: Tensor, targets: Tensor
    ) -> GPSolveResult:
        """Solve with the pooled kernel; exactly if every input is an inducing point."""
        hyperparameters = self.kernel.compute_pooled_hyperparameters()
        gram_matrix = self.inducing_points @ self.inducing_points.T
        covariance = hyperparameters.compute_covariance(
            self.inducing_embedding, self.inducing_embedding, gram_matrix
        )
        diagonal = noise_variances + hyperparameters.nugget
        if len(self.inducing_points) == len(inputs):
            return solve_exact(covariance, diagonal, targets)
        return solve_sparse(
            covariance,
            lambda rows: self.evaluate_at(inputs[rows]).inducing_covariance,
            hyperparameters.compute_variance(embedding),
            diagonal,
            targets,
        )

    def _store_posterior(
        self, solution: GPSolveResult, noise_variances: Tensor, neural_mean: NeuralMean | None
    ) -> None:
        self.mean_cache = solution.mean_cache
        self.disagreement_weights = solution.mean_cache.new_empty(0)
        if neural_mean is not None:
            readouts = neural_mean.readout_weights
            average_readout = readouts.flatten(0, 1) / MEAN_NETWORK_COUNT
            self.mean_cache = torch.cat([solution.mean_cache, average_readout])
            leading_readouts = readouts[..., : _CONSTANTS.max_disagreement_modes]
            self.disagreement_weights = torch.cat([leading_readouts[0], -leading_readouts[1]])
        self.covariance_cache = solution.covariance_cache.contiguous()
        self.jitter = solution.jitter
        self.nugget = self.kernel.compute_pooled_hyperparameters().nugget + solution.jitter
        self.noise_variance = noise_variances.mean()
        self.max_loo_variance = solution.loo_variances.max()

    def _reset_variance_calibration(self, inputs: Tensor) -> None:
        """Set the variance scale to 1 everywhere."""
        features = self.evaluate_at(inputs[:1]).compute_log_variance_features(None)
        self._set_log_variance_regression(LogVarianceRegression.create_constant(features))
        self.component_weights = features.new_empty(0)
        self.extrapolation_variance_scale = features.new_zeros(())

    def _set_log_variance_regression(self, regression: LogVarianceRegression) -> None:
        self.log_variance_weights = regression.weights
        self.log_variance_bias = regression.bias
        self.log_variance_limits = regression.limits

    def _compute_cross_fitted_residuals(
        self,
        member_embeddings: KernelEmbedding,
        noise_variances: Tensor,
        targets: Tensor,
        fold_indices: Tensor,
        pooled_residuals: Tensor,
    ) -> Tensor:
        """Return each run's LOO residual under the member that was not trained on it.

        The `n x r` result is scaled by the error reduction that pooling achieves.
        """
        hyperparameters = self.kernel.compute_member_hyperparameters()
        gram_matrix = self.inducing_points @ self.inducing_points.T
        covariances = hyperparameters.compute_covariance(
            member_embeddings, member_embeddings, gram_matrix
        )
        diagonals = noise_variances + hyperparameters.nugget[..., 0]
        member_residuals = solve_exact(covariances, diagonals, targets).loo_residuals
        ratio = estimate_ensemble_error_ratio(pooled_residuals, member_residuals, fold_indices)
        rows = torch.arange(len(targets), device=targets.device)
        return member_residuals[fold_indices, rows] * ratio
