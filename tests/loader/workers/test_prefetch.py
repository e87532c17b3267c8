"""What the pool starts when, and within how much memory."""

import dataclasses
import random
import signal
import time

import numpy as np
import pytest

from tests.loader.workers.test_pool import pool
from uniloader.loader.workers import prefetch
from uniloader.loader.workers.request import Request
from uniloader.utils import activity

MB = 2**20


@dataclasses.dataclass(frozen=True)
class Bytes(Request):
    """Of `pieces` that workers can share. The handler is a file, which lists what was made."""

    number: int
    size: int
    seconds: float = 0.0
    pieces: int = 1

    def run(self, handler, skip):
        return self.join(handler, skip, [self._piece(self.pieces)])

    def most_parts(self, handler):
        return self.pieces

    def run_part(self, handler, skip, part):
        return self._piece(len(part.of(range(self.pieces))))

    def join(self, handler, skip, parts):
        with open(handler, "a") as file:
            print(self.number, len(parts), file=file)
        return np.concatenate(parts)

    def _piece(self, count):
        time.sleep(self.seconds * count / self.pieces)
        return np.full(self.size * count // self.pieces, self.number % 251, np.uint8)


def run(folder, requests, **options):
    """After each fetch, the numbers of the started jobs; and (number, parts) of each result that was made."""
    log, started = folder / "made", []
    with pool(dict.fromkeys((request.name for request in requests), log), **options) as one:
        for request, result in zip(requests, one.map(requests), strict=True):
            assert len(result) == request.size and (result == request.number % 251).all()
            started.append([job.request.number for job in one._queue.jobs if job.slot is not None])
    return started, [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def test_a_rare_large_request_leaves_the_others_their_depth(tmp_path):
    requests = [
        Bytes("large", n, 5 * MB) if n % 25 == 10 else Bytes("small", n, MB // 16) for n in range(100)
    ]
    started, made = run(tmp_path, requests, workers=4, max_bytes=8 * MB)
    assert {len(numbers) for numbers in started[15:85]} == {4 * 3 - 1}
    assert sorted(number for number, _ in made) == list(range(100))


def test_one_large_result_does_not_starve_the_rest_of_its_kind(tmp_path):
    requests = [Bytes("a", n, 5 * MB if n == 20 else MB // 16) for n in range(60)]
    started, _ = run(tmp_path, requests, workers=4, max_bytes=8 * MB)
    assert min(map(len, started[25:45])) >= 6


@pytest.mark.parametrize("seed", range(4))
def test_results_of_any_size_keep_to_the_budget_or_are_alone(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(prefetch, "_LEAST_PART_SECONDS", 1e-4)
    rng, budget, log = random.Random(seed), 4 * MB, tmp_path / "made"
    sizes = [MB // 64] * 8 + [MB // 2] * 3 + [3 * MB, 6 * MB]
    requests = [Bytes(rng.choice("ab"), n, rng.choice(sizes), pieces=rng.choice([1, 4])) for n in range(80)]
    with pool({"a": log, "b": log}, workers=3, max_bytes=budget) as one:
        for number, request in enumerate(requests):
            result = one.fetch(request, requests[number + 1 :])
            assert len(result) == request.size and (result == number).all()
            del result
            used = [slot.size for slot in one._budget.slots]
            assert sum(used) <= budget + 1024 or sum(size > 1024 for size in used) == 1  # 1024 for the tables


def test_a_slow_request_starts_ahead_of_its_turn(tmp_path):
    requests = [Bytes("slow", n, 8, 0.3) if n % 30 == 0 else Bytes("quick", n, 8, 0.002) for n in range(70)]
    started, made = run(tmp_path, requests, workers=2)
    assert 30 in started[15] and 60 in started[45] and max(map(len, started)) < 2 * 3
    assert len(made) == 70


@pytest.mark.parametrize(("budget", "are_shared"), [(1, True), (3, True), (64, False)])
def test_workers_share_the_first_request_and_those_of_which_few_fit(tmp_path, budget, are_shared):
    requests = [Bytes("a", n, MB - MB // 8, 0.1, pieces=8) for n in range(24)]
    parts = dict(run(tmp_path, requests, workers=6, max_bytes=budget * MB)[1])
    assert parts[0] == 6 and all((parts[number] > 1) == are_shared for number in range(1, 24))


def test_each_part_has_a_worker_of_its_own_however_busy_the_others_are(tmp_path):
    requests = [Bytes("a", n, 8) for n in range(3)] + [Bytes("b", 3, 8, pieces=4)]
    with pool(dict.fromkeys("ab", tmp_path / "made"), workers=4) as one:
        one.fetch(requests[0])
        one._queue._costs[Bytes, "a"].seconds = 100.0
        one._queue.extend(requests[1], requests[2:])
        one._queue.advance(is_wanted=True)
        assert [[order.job.request.name for order in owed].count("b") for owed in one._crew._owed] == [1] * 4


def test_quick_requests_are_not_worth_sharing(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "_LEAST_PART_SECONDS", 1.0)  # whatever the machine's load
    parts = dict(run(tmp_path, [Bytes("a", n, MB, pieces=8) for n in range(9)], workers=4, max_bytes=0)[1])
    assert list(parts.values()) == [4] + [1] * 8


def test_the_next_request_starts_once_the_only_slot_is_free(tmp_path):
    requests = [Bytes("a", n, MB) for n in range(3)]
    with pool({"a": tmp_path / "made"}, workers=1, max_bytes=0) as one:
        one.fetch(requests[0], requests[1:])
        one.prefetch()
        assert [job.slot is not None for job in one._queue.jobs] == [True, False]


@pytest.mark.parametrize(("count", "seconds", "started"), [(1, 0.1, 1), (3, 0.1, 3), (1, 60.0, 6)])
def test_a_few_requests_start_a_worker_each_unless_they_are_known_to_be_slow(
    tmp_path, count, seconds, started
):
    with pool({"a": tmp_path / "made"}, workers=6) as one:
        if seconds > 1:
            one._queue._costs[Bytes, "a"].note(64, seconds)
        assert len(list(one.map([Bytes("a", n, 8, 0.1, pieces=8) for n in range(count)]))) == count
        assert len(one._crew.workers) == started


@dataclasses.dataclass(frozen=True)
class Stuck(Request):
    """It hangs once, until a signal arrives."""

    def run(self, handler, skip):
        if not (flag := handler.with_name("flag")).exists():
            flag.touch()
            activity.enter("read")
            signal.pause()


class InTurn(Bytes):
    """Its first part ends just after the second."""

    def run_part(self, handler, skip, part):
        flag = handler.with_name("second")
        if part.number:
            flag.touch()
        else:
            while not flag.exists():
                time.sleep(0.005)
            time.sleep(0.02)
        return super().run_part(handler, skip, part)


def test_a_hung_worker_that_wakes_up_as_it_is_ended_hands_in_no_part_twice(tmp_path):
    requests = [Stuck("a"), InTurn("b", 0, MB, pieces=2)]
    with pool(dict.fromkeys("ab", tmp_path / "made"), workers=2, timeout=0.5) as one:
        one._queue._costs[Stuck, "a"].note(64, 0.001)
        _, result = one.map(requests)
        assert len(result) == MB and not result.any()
