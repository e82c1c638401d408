"""Two places that SQL reads a typed value from: a table's column, and a JSON answer."""

from dataclasses import dataclass

from rowpact.platforms.databricks.sql import call, literal, name, type_of
from rowpact.runtime.core.columns import Column

DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
OFFSET = "(Z|[+-][0-9]{2}:[0-9]{2})"
# JSON functions drop a string's quotes, so a _ at its start tells "3" from 3. Keys get one too.
JSON_STRING = r'"((?:[^"\\]|\\.)*+)"'
JSON_STARTS = {"object": "{", "array": "[", "string": "_"}


def matches(text: str, pattern: str) -> str:
    whole = rf"\A(?:{pattern})\z"
    return f"{text} RLIKE {literal(whole)}"


def marked_json(text: str) -> str:
    return call("regexp_replace", text, literal(JSON_STRING), literal('"_$1"'))


@dataclass(frozen=True)
class Stored:
    """A column of the source, whose type need not be the contract's."""

    sql: str
    is_text: bool = False  # Known to be a STRING.

    def missing(self, column: Column) -> str:
        if column.type in ("integer", "number"):
            return f"nullif({self._text}, 'NaN') IS NULL"
        return f"{self.sql} IS NULL"

    def mistyped(self, column: Column) -> str | None:
        value = self.scalar(column)
        match column.type:
            case "integer":
                whole = f"{value} = try_cast({self.sql} AS DOUBLE)"
                return f"{self._text} <> 'NaN'\n  AND NOT coalesce({whole}, FALSE)"
            case "number":
                return f"{self._text} <> 'NaN' AND {value} IS NULL"
            case "boolean":
                return f"{self.sql} IS NOT NULL AND {value} IS NULL"
            case "date" | "timestamp":
                # A cast alone would take 2026 for a date, and drop the time of a timestamp.
                shape = DAY + ("( 00:00:00)?" if column.type == "date" else ".*")
                return _not_real(self.sql, matches(self._text, shape), value)
        return None

    def scalar(self, column: Column) -> str:
        match column.type:
            case "string":
                return self._text
            case "number":
                return f"try_cast(nullif({self._text}, 'NaN') AS DOUBLE)"
            case "boolean":
                return f"try_cast({self._text} AS BOOLEAN)"
        return f"try_cast({self.sql} AS {type_of(column)})"

    def items(self) -> str:
        return self.sql

    def field(self, field: str) -> "Stored":
        return Stored(f"{self.sql}.{name(field)}")

    @property
    def _text(self) -> str:
        return self.sql if self.is_text else f"CAST({self.sql} AS STRING)"


@dataclass(frozen=True)
class Answered:
    """Part of an answer, as text from marked_json."""

    json: str
    path: str = "$"

    @property
    def sql(self) -> str:
        return self.json if self.path == "$" else f"get_json_object({self.json}, '{self.path}')"

    def missing(self, column: Column) -> str:
        return f"{self.sql} IS NULL"

    def mistyped(self, column: Column) -> str | None:
        if start := JSON_STARTS.get(column.type):
            return f"NOT startswith({self.sql}, {literal(start)})"
        if column.type == "boolean":
            return f"{self.sql} NOT IN ('true', 'false')"
        if column.type in ("date", "timestamp"):
            shape = f"_{DAY}" + (f"[T ]{CLOCK}{OFFSET}?" if column.type == "timestamp" else "")
            return _not_real(self.sql, matches(self.sql, shape), self.scalar(column))
        return f"{self.sql} IS NOT NULL\n  AND {self.scalar(column)} IS NULL"

    def scalar(self, column: Column) -> str:
        text = (
            f"substr({self.sql}, 2)" if column.type in ("string", "date", "timestamp") else self.sql
        )
        if column.type == "timestamp":  # With no offset it is in UTC, whatever the session's zone.
            zone = f"IF({matches(text, '.*' + OFFSET)}, '', 'Z')"
            text = call("concat", text, zone)
        return text if column.type == "string" else f"try_cast({text} AS {type_of(column)})"

    def items(self) -> str:
        return f"from_json({self.sql}, 'ARRAY<STRING>')"

    def field(self, field: str) -> "Answered":
        return Answered(self.json, f"{self.path}._{field}")


Reader = Stored | Answered


def _not_real(source: str, well_formed: str, moment: str) -> str:
    real = call("coalesce", f"{well_formed}\n  AND year({moment}) BETWEEN 1 AND 9999", "FALSE")
    return f"{source} IS NOT NULL AND NOT {real}"
