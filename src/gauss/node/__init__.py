"""One member: wires the parts together, and holds their output back until their writes are durable."""

from gauss.node.node import Node
from gauss.node.world import Network, World

__all__ = ["Network", "Node", "World"]
