"""Make all ranks reach one outcome: the same result, or an error on each.

In each round every rank sends a report, and the first rank answers with a verdict. A rank that
times out writes a failure as the verdict instead. The verdict is set by compare-and-swap, so the
first one written holds for all.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from ...live.per_rank import RankInfo
from ...schema import errors
from ...schema.errors import CorruptCheckpointError, InvalidArgumentError, MismatchError, RankError
from ...schema.text import printable
from .mailbox import Mailbox, poll

ProcessGroup = Any
"""None for the default group, a `torch.distributed` group, or `"alone"`."""
Work = Callable[[], Any]
Decide = Callable[[list[Any]], Any]

TIMEOUT = 600.0
_WARN_AFTER = 30.0
"""Seconds without the other ranks before a warning is logged."""
_READ_TIMEOUT = 5.0
"""Seconds that the first rank waits for the others to read a verdict."""
_OPEN_ID = "resilient_optim/open-id"
"""The key under which the first rank publishes the id of the operation that is starting."""
_SAME_CALL = (
    "Every rank of the process group must make the same call. To save or load in one process, as "
    "under `if rank == 0`, pass process_group='alone'."
)
_log = logging.getLogger("resilient_optim")


def find_peers(process_group: ProcessGroup, timeout: float) -> Peers | None:
    """None if this process acts alone."""
    if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"timeout must be seconds, above 0, not {timeout!r}.")
    running = dist.is_available() and dist.is_initialized()
    if process_group == "alone" or (process_group is None and not running):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    if not (running and isinstance(group, dist.ProcessGroup)):
        raise InvalidArgumentError(
            "process_group must be None, 'alone', or a process group that this rank is in, not "
            f"{process_group!r:.60}."
        )
    return Peers(group, timeout) if group.size() > 1 else None


class Peers:
    """The ranks of a process group that save or load together, and its key-value store."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank_info, self.timeout = RankInfo(group.rank(), group.size()), timeout
        self.group = group
        self.members: list[int] = dist.get_process_group_ranks(group)
        """The global rank of each."""
        self.store = dist.distributed_c10d._get_process_group_store(group)

    def coordinator_for(self, title: str) -> Coordinator:
        """`title` says what is being done, as in "save to X", in the same words on every rank."""
        return Coordinator(self, title)


