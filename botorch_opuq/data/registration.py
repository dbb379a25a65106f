"""Non-rigid registration of a reference mesh onto the outline of another mesh."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from botorch_opuq.data.outline import Outline
from botorch_opuq.data.thin_plate_spline import ThinPlateBasis
from botorch_opuq.fields.simplex_mesh import SimplexMesh

# All constants are empirical. Distances are in units of the local node spacing.
_CONTROL_POINTS_PER_DIM = 50
_MAX_SAMPLES_PER_DIM = 400
# The stiffness and the scale of the Cauchy loss in each iteration. The first schedule approaches
# the target. The second ignores its defects, and then admits detail until the misfit is small.
_COARSE_SCHEDULE = ((100, 5), (30, 3), (10, 2), (3, 1), (3, 0.5), (3, 0.2), (3, 0.1))
_FINE_SCHEDULE = ((3, 0.2), (3, 0.1), (1, 0.2), (0.3, 0.5), (0.1, 0.5), (0.03, 0.5), (0.01, 0.5))
_MISFIT_TOLERANCE = 0.1
# Each corner without a counterpart is a defect, such as a missing node, of this many facets.
_FACETS_PER_DEFECT = 4
# The weights of sliding along the outline, and of a corner, relative to a distance from it.
_SLIDING_WEIGHT = 0.01
_LANDMARK_WEIGHT = 10
_MAX_LANDMARK_DISTANCE = 5
# A smaller turn, in radians, may be a defect of the reference.
_MIN_LANDMARK_TURN = 1.0
# The weight of a difference of turns, relative to one of directions.
_TURN_WEIGHT = 1.5
# A node at a larger distance is next to a defect of the target, and is not projected onto it.
_SNAP_DISTANCE = 0.25
_LANDMARK_SNAP_DISTANCE = 0.75


class Registration:
    """A thin-plate spline that maps the outline of a reference onto that of a run.

    The spline is fitted by iterative closest points with a point-to-plane loss. Its
    `feature_count x dim` coefficients are linear in the displacements.

    Args:
        reference: The mesh to morph.
    """

    def __init__(self, reference: SimplexMesh) -> None:
        self._reference = reference
        self._outline = Outline.from_mesh(reference, reference)
        dim = len(reference.active_axes)
        self._samples = _select_spread_facets(self._outline, _MAX_SAMPLES_PER_DIM * dim)
        self._points = self._outline.centroids[self._samples]
        self._labels = self._outline.labels[self._samples]
        self._basis = ThinPlateBasis(
            self._points[: _CONTROL_POINTS_PER_DIM * dim], float(np.median(self._outline.spacings))
        )
        self._sample_features = self._basis.evaluate(self._points)
        self._node_features = self._basis.evaluate(reference.normalize(reference.nodes))

    def register(self, target: Outline) -> NDArray:
        """Fit coefficients, starting from the affine map that matches each component's moments."""
        displacements = np.zeros_like(self._points)
        weights = np.zeros(len(self._points))
        for source_label, target_label in _match_components(self._outline, target):
            rows = self._labels == source_label
            points = self._points[rows]
            mapped = _map_moments(points, self._outline, source_label, target, target_label)
            displacements[rows] = mapped - points
            weights[rows] = self._outline.spacings[self._samples[rows]] ** -2
        metrics = weights[:, None, None] * np.eye(displacements.shape[1])
        forces = weights[:, None] * displacements
        prior_mean = self._basis.fit(self._sample_features, metrics, forces, 1)
        return self._iterate(target, prior_mean, np.zeros((2, 0), int), _COARSE_SCHEDULE)

    def refine(self, target: Outline, prior_mean: NDArray, landmark_pairs: NDArray) -> NDArray:
        """Fit coefficients that bend, and slide along the outline, little relative to a prior.

        A prior that fits the target up to its discretisation error is returned unchanged.

        Args:
            target: The run's outline.
            prior_mean: The coefficients of an approximate morph.
            landmark_pairs: `2 x j` indices from `match_landmarks`.
        """
        return self._iterate(target, prior_mean, landmark_pairs, ())

    def match_landmarks(self, target: Outline, coefficients: NDArray) -> NDArray:
        """Find the `2 x j` indices of the corners that agree in position, direction and turn."""
        source = self._outline.landmarks
        points = source.points + self._node_features[source.nodes] @ coefficients
        distances = cdist(points, target.landmarks.points) / target.landmarks.spacings
        costs = (distances / _MAX_LANDMARK_DISTANCE) ** 2
        costs += cdist(source.directions, target.landmarks.directions, "sqeuclidean")
        costs += (_TURN_WEIGHT * (source.turns[:, None] - target.landmarks.turns)) ** 2
        costs[source.turns < _MIN_LANDMARK_TURN] = 1
        rows, columns = linear_sum_assignment(costs.clip(max=1))
        return np.array([rows, columns])[:, costs[rows, columns] < 1]

    def fit_coefficients(self, node_coordinates: NDArray) -> NDArray:
        """Fit coefficients to the `nodes x dim` coordinates of a morphed reference."""
        displacements = self._reference.normalize(node_coordinates - self._reference.nodes)
        return np.linalg.lstsq(self._node_features, displacements, rcond=1e-8)[0]

    def morph_nodes(self, target: Outline, coefficients: NDArray) -> NDArray:
        """Compute the `nodes x dim` morphed coordinates, with the outline exactly on `target`."""
        reference = self._reference
        nodes = reference.normalize(reference.nodes) + self._node_features @ coefficients
        boundary = np.unique(self._outline.facets)
        projections, distances = target.project(nodes[boundary])
        is_close = distances < _SNAP_DISTANCE
        nodes[boundary[is_close]] = projections[is_close]

        rows, columns = self.match_landmarks(target, coefficients)
        indices = self._outline.landmarks.nodes[rows]
        distances = np.linalg.norm(nodes[indices] - target.landmarks.points[columns], axis=1)
        is_close = distances < _LANDMARK_SNAP_DISTANCE * target.landmarks.spacings[columns]
        nodes[indices[is_close]] = target.landmarks.points[columns[is_close]]
        coordinates = reference.nodes.copy()
        coordinates[:, reference.active_axes] = nodes * reference.scales
        return coordinates

    def _iterate(
        self,
        target: Outline,
        prior_mean: NDArray,
        landmark_pairs: NDArray,
        initial_schedule: tuple[tuple[float, float], ...],
    ) -> NDArray:
        """Alternate between matching facets and one reweighted least-squares step."""
        component_pairs = _match_components(self._outline, target)
        corner_count = (self._outline.landmarks.turns >= _MIN_LANDMARK_TURN).sum()
        defect_count = len(target.landmarks.nodes) - corner_count
        inlier_fraction = np.clip(
            1 - _FACETS_PER_DEFECT * defect_count / len(target.facets), 0.5, 1
        )

        identity = np.eye(self._points.shape[1])
        source_rows, target_rows = landmark_pairs
        landmark_features = self._node_features[self._outline.landmarks.nodes[source_rows]]
        features = np.r_[self._sample_features, landmark_features]
        prior_points = np.r_[self._points, self._outline.landmarks.points[source_rows]]
        prior_points += features @ prior_mean
        landmarks = slice(len(self._points), None)
        landmark_weights = _LANDMARK_WEIGHT / target.landmarks.spacings[target_rows, None] ** 2
        landmark_offsets = target.landmarks.points[target_rows] - prior_points[landmarks]

        update = np.zeros_like(prior_mean)
        for index, (stiffness, loss_scale) in enumerate(initial_schedule + _FINE_SCHEDULE):
            points = prior_points + features @ update
            rows, facets = self._match_facets(points, target, component_pairs, max(loss_scale, 1))
            projectors = target.projectors[facets]
            gaps = np.einsum("mij,mj->mi", projectors, target.centroids[facets] - points[rows])
            residuals = np.linalg.norm(gaps, axis=1) / target.spacings[facets]
            misfit = np.quantile(residuals, inlier_fraction)
            if index >= len(initial_schedule) and misfit < _MISFIT_TOLERANCE:
                break
            weights = 1 / (target.spacings[facets] ** 2 * (1 + (residuals / loss_scale) ** 2))
            offsets = target.centroids[facets] - prior_points[rows]
            match_metrics = projectors + _SLIDING_WEIGHT * (identity - projectors)
            metrics = np.zeros((len(points), *identity.shape))
            forces = np.zeros_like(points)
            np.add.at(metrics, rows, weights[:, None, None] * match_metrics)
            np.add.at(forces, rows, np.einsum("m,mij,mj->mi", weights, projectors, offsets))
            metrics[landmarks] = landmark_weights[..., None] * identity
            forces[landmarks] = landmark_weights * landmark_offsets
            update = self._basis.fit(features, metrics, forces, stiffness)
        return prior_mean + update

    def _match_facets(
        self,
        points: NDArray,
        target: Outline,
        component_pairs: list[tuple[int, int]],
        orientation_weight: float,
    ) -> NDArray:
        """Find the `2 x j` indices of samples and facets that are nearest, in both directions.

        The distance includes the orientations, which separates the sides of a corner or thin wall.
        """
        matches = []
        for source_label, target_label in component_pairs:
            rows = np.flatnonzero(self._labels == source_label)
            facets = np.flatnonzero(target.labels == target_label)
            if len(rows):
                weight = orientation_weight * np.median(target.spacings[facets])
                orientations = self._outline.orientations[self._samples[rows]]
                sources = np.c_[points[rows], weight * orientations]
                targets = np.c_[target.centroids[facets], weight * target.orientations[facets]]
                subset = slice(None, None, -(-len(facets) // len(rows)))
                matches.append([rows, facets[KDTree(targets).query(sources)[1]]])
                matches.append([rows[KDTree(sources).query(targets[subset])[1]], facets[subset]])
        return np.concatenate(matches, 1)


def _select_spread_facets(outline: Outline, count: int) -> NDArray:
    """Order facets by farthest-point sampling, with distances in units of the local spacing."""
    selected = [0]
    distances = np.full(len(outline.facets), np.inf)
    for _ in range(min(count, len(outline.facets)) - 1):
        offsets = outline.centroids - outline.centroids[selected[-1]]
        distances = np.minimum(distances, (offsets**2).sum(1) / outline.spacings**2)
        selected.append(int(distances.argmax()))
    return np.array(selected)


def _get_bounds(outline: Outline, label: int) -> NDArray:
    corners = outline.corners[outline.labels == label]
    return np.array([corners.min((0, 1)), corners.max((0, 1))])


def _match_components(source: Outline, target: Outline) -> list[tuple[int, int]]:
    """Pair the components whose bounding boxes are closest, relative to the whole geometry's."""
    descriptors = []
    for outline in (source, target):
        bounds = np.array([_get_bounds(outline, label) for label in range(outline.component_count)])
        unit_bounds = (bounds - bounds.min((0, 1))) / np.ptp(bounds, axis=(0, 1)).clip(1e-300)
        descriptors.append(unit_bounds.reshape(len(bounds), -1))
    return list(zip(*linear_sum_assignment(cdist(*descriptors, "sqeuclidean")), strict=True))


def _map_moments(
    points: NDArray, source: Outline, source_label: int, target: Outline, target_label: int
) -> NDArray:
    """Apply the affine map that matches the covariances and bounding boxes of two components."""
    covariances = []
    for outline, label in ((source, source_label), (target, target_label)):
        rows = outline.labels == label
        corners = outline.corners[rows]
        weights = outline.measures[rows].repeat(corners.shape[1])
        covariance = np.cov(corners.reshape(len(weights), -1).T, aweights=weights, bias=True)
        covariances.append(covariance + 1e-6 * np.trace(covariance) * np.eye(len(covariance)))
    # The optimal transport map between two Gaussians is symmetric, so it adds no rotation.
    root = _compute_square_root(covariances[0])
    inverse_root = np.linalg.inv(root)
    matrix = inverse_root @ _compute_square_root(root @ covariances[1] @ root) @ inverse_root
    corners = source.corners[source.labels == source_label] @ matrix
    lower, upper = _get_bounds(target, target_label)
    fractions = (points @ matrix - corners.min((0, 1))) / np.ptp(corners, axis=(0, 1)).clip(1e-300)
    return lower + (upper - lower) * fractions


def _compute_square_root(matrix: NDArray) -> NDArray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
