"""What the curvature at an estimate says: variances, and the directions in which it is flat."""

import functools

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components

from dsirl.models.parameters import Vector
from dsirl.optimize.objective import compute_parameter_range

Matrix = Float[np.ndarray, "num_params num_params"]
Gradients = Float[np.ndarray, "*quantities num_params"]

# A quantity is unidentified if its standard error exceeds this fraction of its range.
MAX_RELATIVE_ERROR = 0.5
# A flat direction's curvature is rounding noise, of either sign. These are its floors: for a move across the
# parameters' range, and relative to the information's diagonal.
MIN_CURVATURE, MIN_RELATIVE_CURVATURE = 1e-9, 1e-14


class Curvature:
    """An information matrix. A parameter's *range* is the unit box, or its magnitude once outside that."""

    def __init__(self, point: Vector, information: Matrix) -> None:
        self.scale = compute_parameter_range(point)
        information = information + np.diag(MIN_CURVATURE / self.scale**2)
        # With a unit diagonal, the parameters' units do not affect the rounding of the eigenvalues.
        norms = np.sqrt(abs(information.diagonal()))
        curvatures, axes = np.linalg.eigh(information / np.outer(norms, norms))
        curvatures = np.maximum(curvatures, MIN_RELATIVE_CURVATURE * curvatures[-1])
        self.covariance_factor = axes / np.outer(norms, np.sqrt(curvatures))

    @functools.cached_property
    def flat_axes(self) -> Float[np.ndarray, "num_params num_flat"]:
        axes, errors, _ = np.linalg.svd(self.covariance_factor / self.scale[:, None])
        return axes[:, errors > MAX_RELATIVE_ERROR]

    def solve(self, gradients: Gradients) -> Gradients:
        """The inverse of the information, times each gradient."""
        return gradients @ self.covariance_factor @ self.covariance_factor.T

    def variance(self, gradients: Gradients) -> Float[np.ndarray, "*quantities"]:
        return ((gradients @ self.covariance_factor) ** 2).sum(axis=-1)

    def range(self, gradients: Gradients) -> Float[np.ndarray, "*quantities"]:
        return np.linalg.norm(gradients * self.scale, axis=-1)

    def range_along_ridges(self, gradients: Gradients) -> Float[np.ndarray, "*quantities"]:
        return np.linalg.norm((gradients * self.scale) @ self.flat_axes, axis=-1)

    def is_loose(self, gradients: Gradients) -> Bool[np.ndarray, "*quantities"]:
        """That includes what has no effect, what trades off, and what the data send to infinity."""
        return self.variance(gradients) > (MAX_RELATIVE_ERROR * self.range(gradients)) ** 2

    def ridges(self, loose: Bool[np.ndarray, "num_params"]) -> list[list[int]]:
        """The unidentified parameters, in groups that move together along the flat directions."""
        if not loose.any():
            return []
        flat = self.flat_axes[loose]
        lengths = np.linalg.norm(flat, axis=1)
        count, groups = connected_components(abs(flat @ flat.T) > 0.1 * np.outer(lengths, lengths))
        return [np.flatnonzero(loose)[groups == group].tolist() for group in range(count)]
