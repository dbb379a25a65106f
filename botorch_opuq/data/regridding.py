"""Transfer of one output, observed on a different grid or mesh in each run, to one domain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from botorch_opuq.data.reference_grid import build_reference_grid
from botorch_opuq.data.reference_mesh import build_reference_mesh, morph_reference
from botorch_opuq.data.value_variances import find_uninformative_values
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.grid_mesh import GridMesh, compute_end_tolerances, is_logarithmic
from botorch_opuq.fields.mesh import Mesh, PointSet, get_simplex_mesh, to_float64_array
from botorch_opuq.fields.simplex_mesh import SimplexMesh

if TYPE_CHECKING:
    from botorch_opuq.fields.observation import Observation

# Empirical: the interpolation error, relative to the variation between runs, above which a fit
# through the observation operator is more accurate.
_MAX_RESOLVED_ERROR = 0.03
# Empirical: an error that is typical of the runs, within these limits, is left to the model's
# noise estimate, which is much cheaper than a variance per value.
_OUTLIER_ERROR_RATIO = 3
_NEGLIGIBLE_ERRORS = (0.01, 0.1)
# In mean steps. Random samples leave a larger gap at an end with a probability of about 5%.
_SAMPLE_MARGIN = 3


@dataclass(frozen=True, eq=False)
class RegriddedOutput:
    """One output of `n` runs on a reference domain, in float64.

    Attributes:
        domain: The reference domain.
        values: `n x c x nodes` values, with NaN where a run has no information.
        variances: `n x c x nodes` variances of the interpolation error; 0 where it is negligible.
        node_coordinates: `n x nodes x dim` coordinates of the nodes in each run, or None if the
            geometry is fixed.
        is_sparse: Whether the runs have too few points to resolve their fields on a given domain.
            `values` is then a rough estimate.
        noise_variances: `n x c x nodes` given noise variances of the nearest points, or None.
    """

    domain: Domain
    values: Tensor
    variances: Tensor
    node_coordinates: Tensor | None
    is_sparse: bool
    noise_variances: Tensor | None = None


class _Run(NamedTuple):
    """A run with at least one finite value, and its row among all runs."""

    row: int
    points: PointSet
    values: NDArray
    noise_variances: NDArray | None


def regrid_observations(
    observations: Sequence[Observation | None],
    inputs: Tensor,
    domain: Domain | None = None,
    noise_variances: Sequence[Tensor | None] | None = None,
) -> RegriddedOutput:
    """Interpolate runs onto a given domain, or onto a reference built from their points.

    Args:
        observations: One per run, with coordinates. None gives a row of NaN.
        inputs: `n x d` input features, which tell a varying extent from an interrupted run.
        domain: The fixed domain to use, or None to build one.
        noise_variances: The `c x k` noise variances of each run's values.

    Returns:
        The runs on the reference, on the device of their values.
    """
    runs = _collect_runs(observations, noise_variances, domain)
    if domain is not None:
        return _transfer_runs(observations, runs, domain, None, may_be_sparse=True)
    if not runs:
        raise ValueError(
            f"Expected at least one run with a finite value, got none among {len(observations)}. "
            "Remove this output, or pass its domain."
        )
    # A run that stopped at its first point has no extent, and must not shape the reference.
    shaping_runs = [run for run in runs if len(run.points.mesh.nodes) > 1] or runs
    features = to_float64_array(inputs).reshape(len(inputs), -1)
    meshes = [run.points.mesh for run in shaping_runs]
    grids = [mesh for mesh in meshes if isinstance(mesh, GridMesh)]
    if len(grids) == len(meshes):
        nodal_values = [run.points.average_repeats(run.values) for run in shaping_runs]
        grid, moved_grids = build_reference_grid(
            grids, nodal_values, features[[run.row for run in shaping_runs]]
        )
        domain = Domain.grid(*grid.axes)
        morphs = None if moved_grids is None else [moved.nodes for moved in moved_grids]
    else:
        shaping_runs = [run for run in shaping_runs if _can_triangulate(run.points.mesh)]
        mesh, morphs = build_reference_mesh(
            [_triangulate(run.points.mesh) for run in shaping_runs],
            features[[run.row for run in shaping_runs]],
        )
        domain = Domain.points(mesh.nodes, mesh.weights)
    rows = [run.row for run in shaping_runs]
    morphs_by_row = None if morphs is None else dict(zip(rows, morphs, strict=True))
    return _transfer_runs(
        observations, runs, domain, morphs_by_row, keeps_extrema=domain.scattered is not None
    )


def regrid_new_observations(
    observations: Sequence[Observation | None],
    domain: Domain,
    initial_node_coordinates: Tensor | None = None,
    noise_variances: Sequence[Tensor | None] | None = None,
) -> RegriddedOutput:
    """Interpolate further runs onto an existing reference.

    Args:
        observations: One per run, with coordinates. None gives a row of NaN.
        domain: The reference.
        initial_node_coordinates: If the geometry moves, the `n x nodes x dim` predicted
            coordinates. They are kept for a run whose points do not span a region.
        noise_variances: The `c x k` noise variances of each run's values.

    Returns:
        The runs on the reference, on the device of their values.
    """
    runs = _collect_runs(observations, noise_variances, domain)
    if initial_node_coordinates is None:
        return _transfer_runs(observations, runs, domain, None)
    morphs = dict(enumerate(to_float64_array(initial_node_coordinates)))
    for run in runs:
        mesh = run.points.mesh
        if domain.scattered is None and len(mesh.nodes) > 1:
            grid = GridMesh(tuple(axis.numpy() for axis in domain.axes))
            morphs[run.row] = grid.stretch(mesh.nodes.min(0), mesh.nodes.max(0)).nodes
        elif _can_triangulate(mesh):
            reference = get_simplex_mesh(domain.nodes.numpy())
            morphs[run.row] = morph_reference(reference, _triangulate(mesh), morphs[run.row])
    return _transfer_runs(
        observations, runs, domain, morphs, keeps_extrema=domain.scattered is not None
    )


def _can_triangulate(mesh: Mesh) -> bool:
    return int(np.count_nonzero(np.ptp(mesh.nodes, axis=0))) > 1


def _triangulate(mesh: Mesh) -> SimplexMesh:
    return mesh if isinstance(mesh, SimplexMesh) else get_simplex_mesh(mesh.nodes)


def _collect_runs(
    observations: Sequence[Observation | None],
    noise_variances: Sequence[Tensor | None] | None,
    domain: Domain | None,
) -> list[_Run]:
    runs = []
    for row, observation in enumerate(observations):
        if observation is None:
            continue
        assert observation.coordinates is not None
        coordinates = to_float64_array(observation.coordinates)
        if domain is not None and coordinates.shape[1] != domain.dim:
            raise ValueError(
                f"Expected points with {domain.dim} coordinates, as in the domain, got "
                f"{coordinates.shape[1]} in run {row}. Pass a matching domain, or none."
            )
        values = to_float64_array(observation.channel_values)
        noise = None if noise_variances is None else noise_variances[row]
        if np.isfinite(values).any():
            noise_array = (
                None if noise is None else np.broadcast_to(to_float64_array(noise), values.shape)
            )
            runs.append(_Run(row, PointSet.from_coordinates(coordinates), values, noise_array))
    return _mask_uninformative_values(runs)


def _mask_uninformative_values(runs: list[_Run]) -> list[_Run]:
    """Replace values that a huge noise variance flags by NaN, so that they affect no neighbour."""
    variances = [run.noise_variances for run in runs if run.noise_variances is not None]
    if not runs or len(variances) < len(runs):
        return runs
    values = torch.from_numpy(np.concatenate([run.values for run in runs], 1).T)
    noise = torch.from_numpy(np.concatenate(variances, 1).T).where(values.isfinite(), torch.nan)
    is_flagged = find_uninformative_values(values, noise, [1] * values.shape[1])
    masked = values.masked_fill(is_flagged, torch.nan).split([run.values.shape[1] for run in runs])
    # A run needs a finite value, so one that is flagged throughout keeps its large variances.
    return [
        run._replace(values=part.T.numpy()) if part.isfinite().any() else run
        for run, part in zip(runs, masked, strict=True)
    ]


def _transfer_runs(
    observations: Sequence[Observation | None],
    runs: list[_Run],
    domain: Domain,
    morphs: dict[int, NDArray] | None,
    *,
    may_be_sparse: bool = False,
    keeps_extrema: bool = False,
) -> RegriddedOutput:
    """Interpolate each run at the domain's nodes, or at the entry of `morphs` for its row."""
    template = next(each.channel_values for each in observations if each is not None)
    nodes = domain.nodes.numpy()
    values = np.full((len(observations), len(template), len(nodes)), np.nan)
    variances = np.zeros_like(values)
    noise = np.zeros_like(values)
    is_covered = np.zeros(values.shape, bool)
    for run in runs:
        points = (morphs or {}).get(run.row, nodes)
        values[run.row], variances[run.row], is_covered[run.row] = run.points.interpolate(
            run.values, points
        )
        # Morphed nodes are inside the region, up to the defects of its reconstruction.
        if points is not nodes and len(run.points.mesh.nodes) > 1:
            is_covered[run.row] = True
        elif domain.dim == 1 and not is_logarithmic(run.points.mesh.nodes[:, 0]):
            is_covered[run.row] |= _is_near_samples(run.points.mesh.nodes[:, 0], points[:, 0])
        if run.noise_variances is not None:
            nodal_noise = np.nan_to_num(run.points.average_repeats(run.noise_variances))
            noise[run.row] = nodal_noise[:, run.points.mesh.find_nearest_nodes(points)]

    is_sparse = may_be_sparse and _is_sparse(runs, values, variances, is_covered)
    if not is_sparse:
        values[~is_covered] = np.nan
    if keeps_extrema:
        for run in runs:
            _restore_extrema(values[run.row], variances[run.row], run.values)
    variances = np.where(np.isnan(values), 0, variances)
    errors = _compute_relative_errors(values, variances)
    variances[errors < (_OUTLIER_ERROR_RATIO * np.median(errors, 0)).clip(*_NEGLIGIBLE_ERRORS)] = 0
    has_noise = any(run.noise_variances is not None for run in runs)
    node_coordinates = None
    if morphs is not None:
        coordinates = np.full((len(observations), *nodes.shape), np.nan)
        for row, morph in morphs.items():
            coordinates[row] = morph
        node_coordinates = torch.from_numpy(coordinates).to(template.device)
    return RegriddedOutput(
        domain,
        torch.from_numpy(values).to(template.device),
        torch.from_numpy(variances).to(template.device),
        node_coordinates,
        is_sparse,
        torch.from_numpy(noise).to(template.device) if has_noise else None,
    )


