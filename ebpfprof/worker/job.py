"""What the worker can be asked to do, and how it answers."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

import msgspec

R = TypeVar("R")

MAX_FILES = 253
"""SCM_MAX_FD, the most descriptors that one message can carry."""


class Job(msgspec.Struct, Generic[R]):
    """A request, in its fields, with a reply of type R. Subclasses live in `worker/jobs/`.

    The root process imports these classes too, so a job imports its parser inside `run`.
    """

    urgent: ClassVar[bool] = False
    """Urgent jobs have a thread of their own, and never wait behind the others."""
    cacheable: ClassVar[bool] = False
    """The result follows from the job's fields and its files alone, so it is kept on disk."""
    seconds: ClassVar[float] = 60.0
    """The worker is killed when the job has run for longer."""

    def run(self, files: Sequence[int]) -> R:
        """Runs in the worker. The descriptors are closed afterwards; an exception is a Failure."""
        raise NotImplementedError

    def fallback(self) -> Self | None:
        """A more modest job to run if this one fails, and from then on for the same files."""
        return None


class Failure(msgspec.Struct, tag=True, frozen=True):
    reason: str


class Success(msgspec.Struct, Generic[R], tag=True):
    result: R


class Request(msgspec.Struct):
    kind: str
    """The name of the job's class."""
    job: bytes


class Settings(msgspec.Struct):
    """The worker's command line."""

    parent: int
    lanes: list[int]
    """Descriptors: the urgent lane's, then the slow lane's."""
    memory_bytes: int
    job_files: list[str]
    snapshots: bool = False
    """It imports the readers of heaps too, which other workers need not wait for."""


@functools.cache
def reply_type(kind: type[Job[Any]]) -> Any:
    """`Success[R] | Failure`, for the R that a job's class declares."""
    for ancestor in kind.__mro__:
        for base in vars(ancestor).get("__orig_bases__", ()):
            if get_origin(base) is Job:
                success: Any = Success
                return success[get_args(base)[0]] | Failure
    raise TypeError(f"{kind.__name__} must derive from Job[its result type]")
