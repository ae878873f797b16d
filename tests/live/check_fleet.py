#!/usr/bin/env python3
"""Check kvroute's proxy against real vLLM replicas that have no other client.

    tests/live/check_fleet.py http://127.0.0.1:8101 http://127.0.0.1:8102

It starts a router of its own for each scenario, and resets the engines' caches. They need KV
events, --enable-prompt-tokens-details and VLLM_SERVER_DEV_MODE=1. The default chats overflow one
cache of 6,400 tokens, and fit in two.

    cold     the router sees the caches fill
    warm     it joins when the system prompts are cached, and cannot replay
    restart  the last engine is killed under load, and started again (needs --kill and --start)
"""

from __future__ import annotations

import argparse
import http.client
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

WORDS = (
    "river stone market window garden letter winter bridge doctor paper music table forest "
    "engine yellow silver morning station kitchen island pocket ladder cloud horse"
)
SYSTEM_WORDS, OPENING_WORDS, LATER_WORDS = 95, 130, 22
LEAST_SHARE_OF_IDEAL, MOST_OF_A_FAIR_SPLIT = 0.9, 1.3
PATIENCE_S = 600

Messages = list[dict[str, str]]
Chat = list[Messages]


@dataclass
class Result:
    messages: Messages
    worker: str = ""
    began: bool = False
    complete: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0


def post(url: str, body: object) -> urllib.request.Request:
    return urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )


def call(request: str | urllib.request.Request) -> Any:
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
        return json.load(reply)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        time.sleep(0.05)


def say(rng: random.Random, role: str, count: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(rng.choices(WORDS.split(), k=count))}


def make_chats(args: argparse.Namespace) -> list[Chat]:
    """Each chat as the list of its requests. The assistant's turns are scripted."""
    rng = random.Random(args.seed)
    systems = [say(rng, "system", SYSTEM_WORDS) for _ in range(args.systems)]
    chats = []
    for _ in range(args.chats):
        chat = [[rng.choice(systems), say(rng, "user", OPENING_WORDS)]]
        while len(chat) < args.turns:
            turn = [say(rng, "assistant", LATER_WORDS), say(rng, "user", LATER_WORDS)]
            chat.append([*chat[-1], *turn])
        chats.append(chat)
    return chats


class Fleet:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.engines: list[str] = [url.rstrip("/") for url in args.engines]
        self.model = call(self.engines[0] + "/v1/models")["data"][0]["id"]

    @cached_property
    def chats(self) -> list[Chat]:
        return make_chats(self.args)

    def ask(self, url: str, messages: Messages) -> Result:
        result = Result(messages)
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.args.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            request = post(url + "/v1/chat/completions", body)
            with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
                result.worker = reply.headers.get("x-kvroute-worker", url)
                for line in reply:
                    result.began = True
                    usage = json.loads(line[6:]).get("usage") if line[:7] == b"data: {" else None
                    if usage:
                        result.complete = True
                        result.prompt_tokens = usage["prompt_tokens"]
                        details = usage.get("prompt_tokens_details") or {}
                        result.cached_tokens = details.get("cached_tokens") or 0
        except (OSError, http.client.HTTPException) as error:
            print(f"a request failed: {error!r}", file=sys.stderr)
        return result

    def reset(self) -> None:
        for engine in self.engines:
            if not call(post(engine + "/reset_prefix_cache", {}))["success"]:
                sys.exit(f"{engine} is busy, and did not reset its cache")
            self.ask(engine, [{"role": "user", "content": "Hi"}])  # publishes the clear

    def drive(self, url_of: Callable[[int], str], results: list[Result]) -> None:
        """Sends every chat's first turn, then every second one, and so on, each in a new order."""
        rng = random.Random(self.args.seed)

        def send(number: int, turn: int) -> None:
            results.append(self.ask(url_of(number), self.chats[number][turn]))

        with ThreadPoolExecutor(self.args.concurrency) as pool:
            for turn in range(self.args.turns):
                order = rng.sample(range(len(self.chats)), len(self.chats))
                list(pool.map(send, order, [turn] * len(order)))

    def measure(self, url_of: Callable[[int], str]) -> dict[str, Any]:
        results: list[Result] = []
        self.drive(url_of, results)
        prompt_tokens = sum(result.prompt_tokens for result in results) or 1
        served = Counter(result.worker for result in results)
        return {
            "cached_share": round(sum(r.cached_tokens for r in results) / prompt_tokens, 3),
            "split": [served[engine] for engine in self.engines],
            "failed": sum(not result.complete for result in results),
        }


@dataclass
class Router:
    proxy: str
    control: str

    def health(self, engine: str) -> str:
        return str(next(w for w in call(self.control + "/workers") if w["url"] == engine)["health"])

    def is_ready(self) -> bool:
        workers = call(self.control + "/workers")
        ranks = [rank for worker in workers for rank in worker["listeners"].values()]
        return all(w["health"] == "up" for w in workers) and all(r["connected"] for r in ranks)


