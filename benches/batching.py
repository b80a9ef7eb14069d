"""Many texts at once, each method beside its peer in one run.

python benches/batching.py peer --data FOLDER       beside transformers' batched `generate`
python benches/batching.py alone --data FOLDER      beside our own plain decoding, one at a time
python benches/batching.py auto --data FOLDER       "auto" beside "off", at 1, 4 and 16 texts
python benches/batching.py prefixes --data FOLDER   the prompt tokens that are fed
"""

import argparse
import statistics
import time
from pathlib import Path

import tokendraw as td
from corpus import MODEL
from prompts import by_category

SYSTEM = "You are a helpful assistant. Answer clearly and briefly, and say so if you are not sure."
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}


def chats(model, texts, least=0, most=10**6):
    for text in texts:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        text = model.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        ids = model.tokenizer.encode(text, add_special_tokens=False)
        if least <= len(ids) <= most:
            yield ids


def sixteen_chats(model, data):
    """Prompts of 40 to 130 tokens, from each category in turn."""
    by_turn = zip(*by_category(data).values(), strict=False)
    return list(chats(model, (text for texts in by_turn for text in texts), 40, 130))[:16]


def race(label, methods, repeats):
    """The methods take turns, and the first is the one to beat."""
    times = {name: [] for name in methods}
    for _ in range(repeats):
        for name, method in methods.items():
            start = time.perf_counter()
            method()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(found) for name, found in times.items()}
    base = next(iter(medians.values()))
    cells = (f"{name} {seconds:.1f} s, {base / seconds:.2f}x" for name, seconds in medians.items())
    print(f"{label}: {'; '.join(cells)}", flush=True)


def engines(model, prompts, settings, tokens):
    """Each run has a new engine, with nothing cached and nothing learnt."""
    return {
        mode: lambda mode=mode: td.Engine(model, speculate=mode).generate(
            prompts, settings, 0, tokens
        )
        for mode in ("off", "auto")
    }


def peer(model, arguments):
    prompts, tokens = sixteen_chats(model, arguments.data), arguments.tokens
    padded = model.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    # Taking a backend's own model unpacks its weights.
    hf_model = warmed(arguments).model
    for label, fields in (("greedy", GREEDY), ("T 0.8, top_p 0.95", SAMPLED)):
        options = {"do_sample": True, "top_k": 0, **fields} if fields is SAMPLED else {}
        theirs = {
            "transformers": lambda options=options: hf_model.generate(
                **padded, min_new_tokens=tokens, max_new_tokens=tokens, **options
            )
        }
        ours = engines(model, prompts, td.Settings(min_tokens=tokens, **fields), tokens)
        race(label, theirs | ours, arguments.repeats)


def alone(model, arguments):
    prompts, tokens = sixteen_chats(model, arguments.data), arguments.tokens
    settings = td.Settings(min_tokens=tokens, **GREEDY)
    one_by_one = {
        "one at a time": lambda: [
            td.generate(model, ids, settings, 0, tokens, "off") for ids in prompts
        ]
    }
    race("greedy", one_by_one | engines(model, prompts, settings, tokens), arguments.repeats)


def paused_generate(engine, requests, tokens):
    """The requests of `Engine.generate`, to be run a step at a time."""
    maker = engine._runner.read_options({})
    made = [maker.make(*request, tokens) for request in requests]
    return td.Stream._submit(engine._runner, made, {}, is_stream=False)


def auto(model, arguments):
    """The 16 prompts go through one engine in groups. Every other prompt is sampled.

    The two modes take turns step by step, each on a backend of its own, prefill included.
    """
    backends, tokens = {"off": model, "auto": warmed(arguments)}, arguments.tokens
    requests = [
        (ids, td.Settings(min_tokens=tokens, **(SAMPLED if seed % 2 else GREEDY)), seed)
        for seed, ids in enumerate(sixteen_chats(model, arguments.data))
    ]
    for count in arguments.texts:
        engines = {mode: td.Engine(each, speculate=mode) for mode, each in backends.items()}
        groups = [requests[at : at + count] for at in range(0, len(requests), count)]
        times = [in_turns(engines, group, tokens) for group in groups]
        off, on = (len(requests) * tokens / sum(each[mode] for each in times) for mode in engines)
        worst = min(each["off"] / each["auto"] for each in times)
        print(
            f"{count} at a time: off {off:.1f} tokens a second, auto {on:.1f}, "
            f"{on / off:.2f}x, worst group {worst:.2f}x",
            flush=True,
        )


def in_turns(engines, requests, tokens):
    """The seconds that each engine takes."""
    seconds = dict.fromkeys(engines, 0.0)
    streams = {mode: paused_generate(each, requests, tokens) for mode, each in engines.items()}
    while going := [
        (stream.stats.tokens, mode, place)
        for mode, own in streams.items()
        for place, stream in enumerate(own)
        if not stream.finish_reason
    ]:
        (_, mode, place), start = min(going), time.perf_counter()
        next(streams[mode][place])
        seconds[mode] += time.perf_counter() - start
    return seconds


def prefixes(model, arguments):
    def fed(results):
        return sum(result.stats.prompt_tokens - result.stats.cached_tokens for result in results)

    engine, settings = td.Engine(model), td.Settings(**GREEDY)
    questions = by_category(arguments.data)["qa"]
    histories, results, new = [[], []], [], 0
    for turn in range(10):
        messages = histories[turn % 2]
        messages.append({"role": "user", "content": questions[turn]})
        [result] = engine.generate([messages], settings, 0, arguments.tokens)
        messages.append({"role": "assistant", "content": result.text})
        earlier = results[-2] if turn >= 2 else None
        new += result.stats.prompt_tokens
        # The last token of an answer is drawn and not fed.
        new -= earlier.stats.prompt_tokens + earlier.stats.tokens - 1 if earlier else 0
        results.append(result)
    total = sum(result.stats.prompt_tokens for result in results)
    print(f"two chats of five turns: {total} prompt tokens, {new} new, {fed(results)} fed")
    prompt = sixteen_chats(model, arguments.data)[0]
    results = td.Engine(model).generate([prompt] * 8, td.Settings(**SAMPLED), 0, 8)
    print(f"8 samples of a prompt of {len(prompt)} tokens: {fed(results)} fed")


def warmed(arguments):
    model = td.load(arguments.model)
    td.generate(model, "Load the weights before the clock starts.", max_tokens=2)
    return model


if __name__ == "__main__":
    runs = {run.__name__: run for run in (peer, alone, auto, prefixes)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", choices=runs)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--texts", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    runs[arguments.run](warmed(arguments), arguments)
