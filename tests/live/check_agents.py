#!/usr/bin/env python3
"""Drive agent sessions through kvroute with the real `openai` and `anthropic` clients, and compare
its predicted cache hits with those that real vLLM replicas report.

    tests/live/check_agents.py http://127.0.0.1:8000

The sessions use chats, Responses and Messages, with tools, reasoning and an image. The engines need
a model that takes images, --enable-prompt-tokens-details, --enable-auto-tool-choice with any
--tool-call-parser, and a template that prints tools and reasoning, such as agent_template.jinja.
Together the sessions reach about 25,000 tokens; smaller caches than that make them evict.
"""

from __future__ import annotations

import argparse
import base64
import json
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import openai
from check_fleet import WORDS

# What follows each of the assistant's turns: a tool's result, or a new message from the user.
SCRIPT = ("tool", "tool", "user", "tool", "tool", "user", "tool")
MOST_ERROR = 0.05
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
IMAGE_SIDE = 32

Json = dict[str, Any]


@dataclass
class Turn:
    api: str
    source: str
    promised: int
    predicted: int
    reported: int
    prompt_tokens: int


class Session:
    def __init__(self, url: str, model: str, seed: int) -> None:
        self.openai = openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self.model, self.rng = model, random.Random(0)
        self.system, self.about_tool = self.text(300), self.text(80)  # the same in every session
        self.rng.seed(seed)

    def text(self, words: int) -> str:
        return " ".join(self.rng.choices(WORDS.split(), k=words))

    def image(self) -> str:
        """Noise, as a PPM file in base64."""
        header = f"P6 {IMAGE_SIDE} {IMAGE_SIDE} 255 ".encode()
        return base64.b64encode(header + self.rng.randbytes(3 * IMAGE_SIDE**2)).decode()

    def chat(self) -> Iterator[Turn]:
        tool = {"name": "read", "description": self.about_tool, "parameters": SCHEMA}
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + self.image()}}
        request: Json = {
            "model": self.model,
            "max_tokens": 8,
            "tools": [{"type": "function", "function": tool}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        messages: list[Any] = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": [{"type": "text", "text": self.text(300)}, image]},
        ]
        for number, follower in enumerate(SCRIPT):
            raw: Any = self.openai.chat.completions.with_raw_response.create(
                messages=messages, **request
            )
            *chunks, last = raw.parse()
            hit = last.usage.prompt_tokens_details.cached_tokens
            yield turn("chat", raw.headers, hit, last.usage.prompt_tokens)
            said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            answer: Json = {"role": "assistant", "content": said, "reasoning": self.text(90)}
            after = {"role": follower, "content": self.text(150)}
            if follower == "tool":
                function = {"name": "read", "arguments": json.dumps({"path": self.text(1)})}
                after["tool_call_id"] = name = f"call_{number}"
                answer["tool_calls"] = [{"id": name, "type": "function", "function": function}]
            messages += [answer, after]

    def responses(self) -> Iterator[Turn]:
        tool = {"name": "read", "description": self.about_tool, "parameters": SCHEMA}
        request: Json = {
            "model": self.model,
            "max_output_tokens": 8,
            "instructions": self.system,
            "tools": [{"type": "function"} | tool],
            "store": False,
        }
        url = "data:image/png;base64," + self.image()
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        items: list[Any] = [
            {"role": "user", "content": [{"type": "input_text", "text": self.text(300)}, image]}
        ]
        for number, follower in enumerate(SCRIPT):
            raw = self.openai.responses.with_raw_response.create(input=items, **request)
            usage = raw.parse().usage
            assert usage
            hit = usage.input_tokens_details.cached_tokens
            yield turn("responses", raw.headers, hit, usage.input_tokens)
            thought = [{"type": "reasoning_text", "text": self.text(90)}]
            items += [{"type": "reasoning", "id": f"r{number}", "summary": [], "content": thought}]
            if follower == "tool":
                call, arguments = {"call_id": f"call_{number}"}, json.dumps({"path": self.text(1)})
                items += [{"type": "function_call", "name": "read", "arguments": arguments} | call]
                items += [{"type": "function_call_output", "output": self.text(150)} | call]
            else:
                items += [{"role": "assistant", "content": self.text(8)}]
                items += [{"role": "user", "content": self.text(150)}]

    def messages(self) -> Iterator[Turn]:
        """As Claude Code does, it sends a new billing line and moves a cache marker each turn."""
        tools = [{"name": "read", "description": self.about_tool, "input_schema": SCHEMA}]
        source = {"type": "base64", "media_type": "image/png", "data": self.image()}
        opening = [{"type": "text", "text": self.text(300)}, {"type": "image", "source": source}]
        history: list[Any] = [{"role": "user", "content": opening}]
        for number, follower in enumerate(SCRIPT):
            billing = f"x-anthropic-billing-header: cch={self.rng.randrange(10**5)};"
            system = [{"type": "text", "text": text} for text in (billing, self.system)]
            request: Json = {"model": self.model, "system": system, "tools": tools}
            marked = history[-1]["content"][-1]
            marked["cache_control"] = {"type": "ephemeral"}
            raw = self.anthropic.messages.with_raw_response.create(
                messages=history, max_tokens=8, **request
            )
            del marked["cache_control"]
            usage = raw.parse().usage
            hit = usage.cache_read_input_tokens or 0
            prompt_tokens = usage.input_tokens + hit + (usage.cache_creation_input_tokens or 0)
            yield turn("messages", raw.headers, hit, prompt_tokens)
            thought = {"type": "thinking", "thinking": self.text(90), "signature": "none"}
            said: Json = {"type": "text", "text": self.text(8)}
            after = {"type": "text", "text": self.text(150)}
            if follower == "tool":
                name, arguments = f"call_{number}", {"path": self.text(1)}
                said = {"type": "tool_use", "id": name, "name": "read", "input": arguments}
                after = {"type": "tool_result", "tool_use_id": name, "content": after["text"]}
            history += [{"role": "assistant", "content": [thought, said]}]
            history += [{"role": "user", "content": [after]}]


def turn(api: str, headers: Mapping[str, str], reported: int, prompt_tokens: int) -> Turn:
    promised = int(headers["x-kvroute-cached-tokens"])
    predicted = promised + int(headers["x-kvroute-guessed-tokens"])
    source = headers["x-kvroute-tokens"].partition(";")[0]
    return Turn(api, source, promised, predicted, reported, prompt_tokens)


def drive(args: argparse.Namespace) -> list[Turn]:
    """Runs a few sessions at a time, and sets each aside now and then, so that it goes cold."""
    model = next(iter(Session(args.proxy, "", 0).openai.models.list())).id
    kinds: list[Callable[[Session], Iterator[Turn]]] = [
        Session.chat,
        Session.responses,
        Session.messages,
    ]
    rng, turns = random.Random(args.seed), []
    sessions = [
        kinds[number % len(kinds)](Session(args.proxy, model, rng.getrandbits(64)))
        for number in range(args.sessions)
    ]
    with ThreadPoolExecutor(args.concurrency) as pool:
        while sessions:
            chosen = rng.sample(sessions, min(args.concurrency, len(sessions)))
            for session, done in zip(
                chosen, pool.map(lambda s: next(s, None), chosen), strict=True
            ):
                if done:
                    turns.append(done)
                else:
                    sessions.remove(session)
    return turns


def summary(turns: list[Turn]) -> Json:
    reported = sum(t.reported for t in turns)
    return {
        "turns": len(turns),
        "exact": sum(t.predicted == t.reported for t in turns),
        "over_promised": sum(t.promised > t.reported for t in turns),
        "error": round(sum(abs(t.predicted - t.reported) for t in turns) / max(reported, 1), 3),
        "cached_share": round(reported / sum(t.prompt_tokens for t in turns), 3),
        "sources": Counter(t.source for t in turns),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("proxy", metavar="URL")
    parser.add_argument("--verbose", action="store_true", help="list every turn")
    for name, default in {"seed": 1, "sessions": 12, "concurrency": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    turns = drive(args)
    if args.verbose:
        print(*turns, sep="\n")
    for api in sorted({t.api for t in turns}):
        print(api, json.dumps(summary([t for t in turns if t.api == api])))
    total = summary(turns)
    print("all", json.dumps(total))
    return 0 if total["cached_share"] > 0 and total["error"] <= MOST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
