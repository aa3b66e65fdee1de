"""A context's metrics, for `prometheus_client`."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from tensorwire._context import Context

__all__ = ["Collector"]


class Collector:
    """Give it to `prometheus_client.REGISTRY.register`. A registry takes that of one context."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterable[Metric]:
        """The metrics as they are now."""
        return list(text_string_to_metric_families(self._context.metrics()))
