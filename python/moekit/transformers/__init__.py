"""transformers models whose experts run in moekit.

Importing this module also registers `experts_implementation="moekit"`.
"""

from . import _versions  # noqa: F401  # first, since the others fail obscurely on an old release

# isort: split
from transformers.integrations.moe import ExpertsInterface

from ._imatrix import write_imatrix
from ._implementation import run_experts
from ._loading import from_pretrained
from ._modules import routing_stats

__all__ = ["departure", "from_pretrained", "routing_stats", "write_imatrix"]

departure = routing_stats  # its old name

ExpertsInterface.register("moekit", run_experts)
