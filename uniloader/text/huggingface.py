"""Any fast tokenizer that transformers can load."""

import os
from collections.abc import Sequence
from typing import Any

from uniloader.config import TOKENIZERS, CfgNode, configurable, plain_arguments
from uniloader.config.components import hub_name_or_path
from uniloader.text.encoding import word_id
from uniloader.utils.errors import ConfigError


@TOKENIZERS.register(built_in=True)
class HuggingFaceTokenizer:
    """The tokenizer at `path`: a hub name, a folder from `save_pretrained`, or a BERT `vocab.txt`.

    It has `cls_id`, `sep_id`, `pad_id`, `mask_id`, `unk_id`, `true_id` and `false_id`, or None for each.
    """

    @configurable
    def __init__(self, path: str = "google-bert/bert-base-uncased") -> None:
        loaded = _load(os.fspath(path))
        # Only the Rust tokenizer is kept: it is faster, and a spawned worker need not import transformers.
        self._backend = loaded.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.vocab_size: int = len(loaded)
        self.special_ids = frozenset(loaded.all_special_ids)
        self.cls_id: int | None = loaded.cls_token_id
        self.sep_id: int | None = loaded.sep_token_id
        self.sep_token: str | None = loaded.sep_token or loaded.eos_token
        self.unk_id: int | None = loaded.unk_token_id
        self.mask_id: int | None = loaded.mask_token_id
        self.pad_id: int = next(i for i in (loaded.pad_token_id, loaded.eos_token_id, 0) if i is not None)
        example = self._backend.encode("a")
        own = [position for position, text in enumerate(example.sequence_ids) if text is not None]
        self.prefix_ids: list[int] = example.ids[: own[0]]
        self.suffix_ids: list[int] = example.ids[own[-1] + 1 :]
        if not self.suffix_ids and loaded.eos_token_id is not None:  # or a caption would never end
            self.suffix_ids = [loaded.eos_token_id]
        self.true_id, self.false_id = word_id(self, "true"), word_id(self, "false")

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Read the options. `PATH` becomes absolute if it exists, and is otherwise a hub name."""
        return {name: hub_name_or_path(cfg, path) for name, path in plain_arguments(cls, cfg).items()}

    def tokenize(self, text: str) -> tuple[list[int], list[int]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.word_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(i) for i in ids if int(i) not in self.special_ids]).strip()


def _load(path: str) -> Any:
    import transformers

    folder = os.path.dirname(path) if os.path.isfile(path) else path
    files = set(os.listdir(folder or ".")) if os.path.exists(path) else set()
    try:
        if "vocab.txt" in files and not files & {"config.json", "tokenizer_config.json"}:
            return transformers.BertTokenizer.from_pretrained(folder or ".")
        loaded = transformers.AutoTokenizer.from_pretrained(folder or ".")
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"cannot load the tokenizer {path} ({reason}). "
            "Set TOKENIZER.PATH to a folder from save_pretrained, or to a hub name that can be reached."
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise ConfigError(f"{path} has no fast tokenizer. Choose one that has a tokenizer.json.")
    return loaded
