"""Answers for prompts that never reach the model."""

from ...core.engine import Answer


def too_long(tokens: int, most: int) -> Answer:
    problem = f"The prompt has {tokens:,} tokens, and the model takes {most:,}."
    return Answer(problem, "too_long", tokens)


def not_text(prompt: str) -> Answer | None:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        return Answer(f"The prompt is not valid Unicode at character {error.start}.", "model_error")
    return None