@contextmanager
def serve(fleet: Fleet, spec: str = "") -> Iterator[Router]:
    command = [fleet.args.kvroute, "serve", "--listen", "127.0.0.1:0", "--proxy", "127.0.0.1:0"]
    command += ["--policies", fleet.args.policies] if fleet.args.policies else []
    command += [word for engine in fleet.engines for word in ("--worker", engine + spec)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            wait_for(lambda: process.poll() or "control port at" in log.read_text(), "kvroute")
            if process.poll():
                sys.exit(log.read_text())
            router = Router(*re.findall(r"(?:proxy|control port) at (\S+)", log.read_text()))
            wait_for(router.is_ready, "the engines and their events")
            yield router
        finally:
            process.terminate()


def pinned(fleet: Fleet) -> dict[str, Any]:
    fleet.reset()
    return fleet.measure(lambda number: fleet.engines[number % len(fleet.engines)])


def cold(fleet: Fleet) -> dict[str, Any]:
    with serve(fleet) as router:
        fleet.reset()
        return fleet.measure(lambda _: router.proxy)


def warm(fleet: Fleet) -> dict[str, Any]:
    fleet.reset()
    for system in {chat[0][0]["content"] for chat in fleet.chats}:
        for engine in fleet.engines:
            greeting = {"role": "user", "content": "Hi"}
            fleet.ask(engine, [{"role": "system", "content": system}, greeting])
    with socket.socket() as closed:  # a replay endpoint that refuses every connection
        closed.bind(("127.0.0.1", 0))
        with serve(fleet, f",replay=tcp://127.0.0.1:{closed.getsockname()[1]}") as router:
            return fleet.measure(lambda _: router.proxy)


def credit_on(fleet: Fleet, router: Router, engine: str, messages: Messages) -> int:
    question = {"model": fleet.model, "messages": messages}
    tokens = call(post(fleet.engines[0] + "/tokenize", question))["tokens"]
    route = {"model_name": fleet.model, "token_ids": tokens, "explain": True}
    candidates = call(post(router.control + "/route", route))["candidates"]
    return int(max(c["credit_tokens"] for c in candidates if c["worker"] == engine))


def restart(fleet: Fleet) -> dict[str, Any]:
    victim = fleet.engines[-1]
    results: list[Result] = []
    with serve(fleet) as router:
        fleet.reset()
        load = threading.Thread(target=fleet.drive, args=(lambda _: router.proxy, results))
        load.start()
        wait_for(lambda: len(results) >= len(fleet.chats) * 3 // 2, "the caches to fill")
        held = [result.messages for result in results if result.worker == victim]
        before = sum(credit_on(fleet, router, victim, messages) for messages in held)
        subprocess.run(fleet.args.kill, shell=True, check=True)
        wait_for(lambda: router.health(victim) == "down", f"{victim} to go down")
        load.join()
        subprocess.run(fleet.args.start, shell=True, check=True)
        wait_for(lambda: router.health(victim) == "up", f"{victim} to come back")
        after = sum(credit_on(fleet, router, victim, messages) for messages in held)
        later = fleet.measure(lambda _: router.proxy)
    return {
        "failed": later["failed"] + sum(not result.began for result in results),
        "cut_after_output": sum(result.began and not result.complete for result in results),
        "credit_before": before,
        "dead_credit": after,
        "split_afterwards": later["split"],
    }


def faults_in(figures: dict[str, Any], ideal: dict[str, Any]) -> Iterator[str]:
    if figures["failed"]:
        yield "requests failed"
    if figures.get("dead_credit"):
        yield "a dead cache got credit"
    if "split" in figures:
        split = figures["split"]
        if figures["cached_share"] < LEAST_SHARE_OF_IDEAL * ideal["cached_share"]:
            yield "the cached share is far below that of pinning each chat"
        if max(split) > MOST_OF_A_FAIR_SPLIT * sum(split) / len(split):
            yield "one engine got too many of the requests"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engines", nargs="+", metavar="URL")
    parser.add_argument("--kvroute", default="build/kvroute", help="the binary")
    parser.add_argument("--policies", help="a policy directory, or library:NAME")
    parser.add_argument("--only", choices=("cold", "warm", "restart"), help="one scenario")
    parser.add_argument("--kill", help="a shell command that kills the last engine")
    parser.add_argument("--start", help="one that starts it again, in the background")
    counts = {"seed": 1, "chats": 28, "turns": 4, "systems": 3, "concurrency": 4, "max-tokens": 2}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if len(args.engines) < 2:
        parser.error("give two engines or more")
    if (args.kill or args.start or args.only == "restart") and not (args.kill and args.start):
        parser.error("a restart needs both --kill and --start")
    return args


def main() -> int:
    args = parse_arguments()
    fleet = Fleet(args)
    ideal = pinned(fleet) if args.only != "restart" else {}
    if ideal:
        print("pinned", json.dumps(ideal), flush=True)
    passed = True
    for scenario in (cold, warm, restart) if args.kill else (cold, warm):
        if args.only in (None, scenario.__name__):
            figures = scenario(fleet)
            faults = list(faults_in(figures, ideal))
            print(scenario.__name__, json.dumps(figures), "; ".join(faults) or "ok", flush=True)
            passed &= not faults
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
