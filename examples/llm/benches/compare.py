#!/usr/bin/env python3
"""Runs `transformers` beside the programs of this crate. The README has the commands."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

TOKENS, PREFILL, TIMED, PROMPT = 64, 4096, 256, 128
PROMPTS = ["Explain in detail why the sky is blue.", "Write a long story about a lighthouse keeper.",
           "Write a Python function that merges two sorted lists, and explain it."]


def least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def tokens(program: Path, name: str) -> bool:
    """Whether the greedy tokens are the same on the CPU, in f32."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def agrees(prompt: str) -> bool:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True,
                                             return_tensors="pt", return_dict=True)

        def generate() -> list[int]:
            answer = model.generate(**chat, max_new_tokens=TOKENS, do_sample=False)
            return list(answer[0, chat["input_ids"].shape[1]:].tolist())

        def run() -> tuple[float, list[int]]:
            command = [program, "--cpu", "--ids", "--model", name, "--prompt", prompt, "--tokens", str(TOKENS)]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
            wait, later, pace = map(float, re.findall(r"in (\S+) s, then (\S+) at (\S+)", done.stderr)[0])
            return wait + later / pace, list(map(int, done.stdout.split()))

        theirs, (seconds, ours) = generate(), min(run() for _ in range(4))
        print(f"{len(theirs)} tokens, {'the same' if ours == theirs else 'DIFFERENT'}: "
              f"opforge {seconds:.2f} s, transformers {least_seconds(generate):.2f} s")
        return ours == theirs

    return sum(map(agrees, PROMPTS)) == len(PROMPTS)


@torch.inference_mode()
def speed(program: Path, path: str) -> bool:
    """On a GPU, in bf16. Decoding is compiled, with a static cache and CUDA graphs."""
    ours = json.loads(subprocess.run([program, path], stdout=subprocess.PIPE, check=True).stdout)
    print(json.dumps(ours, indent=1), flush=True)
    config = LlamaConfig.from_json_file(path)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids, positions = torch.arange(PREFILL)[None] % 100, torch.arange(PREFILL)
    prefill = least_seconds(lambda: model(ids, logits_to_keep=1).logits.argmax().item())
    cache = StaticCache(config=config, max_cache_len=512)

    def step(given: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        out = model(given, position_ids=at[None], cache_position=at, past_key_values=cache, logits_to_keep=1)
        return out.logits.argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)

    def decode() -> float:
        cache.reset()
        token = step(ids[:, :PROMPT], positions[:PROMPT])
        torch.cuda.synchronize()
        start = time.perf_counter()
        for at in range(PROMPT, PROMPT + TIMED):
            token = compiled(token.clone(), positions[at:at + 1].clone())
            token.item()
        return TIMED / (time.perf_counter() - start)

    pace, whole = max(decode() for _ in range(4)), ours["whole"]
    print(f"{torch.cuda.get_device_name()}: transformers {pace:.1f} tokens a second, prefill {prefill:.3f} s")
    print(f"decoding {whole['tokens_a_second'] / pace:.2f}×, at "
          f"{whole['tokens_a_second'] * whole['weight_bytes'] / ours['bytes_read_a_second']:.0%} of reading speed; "
          f"prefill {prefill / whole['prefill_seconds']:.2f}×; "
          f"4 bits {ours['four_bits']['tokens_a_second'] / whole['tokens_a_second']:.2f}× bf16")
    return bool(whole["soak"]["plans"] == 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tokens", "speed"])
    parser.add_argument("program", type=Path, help="`opforge-llm` for tokens, and the benchmark for speed")
    parser.add_argument("model", help="a folder or a hub name for tokens, and a config.json for speed")
    options = parser.parse_args()
    return int(not (tokens if options.task == "tokens" else speed)(options.program, options.model))


if __name__ == "__main__":
    sys.exit(main())
