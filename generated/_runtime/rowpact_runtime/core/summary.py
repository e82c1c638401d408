"""What a batch run did."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .engine import RunStopped


@dataclass(frozen=True)
class Summary:
    rows_out: int
    output: str
    rejects: str
    ledger: str
    rejected: dict[str, int] = field(default_factory=dict)  # By reason.
    calls: int = 0
    reused: int = 0  # Answers that came from the ledger.
    tokens_in: int = 0
    tokens_out: int = 0

    @property
    def rows_in(self) -> int:
        return self.rows_out + sum(self.rejected.values())

    def figures(self) -> dict[str, Any]:
        return {"rows_in": self.rows_in, **asdict(self)}

    def __str__(self) -> str:
        rejected, calls, tokens = f"{self.rows_in - self.rows_out:,}", f"{self.calls:,}", ""
        if self.rejected:
            reasons = ", ".join(f"{reason} {n:,}" for reason, n in sorted(self.rejected.items()))
            rejected += f" ({reasons})"
        if self.reused:
            calls += f" ({self.reused:,} more in the ledger)"
        if self.tokens_in:
            tokens = f"{self.tokens_in:,} in, {self.tokens_out:,} out"
        lines = {
            "rows in": f"{self.rows_in:,}",
            "rows out": f"{self.rows_out:,}",
            "rejected": rejected,
            "calls": calls,
            "tokens": tokens,
            "output": self.output,
            "rejects": self.rejects,
            "ledger": self.ledger,
        }
        return "\n".join(f"{name:<10}{value}" for name, value in lines.items() if value)


class RunFailed(RunStopped):
    """A run stopped, and this much of its summary is known."""

    def __init__(self, cause: str, figures: dict[str, Any]) -> None:
        super().__init__(cause)
        self.figures = figures
