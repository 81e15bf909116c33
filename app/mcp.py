"""The Model Context Protocol server, through which a coding agent proposes edits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.search.agent import Desk, Report, Standing
from kernelgrove.storage.store import Store

_INSTRUCTIONS = """Kernelgrove makes a PyTorch model faster, one module's forward at a time. A person starts a run with
`kernelgrove optimize`. Choose a target of that run, read its brief, submit an edit, and improve it from its verdict.
When you are done, the person runs `kernelgrove resume RUN` to put the best edits into the model, and approves them."""


@dataclass(frozen=True)
class Listing:
    id: str
    workload: str
    status: str
    device: str


def build(store: Store, desk: Desk) -> MCPServer:
    server = MCPServer("kernelgrove", instructions=_INSTRUCTIONS, log_level="WARNING")

    @server.tool()
    def list_runs() -> list[Listing]:
        """The runs on this machine, newest first."""
        return [Listing(r.id, r.settings.workload, r.status, r.device.label if r.device else "") for r in store.runs()]

    @server.tool()
    def list_targets(run: str) -> list[Standing]:
        """A run's targets, worthiest first. `share` is of the model's time; `root` and `best` are nodes."""
        with _explained():
            return desk.targets(run)

    @server.tool(structured_output=False)
    def read_brief(run: str, target: str, node: int | None = None) -> str:
        """A candidate's rules, the target's source and shapes, and what was tried. At its best node by default."""
        with _explained():
            return desk.brief(run, target, node)

    @server.tool()
    def submit_edit(
        parent: int, source: str, title: str, reason: str = "", kernels: dict[str, str] | None = None
    ) -> Report:
        """Adds a candidate below the node `parent`, and returns its verdict and timing.

        `source` is the whole candidate module. `kernels` maps a file name to its text, for new or changed files only.
        """
        with _explained():
            return desk.submit(parent, source, kernels or {}, title, reason)

    @server.tool()
    def read_verdict(node: int) -> Report:
        """A node's verdict, timing and profile. Use it for an edit that was still waiting when you submitted it."""
        with _explained():
            return desk.verdict(node)

    return server


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK hides the text of any other exception from the agent."""
    try:
        yield
    except KernelgroveError as error:
        raise ToolError(str(error)) from error


def serve() -> None:
    """Speaks on standard input and output until the client closes them."""
    store = Store()
    with Desk(store) as desk:
        build(store, desk).run("stdio")
