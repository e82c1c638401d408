"""The tables that a job keeps, and the statements that create, mark and tidy them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..core.columns import Column
from ..core.cost import CHARACTERS_A_TOKEN
from .answers import CONTEXT_LIMIT, ModelStep, is_complete
from .rows import REJECT_FIELDS
from .sql import call, literal, long_literal, name, table_name, type_of

WORK_INFIX = "__rowpact_"
# SQL cannot read a table's properties, but information_schema lists its tags.
OWNER_TAG = "rowpact_job"
LEDGER_VERSION = 2
FORMAT_1_COLUMNS = (
    "version INT, step STRING, request_hash STRING, status STRING, answer STRING, "
    "asked_at TIMESTAMP"
)
FORMAT_2_COLUMNS = (
    "fingerprint STRING, values_hash STRING, source_rows ARRAY<STRING>, "
    "tokens_in INT, tokens_out INT, model STRING, sinks ARRAY<STRING>"
)
# What a call takes from its request, for its entry.
CALL_COLUMNS = {
    "_hash": "STRING",
    "_hashes": "ARRAY<STRING>",
    "_prompt": "STRING",
    "_values": "STRING",
    "_row_ids": "ARRAY<STRING>",
    "_is_repeat": "BOOLEAN",  # It was asked before, and failed.
    "_step": "STRING",
}
# Of a request's entries, the first counts. A failure never hides an answer.
ENTRY_RANK = (
    "row_number() OVER (PARTITION BY _step, _hash ORDER BY status = 'model_error', asked_at DESC)"
)
# Format 1 took any error that spoke of the context for a prompt that is too long.
IS_TRUSTED = f"status <> 'too_long' OR answer RLIKE {CONTEXT_LIMIT}"
IS_UNANSWERED = "_entry IS NULL OR _entry.status = 'model_error'"
# An earlier version of the step gave the entry, so it is filed under another request's hash.
IS_KEPT = "_entry.version > 1 AND _entry.request_hash NOT IN (_hash, _hashes[1])"
# Equal for two tables with the same rows. Either part alone would take some values for others.
CHECKSUM = "sum(1BD * xxhash64(struct(*), to_json(struct(*))))"


@dataclass(frozen=True)
class Tables:
    """Names are as the spec writes them, unquoted."""

    job: str
    source: str
    output: str
    rejects: str
    ledger: str
    runs: str
    target: str
    sharers: tuple[str, ...] = ()  # The other targets that merge into the same output.
    other_sinks: tuple[str, ...] = ()  # The outputs of the targets that share only the ledger.

    @property
    def written(self) -> tuple[str, ...]:
        return self.output, self.rejects, self.ledger, self.runs

    @property
    def pipeline(self) -> str:
        return f"{self.job}.{self.target}"

    @property
    def owner_mark(self) -> str:
        """A table is created with this comment, so that it is known even before it has its tag."""
        return f"Written by rowpact job {self.job}."

    def work(self, purpose: str) -> str:
        """The quoted name of a table that lasts for one run."""
        return self.notes(f"{self.target}__{purpose}" if self.sharers else purpose)

    def notes(self, purpose: str) -> str:
        """The quoted name of a table that only the jobs of this output read."""
        return table_name(self.output + WORK_INFIX + purpose.lower())

    def ownership_checks(self, tables: Sequence[str]) -> Iterator[str]:
        why = f"'the table ' || table_name || ' is not ours to write: it lacks the tag {OWNER_TAG}'"
        tagged = f"tag_name = '{OWNER_TAG}' AND tag_value = {literal(self.job)}"
        for schema, group in groupby(sorted(tables), key=lambda table: table.rpartition(".")[0]):
            catalog, schema = schema.split(".")
            facts = f"{table_name(catalog)}.information_schema"
            among = call("IN ", *(literal(table.rpartition(".")[2]) for table in group))
            yield (
                f"SELECT raise_error({why})\nFROM {facts}.tables "
                f"WHERE table_schema = {literal(schema)} AND table_name {among} "
                f"AND NOT contains(coalesce(comment, ''), {literal(self.owner_mark)}) "
                f"AND table_name NOT IN (SELECT table_name FROM {facts}.table_tags "
                f"WHERE schema_name = {literal(schema)} AND {tagged})"
            )

    def check_never_merged(self) -> str:
        """A job that replaces its output would delete the rows of every other night."""
        catalog, schema, table = self.output.split(".")
        why = "'the sink has had `mode: merge`: to replace all its rows, first drop ' || table_name"
        return (
            f"SELECT raise_error({why})\nFROM {table_name(catalog)}.information_schema.tables "
            f"WHERE table_schema = {literal(schema)} "
            f"AND table_name = {literal(table + WORK_INFIX + 'uses')}"
        )

    def tag(self, table: str) -> str:
        return f"ALTER TABLE {table_name(table)} SET TAGS ('{OWNER_TAG}' = {literal(self.job)})"

    def create_rejects_and_ledger(self) -> list[str]:
        """A new ledger starts in format 1, and takes the same upgrade as an old one."""
        fields = ", ".join(f"{name(field)} STRING" for field in REJECT_FIELDS)
        create, comment = "CREATE TABLE IF NOT EXISTS", f"COMMENT {literal(self.owner_mark)}"
        return [
            f"{create} {table_name(self.rejects)} ({fields}) {comment}",
            f"{create} {table_name(self.ledger)} ({FORMAT_1_COLUMNS}) {comment}",
            self.tag(self.rejects),
            self.tag(self.ledger),
        ]

    def upgrade_ledger(self) -> list[str]:
        """The columns come last, so a run that is killed in between starts over."""
        alter = f"ALTER TABLE {table_name(self.ledger)}"
        return [f"{alter} CLUSTER BY (request_hash)", f"{alter} ADD COLUMNS ({FORMAT_2_COLUMNS})"]

    def column_change(self, columns: Sequence[Column]) -> str:
        """A query for what publishing these columns does to the output table."""
        catalog, schema, table = self.output.split(".")
        typed = (f"{each.name}:{type_of(each)}".lower() for each in columns)
        is_lost = call(
            "lower(column_name || ':' || translate(full_data_type, ' `', '')) NOT IN ",
            *(long_literal(text.replace(" ", "").replace("`", "")) for text in typed),
        )
        return (
            f"SELECT CASE WHEN count(*) = 0 THEN 'create' WHEN bool_or({is_lost}) THEN 'replace' "
            f"WHEN count(*) < {len(columns)} THEN 'add' ELSE 'none' END "
            f"FROM {table_name(catalog)}.information_schema.columns "
            f"WHERE table_schema = {literal(schema)} AND table_name = {literal(table)}"
        )

    def replace_output(self, properties: Mapping[str, str]) -> str:
        """The start of a statement. It drops any other properties, since SQL cannot read them."""
        clauses = f"COMMENT {literal(self.owner_mark)}"
        if properties:
            clauses += f" {table_properties(properties)}"
        return f"CREATE OR REPLACE TABLE {table_name(self.output)} {clauses} AS"

    def set_properties(self, properties: Mapping[str, str]) -> Iterator[str]:
        if properties:
            yield f"ALTER TABLE {table_name(self.output)} SET {table_properties(properties)}"

    def describe_output(self, description: str, columns: Sequence[Column]) -> Iterator[str]:
        output = table_name(self.output)
        yield self.tag(self.output)
        if description:
            yield f"COMMENT ON TABLE {output} IS {literal(description)}"
        for column in columns:
            if column.description:
                comment = literal(column.description)
                yield f"ALTER TABLE {output} ALTER COLUMN {name(column.name)} COMMENT {comment}"

    def entry(self, step: ModelStep) -> list[str]:
        """A ledger entry's columns in their order, from a call and its outcome."""
        return [
            str(LEDGER_VERSION),
            "_step",
            entry_hash([step]),
            "status",
            "answer",
            "now()",
            literal(step.fingerprint),
            "_values",
            "_row_ids",
            tokens("_request" if step.sensitive else "_prompt"),
            "0 AS tokens_out" if step.format == "vector" else tokens("_raw"),
            f"{literal(step.model)} AS model",
            call("array", literal(self.output)),
        ]

    def is_noted(self, steps: Sequence[ModelStep]) -> str:
        """A query for whether `note_reuse` has nothing to do. It costs far less than that MERGE."""
        if any(step.keeps for step in steps):
            return f"SELECT count(*) = 0 FROM answers WHERE {self._lacks_note(steps, '_entry.')}"
        return (
            f"SELECT count(*) = 0 FROM (SELECT *, explode(_hashes) AS _filed FROM {self.work('requests')}) "
            f"JOIN {table_name(self.ledger)} ON request_hash = _filed WHERE {self._lacks_note(steps, '')}"
        )

    def _lacks_note(self, steps: Sequence[ModelStep], entry: str) -> str:
        lacks = [f"{entry}version = 1", f"size(array_except(_row_ids, {entry}source_rows)) > 0"]
        if self.other_sinks:
            lacks.append(f"NOT arrays_overlap({entry}sinks, {text_array([self.output])})")
        if any(step.keeps for step in steps):
            lacks.append(_is_renamed(steps))
        return " OR ".join(lacks)

    def note_reuse(self, steps: Sequence[ModelStep], is_wanted: str) -> str:
        """It reads the view `answers`, and touches only the entries that lack something."""
        keeps = any(step.keeps for step in steps)
        users = ["source_rows = array_union(coalesce(source_rows, _row_ids), _row_ids)"]
        facts = [
            f"version = {LEDGER_VERSION}",
            f"request_hash = {entry_hash(steps)}",
            "fingerprint = _fingerprint",
            "values_hash = _values",
        ]
        if self.other_sinks:
            users.append(f"sinks = array_union(sinks, {text_array([self.output])})")
        if keeps:  # Old answers are found by their step's name, so a renamed step takes them along.
            facts.append(f"step = IF({_is_renamed(steps)}, _step, step)")
        reused = f"FROM answers WHERE {is_wanted} AND ({self._lacks_note(steps, '_entry.')})"
        salts = [salt for step in steps for salt in set(step.salts)]
        if len(set(salts)) == len(salts) and not keeps:
            reused = f"SELECT * {reused}"
        else:  # Two requests may share an entry, and MERGE takes it only once.
            alike = "_entry, _step, _hash, _hashes, _fingerprint, _values"
            reused = (
                f"SELECT _one.*, _row_ids FROM (SELECT first(struct({alike})) AS _one, "
                f"flatten(collect_list(_row_ids)) AS _row_ids {reused} GROUP BY _entry.request_hash)"
            )
        kept = f"WHEN MATCHED AND {IS_KEPT} THEN UPDATE SET {', '.join(users)} " if keeps else ""
        return (
            f"MERGE INTO {table_name(self.ledger)} USING ({reused}) AS reused "
            f"ON request_hash = _entry.request_hash {kept}"
            f"WHEN MATCHED THEN UPDATE SET {', '.join(facts + users)}"
        )

    def prune(self, is_wanted: str, needed: Sequence[str]) -> str:
        """`needed` are queries for the hashes of the entries that stay."""
        ledger = table_name(self.ledger)
        unused = [f"SELECT request_hash AS _unused FROM {ledger} WHERE {is_wanted}", *needed]
        return (
            f"MERGE INTO {ledger} USING ({' EXCEPT '.join(unused)}) "
            "AS unused ON request_hash = _unused WHEN MATCHED THEN DELETE"
        )

    def hashes_of_this_run(self, steps: Sequence[ModelStep]) -> list[str]:
        queries = [f"SELECT explode(_hashes) FROM {self.work('requests')}"]
        if any(step.keeps for step in steps):
            queries.append(f"SELECT _filed FROM {self.work('kept')}")
        return queries