class Coordinator:
    """The rounds of one save or load.

    All ranks must start their first rounds in the same order, from the calling thread. Later rounds
    may run in any thread, while other coordinators are at work.
    """

    def __init__(self, peers: Peers, title: str) -> None:
        self.peers, self.title, self.rank_info = peers, title, peers.rank_info
        self.is_first = self.rank_info.rank == 0
        self._mail = Mailbox(peers.store)
        self._id, self._round = "", 0
        self._shared: BaseException | None = None

    def lead(self, work: Work) -> Any:
        """Only the first rank does the work. All get its result."""
        return self.agree(lambda: None, lambda _: work())

    def agree(self, work: Work, decide: Decide = lambda reports: None) -> Any:
        """Every rank does `work`, and gets what the first rank's `decide` makes of the results.

        Both return JSON data. If either raises anywhere, this raises everywhere.
        """
        own: BaseException | None = None
        try:
            report = {"title": self.title, "value": work()}
        except BaseException as error:
            own, report = error, {"title": self.title, "failure": self._failure(error)}
        self._round += 1
        if own is not None and not isinstance(own, Exception):
            self._abort(own)
            raise own
        try:
            if self.is_first:
                verdict, own = self._decide(report, decide, own)
            else:
                verdict = self._report(report)
        except BaseException as error:
            self._abort(error)
            raise
        if "failure" not in verdict:
            return verdict["value"]
        if own is not None and verdict["failure"]["rank"] == self.rank_info.rank:
            self._shared = own
            raise own
        self._shared = _rebuilt(verdict["failure"], self.title)
        raise self._shared from own

    def fail(self, error: Exception) -> NoReturn:
        """On the first rank, while the others wait in `lead`: raise on all."""

        def throw() -> None:
            raise error

        self.lead(throw)
        raise error

    def has_shared(self, error: BaseException) -> bool:
        """Whether the other ranks have had this error already."""
        return error is self._shared

    def _key(self, leaf: object, operation: str = "") -> str:
        return f"resilient_optim/{operation or self._id}/{self._round}/{leaf}"

    def _failure(self, error: BaseException) -> dict[str, Any]:
        ours = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        failure = {"rank": self.rank_info.rank, "kind": next(ours, ""), "text": str(error)}
        if isinstance(error, MismatchError):
            return failure | {"text": error.headline, "more": [error.problems, error.advice]}
        return failure if failure["kind"] else failure | {"text": f"{error!r:.2000}"}

    def _abort(self, error: BaseException) -> None:
        """Publish a failure as the verdict, so that the other ranks stop waiting."""
        with suppress(RankError):
            if self._id:
                self._claim({"failure": self._failure(error)})

    def _claim(self, verdict: dict[str, Any]) -> dict[str, Any]:
        return dict(self._mail.claim(self._key("verdict"), verdict, self.rank_info.rank))

    def _wait(self, ready: Callable[[], object]) -> bool:
        timeout, start = self.peers.timeout, time.monotonic()
        if self._round == 1 and timeout > _WARN_AFTER and not poll(ready, _WARN_AFTER):
            _log.warning("Waiting for other ranks to %s. %s", printable(self.title), _SAME_CALL)
        return poll(ready, timeout - (time.monotonic() - start))

    def _timed_out(self) -> dict[str, Any]:
        others = range(1, self.rank_info.size) if self._id else ()
        absent = [rank for rank in others if not self._mail.has(self._key(rank))] or [0]
        names = ", ".join(map(str, absent[:8])) + (", ..." if absent[8:] else "")
        advice = _SAME_CALL if self._round == 1 else "It has died, or is stuck."
        text = (
            f"Waited {self.peers.timeout:g} s for rank {names} to {self.title}. {advice} If it is "
            "only slow, raise timeout."
        )
        return {"failure": {"rank": None, "kind": RankError.__name__, "text": text}}

    # The first rank

    def _decide(
        self, report: dict[str, Any], decide: Decide, own: BaseException | None
    ) -> tuple[dict[str, Any], BaseException | None]:
        """On the first rank: collect the reports, and publish the verdict."""
        if self._round == 1:
            # A random id, so that nothing is confused with what a killed job left in the store.
            self._id = os.urandom(8).hex()
            self._mail.put(_OPEN_ID, self._id)
        keys = [self._key(rank) for rank in range(1, self.rank_info.size)]
        try:
            self._wait(lambda: self._mail.has(*keys) or self._mail.has(self._key("verdict")))
        finally:
            if self._round == 1:
                self._mail.put(_OPEN_ID, "")
        complete = self._mail.has(*keys)
        if complete and not self._mail.has(self._key("verdict")):
            reports = [report, *self._mail.get(*keys)]
            try:
                verdict = _first_failure(reports) or {
                    "value": decide([r["value"] for r in reports])
                }
            except Exception as error:
                own, verdict = error, {"failure": self._failure(error)}
                if isinstance(error, RankError):  # the ranks disagree, and none has failed
                    verdict["failure"]["rank"] = None
        else:
            verdict = self._timed_out()
        verdict = self._claim(verdict)
        # This process may be serving the store, and must not end before the others have read.
        with suppress(RankError):
            waiting = len(keys) if complete else sum(map(self._mail.has, keys))
            read = self._key("read")
            if poll(lambda: self._mail.count(read) >= waiting, _READ_TIMEOUT) and complete:
                self._mail.remove([*keys, self._key("verdict"), read])
        return verdict, own

    # The others

    def _report(self, report: dict[str, Any]) -> dict[str, Any]:
        """On the other ranks: send a report, and wait for the verdict."""

        def answered() -> bool:
            # Read the open id first: it changes only after the previous operation's verdict.
            open_id = self._round == 1 and self._mail.has(_OPEN_ID) and self._mail.get(_OPEN_ID)[0]
            if self._id and self._mail.has(self._key("verdict")):
                return True
            if (
                open_id
                and open_id != self._id
                and not self._mail.has(self._key("verdict", open_id))
            ):
                self._id = open_id
                self._mail.put(self._key(self.rank_info.rank), report)
            return False

        if self._round > 1:
            self._mail.put(self._key(self.rank_info.rank), report)
        if self._wait(answered):
            verdict = dict(self._mail.get(self._key("verdict"))[0])
        elif self._id:
            verdict = self._claim(self._timed_out())
        else:
            return self._timed_out()
        with suppress(RankError):
            self._mail.count(self._key("read"), 1)
        return verdict


def _first_failure(reports: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The verdict if any rank failed, or is in another operation; otherwise None."""
    for rank, report in enumerate(reports):
        if report["title"] != reports[0]["title"]:
            text = f"Rank 0 is to {reports[0]['title']}, but rank {rank} to {report['title']}."
            return {"failure": {"rank": None, "kind": "RankError", "text": f"{text} {_SAME_CALL}"}}
    failures = [report["failure"] for report in reports if "failure" in report]
    # Damage makes a resume try an older checkpoint, which must not hide any other error.
    failures.sort(key=lambda failure: failure["kind"] == CorruptCheckpointError.__name__)
    return {"failure": failures[0]} if failures else None


def _rebuilt(failure: dict[str, Any], title: str) -> BaseException:
    """Another rank's error, of the same class if that is one of ours."""
    kind = getattr(errors, failure["kind"], RankError)
    where = "" if failure["rank"] is None else f"Rank {failure['rank']} failed to {title}: "
    return kind(where + failure["text"], *failure.get("more", ()))


def require_equal(reports: list[Any] | Mapping[int, Any], difference: str, advice: str) -> None:
    """For a `decide`: raise unless all these ranks report what the first of them does."""
    (first, due), *others = reports.items() if isinstance(reports, Mapping) else enumerate(reports)
    if odd := [rank for rank, report in others if report != due]:
        more = f" (and {len(odd) - 1} more)" if odd[1:] else ""
        raise RankError(f"Rank {odd[0]}{more} and rank {first} {difference}. {advice}")
