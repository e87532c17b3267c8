"""Keeping a packed row within its limits where a sample has outgrown its measured length."""

from collections.abc import Sequence
from dataclasses import replace

from uniloader.loader.pipeline.collate import Encode
from uniloader.loader.pipeline.pipeline import Pipeline
from uniloader.loader.pipeline.stage import Item, images_in
from uniloader.loader.schedule.row_plan import RowPlan
from uniloader.loader.schedule.rows import Visit
from uniloader.loader.workers.request import Skip
from uniloader.structures.traits import TaskTraits
from uniloader.utils.first_warning import warn_of_first

_ADVICE = (
    "If its files have changed, run `uniloader index --rebuild`. A random transform can also cause this."
)


def fitted(
    items: list[Item], row: Sequence[Visit], plan: RowPlan, pipeline: Pipeline, skip: Skip
) -> list[Item]:
    """Return the row's items. Of those that overflow it, some are cut, and the others become bad samples."""
    items, slots = list(items), [visit.slot for visit in row if visit.slot]
    for item, slot in zip(items, slots, strict=True):
        if item.fault is None and plan.max_images and (count := images_in(item.sample)) > slot.images:
            if count > plan.max_images:
                item.fail(
                    f"it has {count} images or frames, and PACK.MAX_IMAGES is {plan.max_images}. Raise that, "
                    "or take fewer frames."
                )
            elif sum(images_in(own.sample) for own in items if own.fault is None) > plan.max_images:
                item.fail(f"it has {count} images or frames, but was measured with {slot.images}. {_ADVICE}")
    for number, (item, slot) in enumerate(zip(items, slots, strict=True)):
        surplus, length = sum(map(_tokens, items)) - plan.max_tokens, _tokens(item)
        if surplus > 0 and length > slot.tokens:
            problem = f"it has {length} tokens, but its row has kept {slot.tokens}"
            items[number] = _cut(item, max(slot.tokens, length - surplus), pipeline, skip)
            if items[number].fault is None:
                warn_of_first("outgrown", f"Sample {item.record.key} is cut, as {problem}. {_ADVICE}")
            else:
                items[number].fail(f"{problem}. {_ADVICE}")
    return items


def _tokens(item: Item) -> int:
    return 0 if item.fault else int(item.encoded["inputs"]["input_ids"].shape[1])


def _cut(item: Item, tokens: int, pipeline: Pipeline, skip: Skip) -> Item:
    """The item loaded again, with the same draws, by a task that gives at most so many `tokens`."""
    read = pipeline.read
    assert read.task.within is not None
    encode = Encode(read.task_name, TaskTraits.of(read.task.within(tokens)), may_draw=True)
    (shorter,) = replace(pipeline, encode=encode).load([(item.index, item.key)], skip)
    if _tokens(shorter) > tokens:  # a subclass's own `encode` need not cut
        shorter.fail("it cannot be cut.")
    return shorter
