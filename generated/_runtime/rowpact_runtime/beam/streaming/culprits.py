"""Get an answer for every request, and set aside a request that breaks the engine."""

from collections.abc import Sequence

from ...core.engine import CANARY, Answer, Engine, Request, RunStopped, Task


def answer_rest(
    task: Task, engine: Engine, requests: Sequence[Request], answers: dict[str, Answer]
) -> None:
    """Add the missing answers as they arrive, so that a second call goes on where this failed."""
    if not (left := [request for request in requests if request.key not in answers]):
        return
    try:
        answers.update(engine.answer(task, left))
    except RunStopped:
        raise
    except Exception as error:
        list(engine.answer(task, [CANARY]))  # If this fails too, no row is to blame.
        if len(left) == 1:
            answers[left[0].key] = Answer(f"the engine failed: {error!r:.300}", "model_error")
        for half in (left[::2], left[1::2]):
            answer_rest(task, engine, half, answers)
