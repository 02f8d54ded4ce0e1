"""Optimisers whose whole step is one parallel pass."""

from .._tracing.beyond import stage
from ._adafactor import Adafactor
from ._adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from ._base import FusedOptimizer
from ._classic import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from ._muon import Muon
from ._offload import Offload
from ._recent import LAMB, AdamWScheduleFree, Lion
from ._variants import ADOPT, Adan, AdEMAMix, Prodigy, StableAdamW

__all__ = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "AdamWScheduleFree",
    "Adan",
    "AdEMAMix",
    "ADOPT",
    "ASGD",
    "FusedOptimizer",
    "LAMB",
    "Lion",
    "Muon",
    "NAdam",
    "Offload",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "SparseAdam",
    "StableAdamW",
    "stage",
]

for _name in __all__:  # pickles then name the public module
    globals()[_name].__module__ = __name__
