"""What `--var` gives to a command: the values for one run, or the days of a backfill."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta

from rowpact.console.errors import WrongCall
from rowpact.job.job import Job
from rowpact.platforms.modes import mode_of
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.variables import RANGE, Variable, assignments, checked, resolve

MOST_DAYS = 3660


@dataclass(frozen=True)
class Backfill:
    name: str  # Of the variable that goes through the days.
    runs: list[Values]  # The values of every variable, for each day in order.

    def argument_from(self, values: Values) -> str:
        """What runs that day and the rest."""
        return f"--var {self.name}={values[self.name]}{RANGE}{self.runs[-1][self.name]}"


@contextmanager
def _as_wrong_call() -> Iterator[None]:
    try:
        yield
    except RunStopped as error:
        raise WrongCall(str(error)) from None


def _given(job: Job, arguments: Sequence[str]) -> dict[str, str]:
    given = assignments(arguments)
    for name in given:
        if isinstance(job.target.vars.get(name), str):
            raise WrongCall(
                f"{name} is a constant: set it in a target's `vars`, and not with --var"
            )
    return given


def with_vars(job: Job, arguments: Sequence[str], reads_source: bool = True) -> Job:
    """A command that may not read the source lets a variable go without a value."""
    values_of = resolve if reads_source else checked
    with _as_wrong_call():
        return replace(job, vars=values_of(job.variables, _given(job, arguments)))


def each_with_vars(jobs: Sequence[Job], arguments: Sequence[str]) -> list[Job]:
    """Each job takes the variables that it uses. One that no job uses is an error."""
    used = {variable.name for job in jobs for variable in job.variables}
    given = []
    for job in jobs:
        only_others = used - {variable.name for variable in job.variables}
        own = [each for each in arguments if each.partition("=")[0] not in only_others]
        given.append(with_vars(job, own, reads_source=False))
    return given


def backfill_of(job: Job, arguments: Sequence[str]) -> Backfill | None:
    """None unless a date is given as FIRST..LAST."""
    with _as_wrong_call():
        given = _given(job, arguments)
        ranged = [v for v in job.variables if v.type == "date" and RANGE in given.get(v.name, "")]
        if not ranged:
            return None
        if len(ranged) > 1:
            raise WrongCall(f"give a range to {ranged[0].name} or {ranged[1].name}, not to both")
        name = ranged[0].name
        days = _days(ranged[0], given[name])
        values = resolve(job.variables, given | {name: days[0]})
    _check_days_are_kept(job, name)
    return Backfill(name, [values | {name: day} for day in days])


def _days(variable: Variable, text: str) -> list[str]:
    ends = text.split(RANGE)
    if len(ends) != 2 or not all(ends):
        raise WrongCall(f"write a range as --var {variable.name}=2026-12-01{RANGE}2026-12-31")
    first, last = (date.fromisoformat(str(variable.value(end))) for end in ends)
    count = (last - first).days + 1
    if count < 1:
        raise WrongCall(
            f"the range of {variable.name} ends on {last}, before its first day {first}"
        )
    if count > MOST_DAYS:
        raise WrongCall(
            f"the range of {variable.name} has {count:,} days, and the limit is {MOST_DAYS:,}"
        )
    return [str(first + timedelta(number)) for number in range(count)]


def _check_days_are_kept(job: Job, name: str) -> None:
    sink = job.target.sink
    if mode_of(job) == "merge" or getattr(sink, "partition_by", None) == name:
        return
    if sink.type != "stdout":
        raise WrongCall(
            "each day of this backfill would replace the output of the day before: give the sink "
            f"`mode: merge`, or `mode: replace_partitions` with `partition_by: {name}`"
        )
