"""One streamed call through the Anthropic SDK: within the spending cap, and never paid for twice."""

import json
import threading
from dataclasses import asdict, dataclass, replace
from typing import Any

import anthropic
from anthropic.types import Message
from pydantic import BaseModel

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Run
from kernelgrove.search.proposers.claude.options import Options
from kernelgrove.search.proposers.claude.prompts import Prompt
from kernelgrove.search.proposers.paid import Retired
from kernelgrove.storage.store import Store

NO_NODE = 0
"""What a call that edits nothing is filed under."""
STREAM_ATTEMPTS = 3
"""The SDK retries a request, but not a stream that has begun."""
PAUSE_SECONDS = 2.0
FAILURES_IN_A_ROW = 6
_FRAMING_TOKENS = 2000
_SHORTEST_SECRET = 12
"""A local server's placeholder key, such as `none`, is an ordinary word."""
_HOPELESS = {
    401: "the key was refused. Check ANTHROPIC_API_KEY",
    402: "the account cannot pay for the call",
    403: "the key may not use this model",
    404: "the model or the server's address is unknown. Check the model's name and ANTHROPIC_BASE_URL",
}


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    stop_reason: str
    refusal: str = ""
    cost: float = 0


class _Cut(KernelgroveError):
    pass


class Client:
    def __init__(self, store: Store, run: Run, options: Options) -> None:
        self._store, self._run, self._options = store, run, options
        self._price = options.price(run.settings.model)
        try:
            self._sdk = anthropic.Anthropic(max_retries=options.retries)
        except anthropic.AnthropicError as error:
            raise Retired(f"Claude has stopped: its credentials cannot be loaded ({type(error).__name__}).") from None
        self._secrets = [secret.strip() for secret in (self._sdk.api_key, self._sdk.auth_token) if secret]
        if not all(secret.isascii() and secret.isprintable() for secret in self._secrets):
            raise Retired("Claude has stopped: the key holds a line break or an odd character. Paste it again.")
        self._turn = threading.Condition()
        self._in_flight = self._failures = 0
        self._stopped = ""
        self.paid_for = {
            (reply.node, reply.step): Answer(reply.prompt, cost=reply.cost, **json.loads(reply.text))
            for reply in store.replies(run.id)
        }

    def stop(self, why: str) -> Retired:
        with self._turn:
            self._stopped = self._stopped or f"Claude has stopped: {why}."
            self._turn.notify_all()
        return Retired(self._stopped)

    def ask(self, node: int, step: str, prompt: Prompt, shape: type[BaseModel], tokens: int, later: int = 0) -> Answer:
        """`later` are the tokens of a call that must follow: a plan is not bought if its code could not be."""
        if (node, step) in self.paid_for:
            return self.paid_for[node, step]
        prompt = Prompt(*map(self._without_key, prompt))
        for attempt in range(1, STREAM_ATTEMPTS + 1):
            try:
                answer = self._call(node, step, prompt, shape, tokens, later)
            except _Cut as cut:
                trouble = str(cut)
                with self._turn:
                    self._turn.wait_for(lambda: self._stopped, PAUSE_SECONDS * attempt * (attempt < STREAM_ATTEMPTS))
            except anthropic.AnthropicError as error:
                if why := _HOPELESS.get(getattr(error, "status_code", 0)):
                    raise self.stop(why) from None
                trouble = self._without_key(str(error))[:500]
                break
            else:
                self._failures = 0
                self.paid_for[node, step] = answer
                return answer
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            raise self.stop(f"{FAILURES_IN_A_ROW} calls in a row failed. The last: {trouble}")
        raise KernelgroveError(f"The call failed: {trouble}")

    def _call(self, node: int, step: str, prompt: Prompt, shape: type[BaseModel], tokens: int, later: int) -> Answer:
        # No token is shorter than a byte.
        most_input = self._price.of(cached=len(prompt.text.encode()) + _FRAMING_TOKENS)
        call = self._reserve(node, step, most_input * (2 if later else 1) + self._price.of(output=tokens + later))
        seen: list[Message] = []
        answer = None
        try:
            message = self._stream(prompt, shape, tokens, seen)
            text = "".join(block.text for block in message.content if block.type == "text")
            details = message.stop_details
            refusal = f"{details.category or 'no category'}. {details.explanation or ''}".strip() if details else ""
            answer = Answer(prompt.text, self._without_key(text), str(message.stop_reason), self._without_key(refusal))
            return replace(answer, cost=self._cost(message))
        finally:
            try:
                self._settle(call, seen[0] if seen else None, answer, tokens)
            finally:
                with self._turn:
                    self._in_flight -= 1
                    self._turn.notify_all()

    def _reserve(self, node: int, step: str, most: float) -> int:
        """A call that only the others in flight keep out waits for them, since they seldom cost all that they hold."""
        cap = self._run.settings.max_cost
        with self._turn:
            while not self._stopped:
                if (call := self._store.open_call(self._run.id, node, step, most, cap)) is not None:
                    self._in_flight += 1
                    return call
                if not self._in_flight:
                    raise Retired(  # Not `stop`: a plan that is paid for may still fit its code in.
                        f"Claude has stopped: another edit could cost {most:.2f} USD and pass the cap of {cap:.2f} USD."
                    )
                self._turn.wait()
            raise Retired(self._stopped)

    def _settle(self, call: int, message: Message | None, answer: Answer | None, tokens: int) -> None:
        cost = self._cost(message) if message else 0
        if answer:
            reply = {key: value for key, value in asdict(answer).items() if key not in ("prompt", "cost")}
            self._store.close_call(call, cost, prompt=answer.prompt, reply=json.dumps(reply))
        else:  # Output is counted only at the end of a stream, so one that was cut keeps its whole allowance.
            self._store.close_call(call, cost, held=self._price.of(output=tokens) if message else 0)

    def _stream(self, prompt: Prompt, shape: type[BaseModel], tokens: int, seen: list[Message]) -> Message:
        """`seen` gets the message so far, for the account of a stream that fails."""
        cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
        blocks = [cached | {"text": prompt.target}, {"type": "text", "text": prompt.task}]
        output: dict[str, Any] = {"format": {"type": "json_schema", "schema": anthropic.transform_schema(shape)}}
        request: dict[str, Any] = {
            "system": [cached | {"text": prompt.system}],
            "messages": [{"role": "user", "content": blocks}],
            "output_config": output | ({"effort": self._options.effort} if self._options.effort else {}),
            "thinking": {"type": "adaptive"} if self._options.thinking else anthropic.omit,
        }
        with self._sdk.messages.stream(model=self._run.settings.model, max_tokens=tokens, **request) as stream:
            try:
                for event in stream:
                    if seen or event.type == "message_start":
                        seen[:] = [stream.current_message_snapshot]
                    if self._stopped and not (seen and seen[0].stop_reason):
                        raise Retired(self._stopped)
            except anthropic.APIError as error:
                if not (seen and seen[0].stop_reason):
                    raise _Cut(self._without_key(str(error))[:500]) from None
        if not (seen and seen[0].stop_reason):
            raise _Cut("The stream closed before the reply was complete.")
        return seen[0]

    def _cost(self, message: Message) -> float:
        usage = message.usage
        return self._price.of(
            fresh=usage.input_tokens or 0,
            cached=usage.cache_creation_input_tokens or 0,
            recalled=usage.cache_read_input_tokens or 0,
            output=usage.output_tokens or 0,
        )

    def _without_key(self, text: str) -> str:
        """A server may quote the key in an error, and a user's source may hold it."""
        for secret in self._secrets:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return text.encode(errors="replace").decode()
