"""What the samplers share that decide which rank reads a record."""

from uniloader.samplers.orders import Indices
from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError
from uniloader.utils.topology import Topology


class PerRankSampler:
    """Weaves a sequence per rank into whole global batches, of which rank r takes the r-th slice."""

    depends_on_topology = True

    def __init__(self, dataset: Dataset, batch_size: int, topology: Topology) -> None:
        if batch_size % topology.world_size or not 0 < batch_size <= len(dataset):
            raise ConfigError(
                f"{type(self).__name__} cannot share batches of {batch_size} from {len(dataset)} records "
                f"among {topology.world_size} ranks. "
                "Set BATCH_SIZE to a multiple of the number of ranks, at most the dataset's size."
            )
        self.records = len(dataset)
        self.batch_size = batch_size
        self.topology = topology

    def __len__(self) -> int:
        return self.records - self.records % self.batch_size

    def seats(self, positions: Indices) -> tuple[Indices, Indices]:
        """The rank that reads each position of a pass, and how many that rank has read before."""
        share = self.batch_size // self.topology.world_size
        batches, places = divmod(positions, self.batch_size)
        return places // share, batches * share + places % share
