"""transformers models whose experts run in moekit.

Importing this module also registers `experts_implementation="moekit"`.
"""

from transformers.integrations.moe import ExpertsInterface

from ._implementation import run_experts
from ._loading import from_pretrained
from ._modules import departure

__all__ = ["departure", "from_pretrained"]

ExpertsInterface.register("moekit", run_experts)