def _is_renamed(steps: Sequence[ModelStep]) -> str:
    return call("_entry.step NOT IN ", *(literal(step.name) for step in steps))


def provenance(step: ModelStep) -> dict[str, str]:
    """From `answers`. An entry of format 1 names no model, which is known unless it was kept."""
    if not step.provenance:
        return {}
    model, version, at = map(name, (column.name for column in step.provenance))
    return {
        model: f"coalesce(_entry.model, IF({IS_KEPT}, NULL, {literal(step.model)}))",
        version: "left(sha2(coalesce(_entry.fingerprint, _fingerprint), 256), 12)",
        at: "date_trunc('SECOND', _entry.asked_at)",
    }


def table_properties(properties: Mapping[str, str]) -> str:
    pairs = (f"{literal(key)} = {long_literal(value)}" for key, value in properties.items())
    return call("TBLPROPERTIES ", *pairs)


def text_array(texts: Iterable[str]) -> str:
    """With the type of a stored array, which Sail's functions on two arrays insist on."""
    return f"CAST({call('array', *map(literal, texts))} AS ARRAY<STRING>)"


def tokens(text: str) -> str:
    """An estimate, since ai_query counts none."""
    return f"ceil(length({text}) / {CHARACTERS_A_TOKEN})"


def create_calls(table: str) -> str:
    columns = ", ".join(f"{column} {kind}" for column, kind in CALL_COLUMNS.items())
    return f"CREATE OR REPLACE TABLE {table} ({columns}, _chunk INT) PARTITIONED BY (_step, _chunk)"


def chunk_number(chunks: int) -> str:
    """The trial is chunk 0. A hash spreads the other calls evenly, with no sort."""
    return f"coalesce(_trial, 1 + crc32(_hash) % {chunks})"


def entry_hash(steps: Sequence[ModelStep]) -> str:
    """Only a complete answer is filed under the hash that leaves out max_tokens."""
    complete = "status = 'ok'"
    if json_steps := [literal(step.name) for step in steps if step.format == "json"]:
        is_other = call("_step NOT IN ", *json_steps)
        complete += f" AND ({is_other} OR {is_complete('answer')})"
    return f"IF({complete}, _hash, _hashes[1])"
