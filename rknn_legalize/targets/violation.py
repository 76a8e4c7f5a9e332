"""A broken limit."""

from collections.abc import Iterator
from dataclasses import dataclass

from rknn_legalize.targets import Target


@dataclass(frozen=True)
class Violation:
    id: str
    message: str

    @property
    def severity(self) -> str:
        return {"op.cpu": "cpu", "op.unknown": "unchecked", "layer.form": "unchecked"}.get(
            self.id, "error"
        )


def at_most(target: Target, limit: str, subject: str, value: int) -> Iterator[Violation]:
    if value > (bound := target.bound(limit)):
        yield Violation(limit, f"{subject} is {value}, the limit is {bound}")
