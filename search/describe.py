"""A run that starts from words: Claude writes a PyTorch reference, which runs only once a person has approved it."""

from dataclasses import replace

from pydantic import BaseModel

from kernelgrove.core.names import DESCRIBED
from kernelgrove.core.types import Run
from kernelgrove.storage.store import Store


class Reference(BaseModel):
    source: str


def needs_reference(run: Run) -> bool:
    return run.settings.workload.startswith(DESCRIBED)


def draft(store: Store, run: Run) -> str:
    """The reference to show. It is paid for once, within the run's cap, and nothing imports it."""
    from kernelgrove.search.proposers.claude import prompts
    from kernelgrove.search.proposers.claude.client import NO_NODE, Client
    from kernelgrove.search.proposers.claude.options import load_options
    from kernelgrove.search.proposers.claude.proposer import read_answer

    options = load_options(store.home)
    prompt = prompts.reference_prompt(run.settings.workload.removeprefix(DESCRIBED))
    answer = Client(store, run, options).ask(NO_NODE, "reference 0", prompt, Reference, options.plan_tokens)
    return read_answer(Reference, answer).source


def approve(store: Store, run: Run, source: str, by: str) -> None:
    """Makes this text, as the person read or changed it, the run's workload file."""
    file = store.run_folder(run.id) / "described" / "reference.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text(source, "utf-8")
    store.set_settings(run.id, replace(run.settings, workload=str(file)))
    store.log(run.id, f"{by} approved the reference, which is kept in {file}.")
