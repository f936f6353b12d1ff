"""OpenVINO GenAI's continuous batching, behind as much of /v1/completions as the benchmarks use.

It runs in OpenVINO's own environment, and so imports nothing of Bellpull's.
"""

import argparse
import itertools
import json
import queue
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from tokenizers import Tokenizer

Json = dict[str, Any]
Tokens = queue.SimpleQueue[list[int] | None]  # None ends a reply
CACHE_GB = 2


class Engine:
    def __init__(self, args: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = CACHE_GB
        scheduler.max_num_batched_tokens = args.batched_tokens
        properties = {"INFERENCE_NUM_THREADS": args.threads}
        if args.group_size:
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = args.group_size
        self._pipeline = genai.ContinuousBatchingPipeline(args.export, scheduler, "CPU", properties)
        self._tokenizer = Tokenizer.from_file(str(args.export / "tokenizer.json"))
        self._waiting = queue.SimpleQueue[tuple[list[int], Any, Tokens]]()

    def complete(self, body: Json) -> Iterator[str]:
        """The text of each token."""
        prompt, tokens = body["prompt"], Tokens()
        config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
        if body.get("temperature"):
            config.do_sample, config.temperature = True, body["temperature"]
            config.top_k, config.top_p = body["top_k"], body["top_p"]
        ids = self._tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        self._waiting.put((ids, config, tokens))
        for token in itertools.chain.from_iterable(iter(tokens.get, None)):
            yield self._tokenizer.decode([token], skip_special_tokens=False)

    def run(self) -> None:
        running: dict[Any, Tokens] = {}
        numbers = itertools.count()
        while True:
            while not running or not self._waiting.empty():
                ids, config, tokens = self._waiting.get()
                prompt = openvino.Tensor(np.array([ids], np.int64))
                running[self._pipeline.add_request(next(numbers), prompt, config)] = tokens
            self._pipeline.step()
            for handle, tokens in list(running.items()):
                while handle.can_read():
                    for output in handle.read().values():
                        tokens.put(output.generated_ids)
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    running.pop(handle).put(None)


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    engine: Engine


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        pieces = self.server.engine.complete(body)
        if not body.get("stream"):
            self.wfile.write(json.dumps({"choices": [{"text": "".join(pieces)}]}).encode())
            return
        count = 0
        for piece in pieces:
            count += 1
            self._send({"choices": [{"text": piece}]})
        self._send(
            {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": count}}
        )

    def _send(self, event: Json) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batched-tokens", type=int, default=256)
    parser.add_argument("--group-size", type=int, help="of activations that share a scale")
    args = parser.parse_args()
    engine = Engine(args)
    server = Server(("127.0.0.1", args.port), Handler)
    server.engine = engine
    threading.Thread(target=server.serve_forever, daemon=True).start()
    engine.run()


if __name__ == "__main__":
    main()
