"""Stands in for vllm or llama-server: `python stand_in.py FOLDER [their arguments]`.

It writes what it was given into FOLDER, and reads there which faults to show. A token is a
character. Every reply is "one two three" and the end token, unless the prompt begins with "wait":
then it stops after a word, until a file called `go` appears. A file `script` gives other chunks,
and one called `template` llama-server's template. A file `tokens` gives texts that are one token,
with their ids.
"""

import json
import os
import re
import signal
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FOLDER, ARGUMENTS = Path(sys.argv[1]), sys.argv[2:]
if ARGUMENTS == ["--list-devices"]:
    print(json.loads((FOLDER / "devices").read_text()))
    sys.exit()
IS_VLLM = "VLLM_API_KEY" in os.environ
KEY = os.environ["VLLM_API_KEY" if IS_VLLM else "LLAMA_API_KEY"]
WORDS = ["one", " two", " three", ""]
DEAF = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(300)"


def option(name, default=None):
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


def asked(fault):
    return (FOLDER / fault).exists()


def given(name, default):
    return json.loads((FOLDER / name).read_text()) if asked(name) else default


def note(name, **entry):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps(entry) + "\n")


def scored(word):
    entry = {"token": word, "logprob": -1.0}
    return entry | {"top_logprobs": [entry, {"token": "x", "logprob": -3.4e38}]}


def encode(text):
    added = given("tokens", {})
    parts = re.split(f"({'|'.join(map(re.escape, added)) or '(?!)'})", text)
    return [
        token for part in parts for token in ([added[part]] if part in added else part.encode())
    ]


