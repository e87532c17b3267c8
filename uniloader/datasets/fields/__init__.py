"""`FIELDS`: which column of a table, or member of a shard, gives each field of a record."""

# The formats import these from here, but they are not public.
# ruff: noqa: F401

from uniloader.datasets.fields.choice import Choice
from uniloader.datasets.fields.clips import are_cut_already
from uniloader.datasets.fields.conversation import with_conversation
from uniloader.datasets.fields.mapping import FieldMap, Fields
from uniloader.datasets.fields.rows import read_row
from uniloader.datasets.fields.values import MEDIA, Embedded, pack, parsed, unpack
from uniloader.io.parsing.bad_rows import ColumnError
