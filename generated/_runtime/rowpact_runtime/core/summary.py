"""What a batch run did."""

from dataclasses import dataclass, field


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

    def __str__(self) -> str:
        reasons = ", ".join(f"{reason} {n:,}" for reason, n in sorted(self.rejected.items()))
        tokens = f"{self.tokens_in:,} in, {self.tokens_out:,} out" if self.tokens_in else ""
        lines = {
            "rows in": f"{self.rows_in:,}",
            "rows out": f"{self.rows_out:,}",
            "rejected": f"{self.rows_in - self.rows_out:,}" + (reasons and f" ({reasons})"),
            "calls": f"{self.calls:,}"
            + f" ({self.reused:,} more in the ledger)" * (self.reused > 0),
            "tokens": tokens,
            "output": self.output,
            "rejects": self.rejects,
            "ledger": self.ledger,
        }
        return "\n".join(f"{name:<10}{value}" for name, value in lines.items() if value)
