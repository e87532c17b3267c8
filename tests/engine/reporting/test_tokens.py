"""Tokens per second, over ranks."""

from uniloader.engine.reporting.tokens import TokenTally


def test_ranks_whose_own_loaders_chose_other_tasks_add_nothing():
    tally = TokenTally()
    tally.add("chat", 30, 2.0)
    tally.add("no text", 0, 1.0)
    assert tally.take_rates(lambda own: [own, {"chat": 10}, {"other": 0}]) == {"chat/tokens_per_second": 20}
