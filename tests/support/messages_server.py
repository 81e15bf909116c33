"""A server on loopback that speaks the Messages API, for the real SDK to talk to."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-ant-not-a-real-key-0123456789"


@dataclass
class Says:
    """A streamed reply. `ending` is `whole`, `closed`, `broken` or `overloaded`; the last three stop it half-way."""

    text: str
    stop_reason: str = "end_turn"
    stop_details: dict | None = None
    ending: str = "whole"
    usage: dict = field(default_factory=lambda: {"input_tokens": 1000})
    output_tokens: int = 1000
    after: threading.Event | None = None


@dataclass
class Fails:
    status: int
    kind: str = "api_error"
    message: str = "Something went wrong."


def idea(title, plan="The plan.", **options):
    return Says(json.dumps({"title": title, "plan": plan}), **options)


def code(source, kernels=None, change="", **options):
    files = [{"name": name, "text": text} for name, text in (kernels or {}).items()]
    return Says(json.dumps({"change": change, "source": source, "kernels": files}), **options)


def task(request):
    """The part of a request that changes from call to call."""
    return request["messages"][0]["content"][-1]["text"]


class MessagesServer(ThreadingHTTPServer):
    """Gives the replies in `script` in order, and after them whatever `otherwise(request)` returns."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.keys = [], [], []
        self.otherwise = lambda request: Fails(402, "billing_error")
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests hang up on purpose."""

    def point_at(self, monkeypatch):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", self.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request)
            self.server.keys.append(self.headers["X-Api-Key"] or self.headers["Authorization"])
            reply = self.server.script.pop(0) if self.server.script else self.server.otherwise(request)
        if isinstance(reply, Fails):
            self.begin(reply.status, {"Content-Type": "application/json", "retry-after-ms": "1"})
            self.wfile.write(json.dumps({"type": "error", "error": _error(reply.kind, reply.message)}).encode())
        else:
            self.stream(reply, request["model"])

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def event(self, kind, **fields):
        self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def stream(self, reply, model):
        promised = {"Content-Length": "10000000"} if reply.ending == "broken" else {}
        self.begin(200, {"Content-Type": "text/event-stream", **promised})
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": []}
        self.event("message_start", message=message | {"usage": reply.usage | {"output_tokens": 1}})
        self.event("content_block_start", index=0, content_block={"type": "thinking", "thinking": "", "signature": ""})
        self.event("content_block_stop", index=0)
        if reply.after:
            reply.after.wait(60)
        half = len(reply.text) // 2
        self.event("content_block_start", index=1, content_block={"type": "text", "text": ""})
        self.event("content_block_delta", index=1, delta={"type": "text_delta", "text": reply.text[:half]})
        if reply.ending == "overloaded":
            self.event("error", error=_error("overloaded_error", "Overloaded"))
        if reply.ending != "whole":
            return
        self.event("content_block_delta", index=1, delta={"type": "text_delta", "text": reply.text[half:]})
        self.event("content_block_stop", index=1)
        delta = {"stop_reason": reply.stop_reason, "stop_sequence": None, "stop_details": reply.stop_details}
        self.event("message_delta", delta=delta, usage={"output_tokens": reply.output_tokens})
        self.event("message_stop")


def _error(kind, message):
    return {"type": kind, "message": message}
