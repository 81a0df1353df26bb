"""This process's place among the tasks that `TF_CONFIG` names."""

import collections
import dataclasses
import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Final

import psutil

from tpu_trainer.common.errors import UsageError

VARIABLE = "TF_CONFIG"
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class TaskType:
    """The jobs of `TF_CONFIG`."""

    CHIEF: Final = "chief"
    MASTER: Final = "master"  # The chief's older name.
    WORKER: Final = "worker"
    EVALUATOR: Final = "evaluator"
    PS: Final = "ps"


_LEADING_JOBS = (TaskType.CHIEF, TaskType.MASTER)
_TRAINING_JOBS = (*_LEADING_JOBS, TaskType.WORKER)  # The first task of the first of these leads.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """By default, this process is the whole cluster."""

    jobs: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    task_type: str = TaskType.WORKER
    task_id: int = 0
    model_dir: str | None = None
    service: Any = None
    session_master: str | None = None
    eval_session_master: str | None = None

    @property
    def addresses(self) -> list[str]:
        """Of the tasks that train, the chief's first."""
        return [address for job in _TRAINING_JOBS for address in self.jobs.get(job, ())]

    @property
    def is_evaluator(self) -> bool:
        return self.task_type == TaskType.EVALUATOR

    @property
    def trains(self) -> bool:
        return self.task_type in _TRAINING_JOBS

    @property
    def parameter_servers(self) -> int:
        return len(self.jobs.get(TaskType.PS, ()))

    @property
    def workers(self) -> int:
        """How many processes this one trains with, itself included."""
        return max(1, len(self.addresses)) if self.trains else 1

    @property
    def index(self) -> int:
        """Among those processes."""
        return self._tasks_before(_TRAINING_JOBS) if self.workers > 1 else 0

    @property
    def global_id(self) -> int:
        """Among all tasks: the chief, then the other jobs by name, and parameter servers last."""
        order = sorted(self.jobs, key=lambda j: (j not in _LEADING_JOBS, j == TaskType.PS, j))
        return self._tasks_before(order) if self.task_type in order else 0

    def _tasks_before(self, order: Sequence[str]) -> int:
        earlier = order[: order.index(self.task_type)]
        return sum(len(self.jobs.get(job, ())) for job in earlier) + self.task_id

    @property
    def server(self) -> str:
        """Where a `tf.train.Server` for this task would listen. A lone task needs none."""
        if self.is_evaluator or sum(map(len, self.jobs.values())) < 2:
            return ""
        return f"grpc://{self.jobs[self.task_type][self.task_id]}"

    @property
    def local_addresses(self) -> list[str]:
        """Of the tasks that train on this machine. No name is looked up."""
        own = self.jobs.get(self.task_type, ())[self.task_id : self.task_id + 1]
        here = {*map(_host_in, own), *(_names_of_this_machine() if self.jobs else ())}
        return [address for address in self.addresses if _host_in(address) in here]

    @property
    def neighbours(self) -> int:
        """How many of the workers are on this machine."""
        return len(self.local_addresses) if self.workers > 1 else 1

    @property
    def most_neighbours(self) -> int:
        """How many are on the machine that has most."""
        hosts = collections.Counter(map(_host_in, self.addresses))
        return max([self.neighbours, *hosts.values()])


def current() -> Cluster:
    return parse(os.environ.get(VARIABLE, ""))


def described() -> Cluster:
    """As `current`, but it need not be a cluster that we can run: a program may only read it."""
    found = _read(os.environ.get(VARIABLE, ""))
    if not isinstance(found.service, dict | None):
        raise TypeError(f"{VARIABLE}'s service must be a dictionary; received {found.service!r}.")
    return found


def parse(text: str) -> Cluster:
    found = _read(text)
    if problem := _why_it_cannot_run(found):
        raise UsageError(f"{VARIABLE} must {problem}; received {text!r}.")
    return found


def _read(text: str) -> Cluster:
    try:
        given = json.loads(text.strip() or "{}")
        jobs, task = given.get("cluster") or {}, given.get("task") or {}
        found = Cluster(
            {job: _addresses(tasks) for job, tasks in jobs.items() if tasks},
            str(task.get("type", TaskType.WORKER)),
            int(str(task.get("index", 0))),
            _text(given.get("model_dir")),
            given.get("service"),
            _text(given.get("session_master")),
            _text(given.get("eval_session_master")),
        )
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UsageError(f"{VARIABLE} must be like {_EXAMPLE}; received {text!r}.") from None
    if problem := _contradiction_in(found, has_task={"type", "index"} <= task.keys()):
        raise UsageError(f"{VARIABLE} must {problem}; received {text!r}.")
    return found


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _host_in(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _names_of_this_machine() -> set[str]:
    interfaces = psutil.net_if_addrs().values()
    return {"localhost", socket.gethostname(), *(each.address for of in interfaces for each in of)}


def _addresses(tasks: Any) -> list[str]:
    if not isinstance(tasks, list) or not all(isinstance(each, str) for each in tasks):
        raise TypeError
    return tasks


def _contradiction_in(found: Cluster, has_task: bool) -> str | None:
    jobs = found.jobs
    if found.model_dir == "":
        return "have a model_dir that is not empty, or none"
    if sum(len(jobs.get(job, ())) for job in _LEADING_JOBS) > 1:
        return "name one chief or master at most"
    if found.task_id < 0 or (jobs and not has_task):
        return "give its task a type, and an index from 0"
    if found.is_evaluator:  # It need not be in the cluster, since no other task calls it.
        if TaskType.MASTER in jobs and TaskType.EVALUATOR not in jobs:
            return "list the evaluator in a cluster with a master, which otherwise evaluates too"
        return None
    if not jobs:
        is_alone = (found.task_type, found.task_id) == (TaskType.WORKER, 0)
        return None if is_alone else "have a cluster, unless its task is worker 0"
    if found.task_id >= len(jobs.get(found.task_type, ())):
        return "give a task whose type and index are in its cluster"
    return None


def _why_it_cannot_run(found: Cluster) -> str | None:
    addresses = found.addresses
    if not found.jobs.keys() <= {*_TRAINING_JOBS, TaskType.EVALUATOR, TaskType.PS}:
        return "name only the jobs chief, master, worker, evaluator and ps"
    if found.is_evaluator:
        return "name one evaluator at most" if found.task_id else None
    if found.jobs and not addresses:
        return "name a chief or a worker"
    for address in addresses if len(addresses) > 1 else ():
        host, _, port = address.rpartition(":")
        is_port = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 2**16
        if not host or not is_port or addresses.count(address) > 1:
            return "give each task a HOST:PORT of its own"
    return None
