"""What the drafter would have done for a known response."""

from collections.abc import Sequence

from .._native import Drafter


def replay(
    drafter: Drafter,
    prompt: Sequence[int],
    response: Sequence[int],
    nodes: int,
    tree: bool,
    cache_salt: str | None = None,
) -> int:
    """The steps that a model which gave this response would take. The drafter then remembers it."""
    request = drafter.start(prompt, cache_salt=cache_salt)
    done = steps = 0
    while done < len(response):
        draft = request.propose(nodes, tree)
        # A parent precedes its children, so one walk through the nodes follows the response.
        end, last = done + 1, -1
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            if parent == last and end < len(response) and token == response[end - 1]:
                end, last = end + 1, node
        request.accept(response[done:end])
        done, steps = end, steps + 1
    request.finish()
    return steps
