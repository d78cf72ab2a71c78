"""What a reader is told about the user's wishes."""

from dataclasses import dataclass

from unshard.errors import UnshardError


@dataclass(frozen=True)
class Request:
    key: str | None = None  # which entry is the model
    has_reference: bool = False  # a reference will prove that nothing is missing
    problems: list[str] | None = None  # given by `inspect`, which describes even what cannot be converted

    def refuse(self, error: UnshardError) -> None:
        """For a defect after which the rest can still be described."""
        if self.problems is None:
            raise error
        self.problems.append(error.args[0])
