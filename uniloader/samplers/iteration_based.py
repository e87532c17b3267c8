"""A torch batch sampler that counts iterations instead of epochs."""

from collections.abc import Iterable, Iterator, Sized

from torch.utils.data import Sampler

from uniloader.structures.traits import LoaderTraits
from uniloader.utils.errors import ConfigError


class IterationBasedBatchSampler(Sampler[list[int]]):
    """Repeats `batch_sampler` to yield the batches numbered `start_iter` up to `num_iterations`.

    Before each pass, `set_epoch` of the batch sampler, or else of its `sampler`, receives the number of the
    pass's first batch. Where that fixes the order, a later `start_iter` continues exactly, also in mid-pass.
    A batch sampler that has a length must keep it from pass to pass.
    """

    def __init__(self, batch_sampler: Iterable[list[int]], num_iterations: int, start_iter: int = 0) -> None:
        if start_iter < 0:
            raise ConfigError(f"start_iter is {start_iter}. Give the number of batches done, from 0.")
        self.batch_sampler = batch_sampler
        self.num_iterations = num_iterations
        self.start_iter = start_iter

    def __len__(self) -> int:
        return max(0, self.num_iterations - self.start_iter)

    def __iter__(self) -> Iterator[list[int]]:
        if not len(self):
            return
        traits = LoaderTraits.of(self.batch_sampler)
        set_epoch = traits.set_epoch or LoaderTraits.of(traits.sampler).set_epoch
        iteration = self._start_of_current_pass(traits.sampler)
        while True:
            first = iteration
            if set_epoch:
                set_epoch(iteration)
            for batch in self.batch_sampler:
                if iteration >= self.start_iter:
                    yield batch
                iteration += 1
                if iteration == self.num_iterations:
                    return
            if iteration == first:
                raise ConfigError(
                    "the batch sampler yields no batch. Give it more data, or a smaller batch size."
                )

    def _start_of_current_pass(self, sampler: object) -> int:
        """With no length to go by, the earlier passes are replayed."""
        inner = self.batch_sampler if sampler is None else sampler
        if isinstance(self.batch_sampler, Sized) and isinstance(inner, Sized) and len(self.batch_sampler):
            return self.start_iter - self.start_iter % len(self.batch_sampler)
        return 0
