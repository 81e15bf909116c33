"""Claude plans an edit in one call and implements it in another. A failed edit is repaired from the same plan."""

import threading
from collections import defaultdict
from typing import TypeVar

from pydantic import BaseModel

from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Edit, Run
from kernelgrove.profiling.nsight.profile import Bottleneck
from kernelgrove.search.memory import Memory
from kernelgrove.search.profiles import profile_of
from kernelgrove.search.proposers.base import Brief
from kernelgrove.search.proposers.claude import prompts
from kernelgrove.search.proposers.claude.client import NO_NODE, Answer, Client
from kernelgrove.search.proposers.claude.options import Options
from kernelgrove.search.proposers.claude.replies import Code, Idea, parse
from kernelgrove.search.proposers.tuner import family_of
from kernelgrove.search.submit import assemble
from kernelgrove.storage.store import Store

T = TypeVar("T", bound=BaseModel)
CODE_ATTEMPTS = 2
"""A reply that is no candidate at all is asked for once more. The search orders the repair of one that fails."""
_REPAIR, _REPAIRED, _NEXT_CALL = "repair", "Repair: ", "\n\n======== The next call ========\n\n"


class Claude:
    """Each edit is an effort with a name, such as `fusion 3`, that its calls are filed under in the store.

    A resumed run goes through an unfinished effort again, and the calls that were answered are read, not sent.
    """

    name = "claude"

    def __init__(self, store: Store, run: Run, options: Options) -> None:
        self._store, self._options, self.parallel = store, options, options.parallel
        self._client, self._memory = Client(store, run, options), Memory(store, run.id)
        self._lock = threading.Lock()
        self._efforts: dict[int, list[str]] = defaultdict(list)
        last: dict[tuple[int, str], Answer] = {}
        for (node, step), answer in self._client.paid_for.items():
            if node != NO_NODE:
                last[node, step.partition(":")[0]] = answer
        for node, effort in last:
            self._efforts[node].append(effort)
        made = [store.node(node.id) for node in store.summaries(run.id) if node.author == self.name]
        self._unfinished = [
            (parent, effort)
            for (parent, effort), answer in last.items()
            if not any(node.parent == parent and node.edit.reply.endswith(answer.text or "\0") for node in made)
        ]
        self._count = max((int(effort.rpartition(" ")[2]) for _, effort in last), default=0)

    def unfinished(self) -> list[int]:
        return [node for node, _ in self._unfinished]

    def close(self) -> None:
        self._client.stop("the search has ended")

    def propose(self, brief: Brief) -> Edit | None:
        if self._was_refused(brief):
            return None
        parent, options = brief.parent, self._options
        profile = profile_of(self._store, parent)
        effort, others = self._begin(brief, profile.diagnosis.bottleneck if profile else "unknown")
        strategy = effort.rpartition(" ")[0]
        known = prompts.describe(brief, profile, self._memory.lessons(brief.target.name))
        answers: list[Answer] = []
        if strategy == _REPAIR:
            idea = Idea(title=parent.edit.title.removeprefix(_REPAIRED), plan=parent.edit.reason)
        else:
            prompt = prompts.plan_prompt(known, strategy, others)
            ask = (prompt, Idea, options.plan_tokens, options.code_tokens)
            answers.append(self._client.ask(parent.id, f"{effort}: plan", *ask))
            idea = read_answer(Idea, answers[-1])
        fault = ""
        for attempt in range(CODE_ATTEMPTS):
            prompt = prompts.code_prompt(known, idea, repair=strategy == _REPAIR, fault=fault)
            try:
                answer = self._client.ask(parent.id, f"{effort}: code {attempt}", prompt, Code, options.code_tokens)
            except KernelgroveError:
                with self._lock:  # The next edit of this node takes up the plan again.
                    self._unfinished.append((parent.id, effort))
                raise
            answers.append(answer)
            try:
                code = read_answer(Code, answer)
                candidate = assemble(code.source, {file.name: file.text for file in code.kernels}, parent)
            except BadInput as error:
                fault = str(error)
                continue
            return Edit(
                candidate,
                "claude",
                title=(_REPAIRED if strategy == _REPAIR else "") + " ".join(idea.title.split())[:200],
                reason=f"{idea.plan}\n\n{code.change}".strip(),
                prompt=_NEXT_CALL.join(answer.prompt for answer in answers),
                reply=_NEXT_CALL.join(answer.text for answer in answers),
                cost=sum(answer.cost for answer in answers),
            )
        raise KernelgroveError(fault)

    def _was_refused(self, brief: Brief) -> bool:
        """To ask for another edit of that target would be to reword the request."""
        answers = list(self._client.paid_for.items())
        refused = {node for (node, _), answer in answers if answer.stop_reason == "refusal"}
        return any(node.id in refused for node in brief.tried)

    def _begin(self, brief: Brief, bottleneck: Bottleneck) -> tuple[str, list[str]]:
        """The effort to work on, and the strategies of its siblings."""
        parent = brief.parent
        with self._lock:
            used = self._strategies([node.id for node in family_of(brief)])
            if earlier := next((pair for pair in self._unfinished if pair[0] == parent.id), None):
                self._unfinished.remove(earlier)
                return earlier[1], used
            if parent.parent is not None and parent.evaluation and not parent.evaluation.right:
                strategy = _REPAIR
            else:
                strategy = prompts.next_strategy(bottleneck, used, self._strategies([n.id for n in brief.tried]))
            self._count += 1
            self._efforts[parent.id].append(effort := f"{strategy} {self._count}")
            return effort, used

    def _strategies(self, nodes: list[int]) -> list[str]:
        return [effort.rpartition(" ")[0] for node in nodes for effort in self._efforts.get(node, ())]


def read_answer(shape: type[T], answer: Answer) -> T:
    """Raises `BadInput` where asking again may help. A refusal stands."""
    if answer.stop_reason == "refusal":
        raise KernelgroveError(f"The model refused the request: {answer.refusal or 'no category.'}")
    if answer.stop_reason == "max_tokens":
        raise BadInput("The reply ran past its limit of tokens. Think less, and keep the code shorter.")
    if answer.stop_reason not in ("end_turn", "stop_sequence"):
        raise BadInput(f"The reply ended with {answer.stop_reason}.")
    return parse(shape, answer.text)
