#!/usr/bin/env python3
"""Compare the default policy with library:agents on real vLLM replicas, under more agents than
their caches hold.

    tests/live/check_memory.py http://127.0.0.1:8101 http://127.0.0.1:8102

Each agent runs one session after another, and each turn waits for the last answer. The engines need
what check_fleet.py names, and a model whose prefill takes longer than its answer. The default
sessions grow from about 1,000 to 1,800 tokens, and together fill two caches of 6,400 nearly twice.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from check_fleet import Fleet, Result, say, serve

SYSTEM_WORDS, OPENING_WORDS, REPLY_WORDS, TOOL_WORDS = 250, 700, 10, 40
TURNS = (8, 16)
MEAN_THINK_S = 0.2


def work(fleet: Fleet, url: str, start: float, agent: int) -> list[tuple[Result, float]]:
    """The turns that one agent finished after the warm-up, each with its latency."""
    args = fleet.args
    rng = random.Random(f"{args.seed} {agent}")
    system = say(random.Random(args.seed), "system", SYSTEM_WORDS)
    first, last = start + args.warmup_s, start + args.warmup_s + args.duration_s
    turns: list[tuple[Result, float]] = []
    time.sleep(args.warmup_s / 2 * agent / args.agents)
    while True:
        messages = [system, say(rng, "user", OPENING_WORDS)]
        for _ in range(rng.randint(*TURNS)):
            sent = time.monotonic()
            result = fleet.ask(url, messages)
            now = time.monotonic()
            if now > last:
                return turns
            if now > first:
                turns.append((result, now - sent))
            messages += [say(rng, "assistant", REPLY_WORDS), say(rng, "user", TOOL_WORDS)]
            time.sleep(rng.expovariate(1 / MEAN_THINK_S))


def measure(fleet: Fleet, policies: str | None) -> dict[str, float]:
    args = fleet.args
    args.policies = policies
    with serve(fleet) as router, ThreadPoolExecutor(args.agents) as pool:
        fleet.reset()
        agents = pool.map(partial(work, fleet, router.proxy, time.monotonic()), range(args.agents))
        results, latencies = zip(*(turn for agent in agents for turn in agent), strict=True)
    return {
        "turns_per_s": len(results) / args.duration_s,
        "hit_rate": sum(r.cached_tokens for r in results) / sum(r.prompt_tokens for r in results),
        "latency_mean_s": statistics.mean(latencies),
        "latency_max_s": max(latencies),
        "failed": sum(not result.complete for result in results),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engines", nargs="+", metavar="URL")
    parser.add_argument("--kvroute", default="build/kvroute", help="the binary")
    counts = {"seed": 1, "agents": 18, "max-tokens": 4, "warmup-s": 40, "duration-s": 120}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    fleet = Fleet(parser.parse_args())
    runs = [measure(fleet, policies) for policies in (None, "library:agents")]
    for name, figures in zip(("default", "library:agents"), runs, strict=True):
        print(name, json.dumps({key: round(value, 2) for key, value in figures.items()}))
    gained = runs[1]["turns_per_s"] > runs[0]["turns_per_s"]
    return 0 if gained and not any(run["failed"] for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
