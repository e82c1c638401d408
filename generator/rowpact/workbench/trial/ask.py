"""Ask the models as a run would: recorded answers first, and one call for equal requests."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import Progress

from rowpact.console.progress import PlainLines
from rowpact.job.job import Job
from rowpact.runtime.core.engine import Answer, Engine, Model, Request, RunStopped
from rowpact.runtime.core.identity import request_for
from rowpact.runtime.core.rows import Row, answered, skipped
from rowpact.runtime.core.steps import Step
from rowpact.workbench.trial.kept import FOLDER, keeping
from rowpact.workbench.trial.models import as_sent
from rowpact.workbench.trial.recorded import newest_entries, recorded_answers, shelf_in


class Trial(NamedTuple):
    rows: list[Row]
    answers: dict[str, dict[int, Answer]]  # By step, then by the row's index.
    counts: Counter[str]  # calls, reused, tokens_in and tokens_out.


@dataclass
class Asker:
    display: Progress
    keeps: bool = False  # Keep new answers, and reuse those that were kept.
    fresh: bool = False  # Reuse nothing.
    engines: dict[Any, Engine] = field(default_factory=dict)

    def run(self, job: Job, models: dict[str, Model], rows: Sequence[Row]) -> Trial:
        trial = Trial(list(rows), {}, Counter(calls=0, reused=0, tokens_in=0, tokens_out=0))
        for step in job.steps:
            self._step(job, as_sent(job, step), models[step.name], trial)
        return trial

    def _step(self, job: Job, step: Step, model: Model, trial: Trial) -> None:
        requests: dict[int, Request] = {}
        for index, row in enumerate(trial.rows):
            if row.reject:
                continue
            if step.applies_to(row.values):
                requests[index] = request_for(step, row.values)
            else:
                trial.rows[index] = skipped(row, step)
        # An answer may quote a sensitive column, so it goes nowhere that the spec does not name.
        shelf = shelf_in(job, FOLDER, step, model) if self.keeps and not step.sensitive else None
        distinct = {request.key: request for request in requests.values()}
        answers = {} if self.fresh else _known(job, step, model, shelf, distinct)
        new = [request for key, request in distinct.items() if key not in answers]
        if len(new) > job.target.max_calls:
            raise RunStopped(
                f"step {step.name} needs {len(new):,} new calls, and max_calls is "
                f"{job.target.max_calls:,}; it made none. Raise `max_calls`, or give fewer --rows"
            )
        trial.counts.update(calls=len(new), reused=len(answers))
        asked = self._ask(job, step, model, new) if new else iter(())
        for key, answer in keeping(shelf, step, asked) if shelf and new else asked:
            answers[key] = answer
            trial.counts.update(tokens_in=answer.tokens_in, tokens_out=answer.tokens_out)
        verdicts = {key: step.judge(answer) for key, answer in answers.items()}
        trial.answers[step.name] = {index: answers[key] for index, (key, _) in requests.items()}
        for index, (key, _) in requests.items():
            trial.rows[index] = answered(trial.rows[index], verdicts[key])

    def _ask(
        self, job: Job, step: Step, model: Model, requests: list[Request]
    ) -> Iterator[tuple[str, Answer]]:
        task = self.display.add_task(f"{step.name}: loading the model", total=len(requests))
        lines = PlainLines(self.display)
        lines.echo(f"{step.name}: {len(requests):,} new calls")
        with chdir(job.root):
            # A relative path names other weights in another project.
            if (which := (job.root, model)) not in self.engines:
                self.engines[which] = model.load()
        self.display.update(task, description=step.name)
        for done, result in enumerate(self.engines[which].answer(step.task, requests), 1):
            self.display.advance(task)
            if lines.due:
                lines.echo(f"{step.name}: {done:,} of {len(requests):,}")
            yield result


def _known(
    job: Job, step: Step, model: Model, shelf: Path | None, keys: Collection[str]
) -> dict[str, Answer]:
    """The newest answers, from the target's ledger or from those that were kept."""
    entries = [*(recorded_answers(job, step, model, keys) or {}).values()]
    entries += newest_entries(shelf, keys).values() if shelf else ()
    return {key: Answer(text, status) for key, _, text, status in sorted(entries)}
