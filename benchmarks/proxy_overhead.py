"""How much time a proxy adds to a small request.

    llama-server -m tiny.gguf --port 8080 &
    python benchmarks/proxy_overhead.py http://127.0.0.1:8080

The same request goes in turn to the server and to a logprobe in front of it, one at a time. The
smaller the server's model, the less its own noise hides. Further arguments go to `logprobe serve`.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

REQUESTS = {
    "completion": ("/v1/completions", {"prompt": "The capital of France is", "logprobs": 5}),
    "token ids": ("/v1/completions", {"prompt": [100, 101, 102, 103, 104], "logprobs": 5}),
    "chat": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 5},
    ),
}
WARM_UP = 30


@contextmanager
def proxy(url, arguments):
    command = [Path(sys.executable).with_name("logprobe"), "serve", url, "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.match(r"Serving (.+) at (\S+)/v1 ", process.stdout.readline())):
                sys.exit("logprobe did not start.")
            yield found[1], found[2]
        finally:
            process.terminate()


def milliseconds(connection, route, body):
    started = time.perf_counter()
    connection.request("POST", route, body, {"content-type": "application/json"})
    response = connection.getresponse()
    data = response.read()
    elapsed = time.perf_counter() - started
    if response.status != 200:
        sys.exit(f"{route} answered {response.status}: {data[:300]!r}")
    return 1000 * elapsed


def takes_ids(connection):
    connection.request("GET", "/v1/models")
    return json.load(connection.getresponse())["data"][0]["capabilities"]["token_ids"]


def connect(url):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="a server of your own, on this machine")
    parser.add_argument("--count", type=int, default=500)
    args, rest = parser.parse_known_args()
    with proxy(args.url, rest) as (model, url), connect(args.url) as alone, connect(url) as behind:
        print(f"{'median ms':12}{'alone':>8}{'behind':>8}{'added':>8}")
        for name, (route, fields) in REQUESTS.items():
            body = json.dumps(fields | {"model": model, "max_tokens": 1, "temperature": 0}).encode()
            if name == "token ids" and not takes_ids(behind):
                continue
            pairs = [
                (milliseconds(alone, route, body), milliseconds(behind, route, body))
                for _ in range(WARM_UP + args.count)
            ]
            direct, proxied = map(statistics.median, zip(*pairs[WARM_UP:], strict=True))
            print(f"{name:12}{direct:8.2f}{proxied:8.2f}{proxied - direct:8.2f}")


if __name__ == "__main__":
    main()
