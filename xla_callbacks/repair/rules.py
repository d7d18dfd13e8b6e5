"""What may be done to the batches of one loader, and what is said when something may not."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Key = str | int  # of a field in a batch
LENGTHS, ROWS, CACHE = "lengths", "rows", "cache"


class Obstacle(Exception):
    """A repair cannot be shown to change nothing. `reason` is a whole clause, which names `field` if there is one."""

    def __init__(self, field: Key | None, reason: str) -> None:
        super().__init__(field, reason)
        self.field, self.reason = field, reason


class AlreadySaid(Obstacle):
    """A fault of ours, which has had its one warning."""


@dataclass(frozen=True, kw_only=True)
class PaddingRules:
    """What is known of the model and its loss. None stands for unknown, and the batches then have to show it."""

    max_length: int | None = None
    pad_id: int | None = None
    ignore_index: int = -100
    names: Mapping[Key, str] = field(default_factory=dict)  # the usual names of fields that go by others
    has_token_labels: bool | None = None
    has_decoder: bool | None = None  # beside an encoder
    pads_left: bool = False  # for a batch that has no padding to tell by
    may_pad_left: bool = True  # False if that would move the positions of the tokens
    pads_decoder: bool = True
    needs_mask: bool = True
    batch_size: int | None = None  # to fill short batches to
    masks_added_rows: bool = False  # for a trainer that counts tokens by the mask
    rows_need_proof: bool = False  # the labels must already hold the ignore index
    against_lengths: Obstacle | None = None
    against_rows: Obstacle | None = None

    def forbidding(self, obstacle: Obstacle) -> "PaddingRules":
        return PaddingRules(batch_size=self.batch_size, against_lengths=obstacle, against_rows=obstacle)
