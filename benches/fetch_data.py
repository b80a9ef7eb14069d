"""Downloads the public data of the benchmarks from GitHub.

    python benches/fetch_data.py data

Each file is compared with a digest of the one behind the figures in docs/performance.md.
"""

import argparse
import bz2
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"
SPEC_BENCH = "hemingkx/Spec-Bench/main/data/spec_bench/question.jsonl"
HUMAN_EVAL = (
    "mosaicml/llm-foundry/371d21aad06e3f65cd4be349a27c206e80a4bfd3/"
    "scripts/eval/local_data/programming/human_eval.jsonl"
)
ARC_EASY = (
    "mosaicml/llm-foundry/284c9e2a2460c17975343ef475f6f926a1a751d1/"
    "scripts/eval/local_data/world_knowledge/arc_easy.jsonl"
)
WINOGRANDE = (
    "mosaicml/llm-foundry/f01dc6dd4f3f7007b79f9a52fb38ef3833d0e4d5/"
    "llmfoundry/eval/local_data/language_understanding/winogrande.jsonl"
)
HELLASWAG = (
    "klosax/hellaswag_text_data/60a646bd806bce22dcb2eb6d4fadb12f1472aa4c/hellaswag_val_full.txt.bz2"
)
ARENA = "lmarena/arena-hard-auto/bed160442a7ee41ebc7581774ed5a8fcec2b894a/src/arenahard/data"
GPT_4 = f"{ARENA}/arena-hard-v0.1/model_answer/gpt-4-0613.jsonl"
O3_MINI = f"{ARENA}/arena-hard-v2.0/model_answer/o3-mini-2025-01-31.jsonl"
LLAMA_70B = (
    "SafeAILab/EAGLE/08dc06ccb428f2d3cf8380933ea50ed3e4178168/"
    "eagle/outputs/llama-2-chat-70b-fp16-base-in-temperature-0.0.jsonl"
)
DIGESTS = {
    "prompts/spec_bench.jsonl": "aae4d26a8ecb",
    "replay/human_eval.jsonl": "81946a865948",
    "choice/arc_easy.jsonl": "2eff9d74d775",
    "choice/winogrande.jsonl": "0cb1034b8b87",
    "replay/arena_gpt4.jsonl": "5f58162013bf",
    "replay/arena_o3mini.jsonl": "ab60bfe9c6fd",
    "replay/mtbench_llama70b.jsonl": "590958978d3e",
    "choice/hellaswag.txt": "e484ccd6e801",
}

Record = dict[str, Any]


def arena_log(answers: list[Record]) -> Iterator[Record]:
    for answer in answers:
        prompt, response = (message["content"] for message in answer["messages"][-2:])
        yield {"prompt": prompt, "response": response["answer"]}


def human_eval_log(problems: list[Record]) -> Iterator[Record]:
    for problem in problems:
        yield {"prompt": problem["prompt"], "response": problem["canonical_solution"]}


def mt_bench_log(questions: list[Record], answers: list[Record]) -> Iterator[Record]:
    """Spec-Bench includes MT-Bench's questions. A second turn's prompt holds the first turn."""
    turns = {question["question_id"]: question["turns"] for question in questions}
    for answer in answers:
        texts: list[str] = []
        for turn in zip(turns[answer["question_id"]], answer["choices"][0]["turns"], strict=True):
            texts += turn
            yield {"prompt": "\n\n".join(texts[:-1]), "response": texts[-1]}


def files(source: str) -> Iterator[tuple[str, list[str]]]:
    """The name and the lines of each file."""

    def download(path: str) -> bytes:
        print(f"Downloading {source}/{path}", file=sys.stderr)
        with urlopen(f"{source}/{path}", timeout=60) as response:
            return response.read()

    def records(path: str) -> list[Record]:
        return [json.loads(line) for line in download(path).splitlines() if line]

    questions = records(SPEC_BENCH)
    for name, found in {
        "prompts/spec_bench.jsonl": questions,
        "choice/arc_easy.jsonl": records(ARC_EASY),
        "choice/winogrande.jsonl": records(WINOGRANDE),
        "replay/arena_gpt4.jsonl": arena_log(records(GPT_4)[:250]),
        "replay/arena_o3mini.jsonl": arena_log(records(O3_MINI)[:120]),
        "replay/human_eval.jsonl": human_eval_log(records(HUMAN_EVAL)),
        "replay/mtbench_llama70b.jsonl": mt_bench_log(questions, records(LLAMA_70B)),
    }.items():
        yield name, [json.dumps(record, sort_keys=True) for record in found]
    # A task takes six lines.
    yield "choice/hellaswag.txt", bz2.decompress(download(HELLASWAG)).decode().split("\n")[:1200]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--source", default=GITHUB, help="a mirror (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        for name, lines in files(arguments.source):
            data, path = "".join(f"{line}\n" for line in lines).encode(), arguments.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            is_same = hashlib.sha256(data).hexdigest().startswith(DIGESTS[name])
            print(f"{path}: {'as' if is_same else 'NOT as'} in the published figures")
    except OSError as error:
        sys.exit(f"fetch_data.py: {error}")


if __name__ == "__main__":
    main()
