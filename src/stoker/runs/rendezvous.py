"""Where the ranks that a launcher started meet, before there is a process group."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from stoker.console import say
from stoker.errors import UserError
from stoker.loading.host import NODE_CPUS, own_cpus

ARRIVAL_S = 600
SET_UP_S = 48 * 3600  # For the slowest node to build its cache.
SPEAK_AFTER_S = 20

_held: list["Rendezvous"] = []  # The first rank's store has to last until the others have read it.


class Rendezvous:
    """A store that all ranks share. To make it waits until every rank has started."""

    def __init__(self) -> None:
        from torch.distributed import PrefixStore, TCPStore

        env = os.environ
        self.rank, self.ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        serves = self.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        timeout = timedelta(seconds=ARRIVAL_S)
        shared = TCPStore(
            *address, self.ranks, serves, timeout, wait_for_workers=False, multi_tenant=True
        )
        prefix = f"run/{env.get('TORCHELASTIC_RESTART_COUNT')}/{len(_held)}"
        self.store: Any = PrefixStore(prefix, shared)
        _held.append(self)
        self._pool_cpus()

    def from_first_rank(self, decide: Callable[[], Any]) -> Any:
        """What the first rank decides, on every rank. Its mistakes reach them too."""
        if self.rank == 0:
            try:
                self.store.set("decision", json.dumps({"value": decide()}))
            except UserError as error:
                self.store.set("decision", json.dumps({"error": str(error)}))
        answer = json.loads(self.store.get("decision"))
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["value"]

    def wait_for_all(self, what: str, seconds: float, advice: str) -> None:
        started, has_spoken = time.monotonic(), False
        self.store.add(what, 1)
        while (count := self.store.add(what, 0)) < self.ranks:
            if self.store.check(["failure"]):
                raise UserError(self.store.get("failure").decode())
            waited, state = time.monotonic() - started, f"{count} of {self.ranks} ranks have {what}"
            if waited > seconds:
                raise UserError(f"Only {state}. {advice}")
            if waited > SPEAK_AFTER_S and not has_spoken:
                say("waiting", f"{state}. {advice}")
                has_spoken = True
            time.sleep(0.05)

    def _pool_cpus(self) -> None:
        """srun binds each rank to its own cores. One that builds a cache may use its node's."""
        self.store.append(f"cpus/{socket.gethostname()}", "".join(f"{n} " for n in own_cpus()))
        advice = "If none is on its way, start the command with srun or torchrun on every node."
        self.wait_for_all("started", ARRIVAL_S, advice)
        os.environ[NODE_CPUS] = self.store.get(f"cpus/{socket.gethostname()}").decode()


@contextmanager
def setting_up_together(what: str = "set up their data") -> Iterator[None]:
    """Wait for every rank to get this far. The process group would give up after 30 minutes."""
    if not _held:
        yield
        return
    rendezvous = _held[-1]
    try:
        yield
    except Exception as error:
        cause = str(error).encode(errors="backslashreplace").decode()
        with suppress(RuntimeError):  # The first rank may be gone already.
            rendezvous.store.set("failure", f"Rank {rendezvous.rank} failed to set up: {cause}")
        raise
    rendezvous.wait_for_all(what, SET_UP_S, "Another node may be building its cache.")
