"""The loop and its hooks. It assumes nothing about models or data."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from uniloader.engine.reporting.events import EventStorage


class HookBase:
    """Work around the steps. `self.trainer` is set on registration."""

    trainer: Any

    def before_train(self) -> None:
        """Called once, before the first step."""

    def before_step(self) -> None:
        """Called with `trainer.iter` at the step to come."""

    def after_backward(self) -> None:
        """Called when the step's gradients are complete, before clipping and the update."""

    def after_step(self) -> None:
        """Called with `trainer.iter` at the step just done."""

    def after_train(self) -> None:
        """Called also after a failure; then `trainer.iter` is below `trainer.max_iter`."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and builtins to keep in checkpoints. A resume passes them to `load_state_dict`."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on what `state_dict` gave."""


class TrainerBase:
    """Calls `run_step` from `start_iter` up to `max_iter`, with the hooks around it."""

    def __init__(self) -> None:
        self.iter = self.start_iter = self.max_iter = 0
        self.storage = EventStorage()
        self._hooks: list[HookBase] = []

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Add hooks, which run in this order. None is passed over."""
        for hook in hooks:
            if hook is not None:
                hook.trainer = self
                self._hooks.append(hook)

    def run_step(self) -> None:
        raise NotImplementedError

    def train(self, start_iter: int, max_iter: int) -> Any:
        self.iter, self.start_iter, self.max_iter = start_iter, start_iter, max_iter
        with EventStorage(start_iter) as self.storage, ExitStack() as at_the_end:
            for hook in reversed(self._hooks):
                at_the_end.callback(hook.after_train)  # each runs even if an earlier one fails
            self.call_hooks("before_train")
            for step in range(start_iter, max_iter):
                self.iter = self.storage.iter = step
                self.call_hooks("before_step")
                self.run_step()
                self.call_hooks("after_step")
            self.iter = max(start_iter, max_iter)

    def call_hooks(self, moment: str) -> None:
        for hook in self._hooks:
            getattr(hook, moment)()

    def state_dict(self) -> dict[str, Any]:
        return {type(hook).__qualname__: state for hook in self._hooks if (state := hook.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for hook in self._hooks:
            if type(hook).__qualname__ in state:
                hook.load_state_dict(state[type(hook).__qualname__])
