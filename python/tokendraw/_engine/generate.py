"""One text, on a model's default engine."""

from typing import Unpack

from .._sampling.settings import Settings
from .._text.prompts import Prompt
from ..backends._protocol import Backend
from .results import Generation
from .runner import Costs, Options, Speculate
from .stream import Stream


def stream(
    model: Backend,
    prompt: Prompt,
    settings: Settings | None = None,
    seed: int | None = None,
    max_tokens: int = 256,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    *,
    costs: Costs | None = None,
    **options: Unpack[Options],
) -> Stream:
    """Continues `prompt`, chunk by chunk. It is text, ids or chat messages.

    `speculate` is "off", "auto", "pool", "model", "ouroboros", or a pool, a drafter or an
    `Ouroboros` to reuse. `costs` sizes the drafts: the seconds of a pass by its draft nodes, as
    `tokendraw bench` prints them, in place of the backend's own table. The options are:

    - `stop`: a string, or several, at which the text ends.
    - `constraint`: a grammar, such as `tokendraw.grammar.json_schema(...)`, or a list of them.
    - `banned_strings`: a string, or several, that the text must not hold. It goes back to avoid
      them. With `banned_strings_ignore_case`, their case does not matter.
    - `processors`: pure functions `fn(tokens, logits) -> logits`, which run before all else.
    - `heal_prompt`: drop the prompt's last token, and let the model spell it again.
    - `template`: arguments for the chat template, such as `enable_thinking`.
    - `reasoning`: tell a thinking block from the answer. Grammars, stops and tools wait for that.
      "auto" turns it on for a chat whose template has the end tag.
    - `tools`, `tool_choice` and `parallel_tool_calls`: as in OpenAI's API. Calls fit their schemas.
    - `tool_format`: how the model writes a call, if its chat template does not show that.
    - `logprobs` and `logprob_mode`: report on each token, with that many of the likeliest.
    - `survivors`: add to each report the ids that its token was drawn from.
    - `cache_salt`: a string or bytes. A request shares prefixes and drafts only within its salt.
    - `watermark`: a `Watermark` with which to mark the text.
    - `rule`: "match", or with `speculate="model"` also "rejection" or "block".
    - `width`: a fixed number of draft nodes, in place of sizing by cost.
    - `clock`: a function that gives the time in seconds.
    """
    return Stream(
        model, prompt, settings, seed, max_tokens, speculate, draft_model, costs=costs, **options
    )


def generate(
    model: Backend,
    prompt: Prompt,
    settings: Settings | None = None,
    seed: int | None = None,
    max_tokens: int = 256,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    *,
    costs: Costs | None = None,
    **options: Unpack[Options],
) -> Generation:
    """Continues `prompt` to its end. The arguments are those of `stream`."""
    run = Stream(
        model, prompt, settings, seed, max_tokens, speculate, draft_model, costs=costs, **options
    )
    result = run._result()
    if isinstance(result.error, StopIteration):
        raise RuntimeError("the model or a callback raised StopIteration") from result.error
    if result.error is not None:
        raise result.error
    return result
