"""The pytest plugin that installing Gauss registers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gauss.testing.cluster import Cluster


@pytest.fixture
def gauss_cluster() -> Iterator[Callable[..., "Cluster"]]:
    """Starts clusters: `gauss_cluster(Bank)`. It takes the arguments of `gauss.testing.Cluster`."""
    from gauss.testing.cluster import Cluster

    with ExitStack() as stack:

        def start(*args: Any, **kwargs: Any) -> Cluster:
            return stack.enter_context(Cluster(*args, **kwargs))

        yield start
