"""An EMA's update in a step of `Offload`: it sees master weights, which only the host has."""

from torch import Tensor
from torch.optim import Optimizer

from ._base import FusedOptimizer
from ._ema import Work
from ._formats import LOW
from ._twins import Twins


class TwinAverages:
    def __init__(self, work: Work | None, decay: float, twins: Twins) -> None:
        self._work, self.decay, self._twins = work, decay, twins
        self._on_host: list[Tensor] = []

    def take_hosts_share(self) -> Work | None:
        """Averages that are on the host can move within the pass. These are of the twins."""
        if (work := self._work) is None:
            return None
        self._on_host = [x for x in work.values if x.is_cpu and x in self._twins]
        self._work = work.without(set(map(id, self._on_host)))
        share = work.without(set(map(id, self._work.values + self._work.originals)))
        return share._replace(values=[self._twins[x] for x in share.values])

    def finish(self, inner: Optimizer, stepped: set[Tensor]) -> None:
        """Moves the others, and makes the twins ready for what is left of the host's share."""
        if (work := self._work) is None:
            return
        twins = self._twins
        narrow = [x for x in work.values if x.itemsize < 4 and x in twins]
        mastered = {x for x in narrow if LOW in inner.state.get(twins[x], ())}
        twins.refresh([x for x in (*self._on_host, *mastered) if x not in stepped])
        work.without(set(map(id, mastered))).run(self.decay)
        # One at a time, so that the device never holds all the master weights.
        for average, x in zip(work.averages, work.values, strict=True):
            if x in mastered and isinstance(inner, FusedOptimizer):
                master = inner.master_weight(twins[x]).to(average.device)
                one = work._replace(averages=[average], values=[master], copies=[], originals=[])
                one.run(self.decay)
