"""An asynchronous engine whose members change without a pause.

It follows "Seamless Reconfiguration for DAG BFT" by Hu, Jehl, Franke-Bergmann, Li and Berger. Comments name its
algorithms and their lines.
"""

from gauss.engines.dag.engine import Dag

__all__ = ["Dag"]
