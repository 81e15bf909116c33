"""The one door to everything that is kept."""

from kernelgrove.storage.calls import Calls
from kernelgrove.storage.nodes import Nodes
from kernelgrove.storage.runs import Runs


class Store(Runs, Nodes, Calls):
    """Safe to share between threads and to open in several processes. Each method is one transaction.

    Runs and nodes are named by their ids.
    """