def decode(tokens):
    added = {token: text.encode() for text, token in given("tokens", {}).items()}
    return b"".join(added.get(token) or bytes([token]) for token in tokens).decode()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def is_odd(self):
        """A file such as `404-props` or `200-props` takes that route's answer away."""
        for status in (404, 200):
            if asked(f"{status}{self.path.replace('/', '-')}"):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b"OK" if self.path == "/health" else b"{}")
                return True
        return False

    def do_GET(self):
        if self.is_odd():
            return
        context = int(option("--max-model-len") or option("--ctx-size", 64))
        if (FOLDER / f"dying{os.getpid()}").exists():
            self.answer({}, 503)
            return
        if self.path == "/lora-adapters":
            note("steps")
            while asked("stuck"):
                time.sleep(0.01)
        self.answer(
            {
                "data": [{"max_model_len": context, "meta": {"n_vocab": 256}}],
                "default_generation_settings": {"n_ctx": context},
                "modalities": {"vision": asked("sees")},
                "chat_template": given("template", "{{ enable_thinking }}"),
                "chat_template_caps": {"supports_tools": not asked("toolless")}
                | {"supports_tool_calls": False},
            }
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.is_odd():
            return
        text = "".join(str(message["content"]) for message in body.get("messages", ()))
        if self.headers["authorization"] != f"Bearer {KEY}":
            self.answer({"error": "wrong key"}, 401)
        elif self.path == "/apply-template":
            self.answer({"prompt": text})
        elif self.path == "/completion" and body.get("stream"):
            note("requests", body=body, traceparent=self.headers["traceparent"])
            self.complete(body, decode(body["prompt"]))
        elif self.path == "/completion" and "grammar" in body:
            self.answer({"content": "free" if "unreadable" in body["grammar"] else "~"})
        elif self.path == "/completion":
            self.convert(body["json_schema"])
        elif body.get("with_pieces"):
            self.answer({"tokens": [{"piece": line} for line in body["content"].split("\n")]})
        elif self.path == "/tokenize":
            self.answer({"tokens": encode(body.get("content") or body.get("prompt", text))})
        elif self.path == "/detokenize":
            self.answer(dict.fromkeys(("prompt", "content"), decode(body["tokens"])))
        elif self.path == "/v1/embeddings":
            note("embeddings", input=body["input"])
            self.embed(body["input"])
        else:
            note("requests", body=body, traceparent=self.headers["traceparent"])
            self.generate(body, text or decode(body["prompt"]))

    def convert(self, schema):
        note("schemas", schema=schema)
        if "unknown" in json.dumps(schema):
            self.answer({"error": {"message": "conversion failed"}}, 400)
        elif "pattern" in json.dumps(schema):
            self.answer({"generation_settings/grammar": "root ::= unreadable"})
        else:
            self.answer({"generation_settings/grammar": 'root ::= "{" rest\nrest ::= "}"'})

    def embed(self, inputs):
        if max(map(len, inputs)) > int(option("--ubatch-size")):
            self.answer({"error": {"message": "input (99 tokens) is too large to process"}}, 500)
            return
        rows = [{"embedding": [0.6, 0, 0.8] if len(text) % 2 else [0, 1, 0]} for text in inputs]
        self.answer({"data": rows, "usage": {"prompt_tokens": sum(map(len, inputs))}})

    def begin_stream(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()

    def complete(self, body, prompt):
        """llama-server's own route. It goes on from as much of the script as ends the prompt."""
        self.begin_stream()
        script, count, reason = given("script", WORDS), 0, "limit"
        starts = ["".join(map("".join, script[:n])) for n in range(len(script))]
        done = max(n for n, start in enumerate(starts) if prompt.endswith(start))
        timings = {"cache_n": 1 if done == 0 else len(prompt)}
        for tokens in script[done:][: body["max_tokens"]]:
            if count and asked("overflow"):
                if not asked("always"):
                    (FOLDER / "overflow").unlink()
                self.send(error={"message": "Context size has been exceeded.", "code": 500})
                return
            word, count = "".join(tokens), count + (len(tokens) if isinstance(tokens, list) else 1)
            chunk = {"content": word, "tokens": encode(word)[-1:] or [0], "timings": timings}
            if body.get("n_probs"):
                chunk["completion_probabilities"] = [scored(word)]
            self.send(tokens_predicted=count, stop=False, **chunk)
            reason = "limit" if word else "eos"
            if prompt.startswith("wait") and not self.wait_for_go():
                note("left", prompt=prompt)
                return
        self.send(tokens_predicted=count, stop=True, stop_type=reason, timings=timings)

    def generate(self, body, prompt):
        self.begin_stream()
        if prompt in ("fail", "die"):
            (FOLDER / f"{'dying' if prompt == 'die' else 'failed'}{os.getpid()}").touch()
            self.send(error={"message": "see above", "code": 500})
            return
        if "response_format" in body and not asked("script"):
            self.send(error={"message": "no such grammar", "code": 400})
            return
        if asked("mute"):
            self.wait_for_go()
            return
        words, count = given("script", WORDS)[: body["max_tokens"]], 0
        for place, tokens in enumerate(words, 1):
            # A list is several tokens in one chunk.
            word, count = "".join(tokens), count + (len(tokens) if isinstance(tokens, list) else 1)
            choice = {"delta": {"content": word}} if "messages" in body else {"text": word}
            if body.get("logprobs"):
                choice["logprobs"] = {"content": [scored(word)]}
            reason = None if place < len(words) else "length" if word else "stop"
            timings = {"predicted_n": count, "cache_n": 1} if "timings_per_token" in body else None
            counted = body["stream_options"].get("continuous_usage_stats")
            self.send(
                choices=[choice | {"finish_reason": reason if IS_VLLM else None}],
                timings=timings,
                usage={"completion_tokens": count} if counted else None,
            )
            if prompt.startswith("wait") and not self.wait_for_go():
                note("left", prompt=prompt)
                return
        if not IS_VLLM:
            self.send(choices=[{"finish_reason": reason}])
        self.send(choices=[], usage={"prompt_tokens": len(prompt), "completion_tokens": count})
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, **chunk):
        self.wfile.write(b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=False).encode())

    def wait_for_go(self):
        """False if the client leaves first."""
        self.connection.settimeout(0.01)
        while not asked("go"):
            try:
                return bool(self.connection.recv(1))
            except TimeoutError:
                continue
        return True


def start_deaf(**how):
    child = subprocess.Popen([sys.executable, "-Sc", DEAF], stdout=subprocess.PIPE, **how)
    child.stdout.readline()
    return child.pid


def main():
    socket, children = option("--uds" if IS_VLLM else "--host"), []
    if asked("family"):
        signal.signal(signal.SIGTERM, lambda *_: note("terms"))
        children = [start_deaf()]
    if asked("escapee"):
        children.append(start_deaf(start_new_session=True))
    start = {"arguments": ARGUMENTS, "environment": dict(os.environ), "socket": socket}
    note("starts", pid=os.getpid(), children=children, **start)
    print(f"\x1b[31mloading\x1b[0m with {KEY} {ARGUMENTS[-3]}\x07", os.environ.get("MY_TOKEN"))
    sys.stdout.flush()
    while asked("slow"):
        time.sleep(0.01)
    if asked("broken"):
        print("ValueError: the root cause", *(f"frame {i}" for i in range(30)), sep="\n")
        sys.exit(3)
    socketserver.ThreadingUnixStreamServer.request_queue_size = 128
    socketserver.ThreadingUnixStreamServer.daemon_threads = True
    socketserver.ThreadingUnixStreamServer(socket, Handler).serve_forever()


main()
