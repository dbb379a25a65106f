"""GPyTorch distributions that are constructed on first attribute access."""

from collections.abc import Callable
from typing import Any

from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal


class _LazyInitializationMixin:
    """Copies the state of the distribution that `_factory` returns, when first needed.

    `botorch.sampling.get_sampler` dispatches every `TorchPosterior` on
    `type(posterior.distribution)`, so a sampler registered with `GetSampler.register` for a
    subclass of `GPyTorchPosterior` is never selected. The base class is required, because Ax
    tests for it with `isinstance`. Lazy initialisation lets the dispatcher read the type without
    computing a covariance root, which for a large field does not fit in memory.
    """

    def __getattr__(self, name: str) -> Any:
        factory = self.__dict__.get("_factory")
        if name.startswith("__") or factory is None:
            raise AttributeError(name)
        distribution = factory()
        del self.__dict__["_factory"]
        self.__dict__.update(distribution.__dict__)
        return getattr(self, name)


class _LazyMultivariateNormal(_LazyInitializationMixin, MultivariateNormal):
    pass


class _LazyMultitaskMultivariateNormal(_LazyInitializationMixin, MultitaskMultivariateNormal):
    pass


def create_lazy_distribution(
    factory: Callable[[], MultivariateNormal], *, is_multitask: bool
) -> MultivariateNormal:
    """Create a distribution that calls `factory` on first attribute access.

    Args:
        factory: Constructs the distribution.
        is_multitask: Whether `factory` returns a `MultitaskMultivariateNormal`.
    """
    lazy_class = _LazyMultitaskMultivariateNormal if is_multitask else _LazyMultivariateNormal
    distribution = lazy_class.__new__(lazy_class)
    distribution.__dict__["_factory"] = factory
    return distribution
