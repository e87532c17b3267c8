"""Datasets that are no more than their shards."""

from uniloader import Record


class Plain:
    def __init__(self, size, folder="/data", records_per_image=1):
        self.size, self.folder, self.records_per_image = size, folder, records_per_image

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        number = range(self.size)[index] % (self.size // self.records_per_image)
        return Record(key=str(index), image=f"{self.folder}/{number}.jpg")


class Runs(Plain):
    default_sampler = "ShardShuffleSampler"

    def __init__(self, *sizes):
        super().__init__(sum(sizes))
        self.sizes = sizes

    def shard_sizes(self):
        return self.sizes


class Scattered(Plain):
    def __init__(self, *ids):
        super().__init__(len(ids))
        self.ids = ids

    def shard_ids(self):
        return self.ids