def _is_near_samples(axis: NDArray, points: NDArray) -> NDArray:
    """Flag the points within a few mean steps of a run that merely samples their interval.

    A run that starts with the interval comes from a solver instead, and its end is an interruption.
    """
    margin = _SAMPLE_MARGIN * np.ptp(axis) / len(axis)
    is_sampled = axis[0] > points.min() + compute_end_tolerances(np.unique(points))[0]
    return is_sampled & (points >= axis[0] - margin) & (points <= axis[-1] + margin)


def _restore_extrema(values: NDArray, variances: NDArray, own_values: NDArray) -> None:
    """Raise the maximum and lower the minimum of `c x nodes` values to a run's own, in place.

    The nodes of a reference fall between those of the run, so they would underestimate a peak.
    """
    for channel in np.flatnonzero(np.isfinite(values).any(1)):
        observed = own_values[channel, np.isfinite(own_values[channel])]
        peaks = (np.nanargmax(values[channel]), observed.max())
        troughs = (np.nanargmin(values[channel]), observed.min())
        for index, extremum in (peaks, troughs):
            variances[channel, index] += (extremum - values[channel, index]) ** 2
            values[channel, index] = extremum


def _is_sparse(runs: list[_Run], values: NDArray, variances: NDArray, is_covered: NDArray) -> bool:
    """Test whether a typical run has fewer points than the domain, and a large error on it."""
    point_counts = [len(run.points.mesh.nodes) for run in runs]
    if len(runs) < 2 or np.median(point_counts) >= values.shape[2]:
        return False
    if np.median(point_counts) <= 2 * runs[0].points.mesh.nodes.shape[1]:
        return True
    errors = _compute_relative_errors(np.where(is_covered, values, np.nan), variances)
    return bool((np.median(errors[[run.row for run in runs]], 0) > _MAX_RESOLVED_ERROR).any())


def _compute_relative_errors(values: NDArray, variances: NDArray) -> NDArray:
    """Compute the `n x c` root-mean-square errors, relative to the variation between runs."""
    is_missing = np.isnan(values)
    signal_variances = np.ma.array(values, mask=is_missing).var(0).mean(1).filled(0)
    error_variances = np.ma.array(variances, mask=is_missing).mean(2).filled(0)
    return np.sqrt(error_variances) / np.sqrt(signal_variances).clip(1e-150)
