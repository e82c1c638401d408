"""Get an answer to every request from an engine that may fail on some."""

from collections.abc import Iterator

from .engine import Answer, Engine, Request, RunStopped, TooSlow, canary_for
from .steps import Step


def answers(step: Step, engine: Engine, requests: list[Request]) -> Iterator[tuple[str, Answer]]:
    """If the engine raises, halve the requests until the poison row stands alone."""
    if not requests:
        return
    left = {request.key: request for request in requests}
    problem = "the engine gave no answer"
    try:
        for key, answer in engine.answer(step.task, requests):
            del left[key]
            yield key, answer
    except RunStopped:
        raise
    except Exception as error:
        problem = f"the engine failed: {error!r:.300}"
    if not left:
        return
    _require_working(step, engine)
    rest = list(left.values())
    if len(requests) == 1:
        yield requests[0].key, Answer(problem, "model_error")
    else:
        for half in (rest[::2], rest[1::2]):
            yield from answers(step, engine, half)


def answers_again(
    step: Step, engine: Engine, requests: list[Request]
) -> Iterator[tuple[str, Answer]]:
    """Requests that were too slow before may all be so again, with no fault in the set-up."""
    left = {request.key for request in requests}
    try:
        for key, answer in answers(step, engine, requests):
            left.remove(key)
            yield key, answer
    except TooSlow as error:
        yield from ((key, Answer(str(error), "model_error")) for key in left)


def _require_working(step: Step, engine: Engine) -> None:
    try:
        list(engine.answer(step.task, [canary_for(step.task)]))
    except RunStopped:
        raise
    except Exception as error:
        message = f"the model of step {step.name} fails on any prompt: {error!r:.300}"
        raise RunStopped(message) from error
