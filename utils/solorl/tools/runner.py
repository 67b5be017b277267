"""Run jobs in parallel, in local processes or on Ray, with retries, progress output and clean shutdown."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any, Literal, NamedTuple, Self

from filelock import FileLock, Timeout
from tqdm import tqdm

from solorl.args import Count, NonNegative, Range, Whole
from solorl.errors import UserError, note
from solorl.integrations import integration
from solorl.system import SHARE, Signals, delete, usable_cores, visible_gpus
from solorl.tools.jobs import Algo, Job, mistake_in
from solorl.tools.launcher import SECONDS_TO_SAVE

TICK = 0.2
MISTAKE, DIED = 2, -1
NOT_SHARED = "Error: a Ray node cannot see {}. Every node needs it at that path, on a shared file system."


@dataclass(kw_only=True)
class RunnerFlags:
    jobs: Annotated[int, Range(1, 10_000)] | None = None
    """number of runs at a time, up to 10,000; defaults to as many as the cores allow"""
    cores_per_run: Count | None = None
    """CPU cores per run; defaults to an equal share of this machine's cores, or to 1 on Ray"""
    retries: Whole = 2
    """how many times to resume a run that crashes or is killed; one with a mistake in its flags is not retried"""
    ray_address: str | None = None
    """run on this Ray cluster (host:port or auto); all nodes need the same working directory and --out paths"""
    gpus_per_run: NonNegative = 0.0
    """Ray only: GPUs per run, which can be a fraction; 0 hides the GPUs; local runs are spread over the visible GPUs"""


class Ending(NamedTuple):
    state: Literal["finished", "skipped", "failed", "stopped"]
    reason: str = ""


@dataclass
class Task:
    job: Job
    ending: Future[Ending] = field(init=False)
    stop: threading.Event = field(default_factory=threading.Event)
    is_running: bool = False
    log_start: int = 0
    """The offset in the log where this attempt's output begins."""


def run_process(words: list[str], cwd: Path, log: Path, env: dict[str, str], should_stop: Callable[[], bool]) -> int:
    """Run the script and return its exit status. However this ends, its standard input closes, which stops it."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("launcher.py")), *words]
    env = os.environ | env | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with log.open("ab") as output:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        # Its own session, so that Ctrl-C reaches it only once, through the launcher.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        with subprocess.Popen(command, cwd=cwd, env=env, **apart, **streams) as process:
            while process.poll() is None and not should_stop():
                time.sleep(TICK)
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # macOS raises PermissionError for a group of zombies
            os.killpg(process.pid, signal.SIGKILL)  # kill any simulator process that it left behind
    return process.returncode


def run_on_a_node(words: list[str], cwd: Path, log: Path, env: dict[str, str]) -> int:
    """Run until the marker file is deleted. Cancelling the Ray task instead would give the script no time to save."""
    if missing := [path for path in (cwd, log) if not path.exists()]:
        raise UserError(NOT_SHARED.format(missing[0]))
    (mark := log.with_suffix(".running")).touch()
    return run_process(words, cwd, log, env, lambda: not mark.exists())


class Runner:
    """Submit jobs, then call `tick` while waiting. It shows their progress, and raises on Ctrl-C or SIGTERM."""

    def __init__(self, flags: RunnerFlags, out: Path, most_jobs: int) -> None:
        self._flags, self._out, self._most_jobs = flags, out, most_jobs
        self._tasks: list[Task] = []
        self._shown: dict[str, Any] = {}
        self._signals = Signals()
        self._ray: Any = None
        self._free_gpus: SimpleQueue[dict[str, str]] = SimpleQueue()
        self._refusals: dict[tuple[Algo, tuple[str, ...]], str] = {}

    def __enter__(self) -> Self:
        flags = self._flags
        with ExitStack() as cleanup:
            if flags.ray_address:
                self._ray = cleanup.enter_context(integration("ray").connected(flags.ray_address))
            cores = int(self._ray.cluster_resources().get("CPU", 1)) if self._ray else usable_cores()
            self.slots = flags.jobs or min(self._most_jobs, max(1, cores // (flags.cores_per_run or 1)))
            self._cores = flags.cores_per_run or (1 if self._ray else max(1, cores // self.slots))
            gpus = [{"CUDA_VISIBLE_DEVICES": name} for name in visible_gpus()]
            for slot in range(self.slots):
                self._free_gpus.put(gpus[slot % len(gpus)] if gpus else {})
            try:
                self._out.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(FileLock(self._out / ".tool.lock", timeout=0))
            except Timeout:
                raise UserError(
                    f"Another sweep or search is using {self._out}. Wait for it, or choose another --out."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot write in {self._out}: {error.strerror}. Choose another --out.") from error
            self._signals.listen()
            cleanup.callback(self._signals.close)
            self._pool = cleanup.enter_context(ThreadPoolExecutor(self.slots))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        for task in self._tasks:
            task.stop.set()
        for bar in self._shown.values():
            getattr(bar, "close", str)()
        if running := sum(task.is_running for task in self._tasks):
            note(f"Stopping {running} runs, which save first. Run the same command again to resume.")
        self._cleanup.__exit__(*failure)

    def submit(self, job: Job) -> Task:
        self._tasks.append(task := Task(job))
        task.ending = self._pool.submit(self._see_through, task)
        return task

    def _see_through(self, task: Task) -> Ending:
        job = task.job
        if job.is_finished():
            return Ending("skipped")
        if dropped := job.dropped_flags():
            return Ending("failed", f"It was started with {dropped[0]}, which is now left out. Use another --out.")
        job.log.parent.mkdir(parents=True, exist_ok=True)
        job.log.touch()
        if refusal := self._refusals.get((job.algo, job.flags)):
            return Ending("failed", f"It was not started, as another run refused the same flags. {refusal}")
        for attempt in range(1, self._flags.retries + 2):
            self._wait_for_the_folder(task)
            if task.stop.is_set():
                return Ending("stopped")
            if not job.has_started:
                job.write_record(finished=False)
            task.log_start, task.is_running = job.log.stat().st_size, True
            status = self._launch(task)
            task.is_running = False
            if status == 0 and (missing := job.missing_result()):
                return Ending("failed", f"It ended with no {missing}.")
            if status == 0:
                job.write_record(finished=True)
                return Ending("finished")
            if task.stop.is_set():
                return Ending("stopped")
            if status == MISTAKE and not job.has_started and (mistake := mistake_in(job.algo, job.flags)):
                self._refusals[job.algo, job.flags] = mistake
                return Ending("failed", mistake)
            # A crash before the run started is a bug in the script, so a retry would crash again.
            if status == MISTAKE or (status == 1 and not job.has_started):
                return Ending("failed", _last_words(job))
            reason = _last_words(job) if status == 1 else f"It was killed, with status {status}."
            if attempt <= self._flags.retries:
                note(f"{job.folder.name} died; resuming it (retry {attempt} of {self._flags.retries}). {reason}")
        return Ending("failed", f"It died {attempt} times. {reason}")

    def _wait_for_the_folder(self, task: Task) -> None:
        """Wait for the folder's lock: after a kill, the previous process may still be saving."""
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while task.job.has_started and time.monotonic() < deadline and not task.stop.is_set():
            with suppress(Timeout), FileLock(task.job.folder / ".lock", timeout=TICK):
                return

    def _launch(self, task: Task) -> int:
        env = dict.fromkeys(["OMP_NUM_THREADS", SHARE], str(self._cores))
        given = (task.job.words(), Path.cwd(), task.job.log.absolute(), env)
        if not (ray := self._ray):
            env.update(gpu := self._free_gpus.get())
            try:
                return run_process(*given, task.stop.is_set)
            finally:
                self._free_gpus.put(gpu)
        if not self._flags.gpus_per_run:  # Ray would otherwise leave all GPUs visible
            env["CUDA_VISIBLE_DEVICES"] = "-1"
        wanted = {"num_cpus": self._cores, "num_gpus": self._flags.gpus_per_run, "max_retries": 0}
        (mark := task.job.log.with_suffix(".running")).unlink(missing_ok=True)
        result, has_begun = ray.remote(**wanted)(run_on_a_node).remote(*given), False
        while not ray.wait([result], timeout=TICK)[0]:
            has_begun = has_begun or mark.exists()
            if task.stop.is_set() and not has_begun:
                ray.cancel(result, force=True)
            elif task.stop.is_set():
                delete(mark)
        delete(mark)
        try:
            return ray.get(result)
        except UserError as error:
            with task.job.log.open("a", encoding="utf-8") as log:
                print(getattr(error, "cause", error), file=log)
            return MISTAKE
        except ray.exceptions.RayError:
            return DIED

    def tick(self) -> None:
        time.sleep(TICK)
        self._signals.check()
        for task in list(self._tasks):
            name = task.job.folder.relative_to(self._out).as_posix()
            if task.ending.done():
                self._tasks.remove(task)
                getattr(self._shown.pop(name, None), "close", str)()
            elif task.is_running:
                lines = [line for line in task.job.last_lines(task.log_start) if re.match(r"\w+ [\d,]+/", line)]
                self._show(name, f"{name}: {lines[-1] if lines else 'starting'}")

    def _show(self, name: str, text: str) -> None:
        """Update the line in place on a terminal. Elsewhere, print a new line for each change."""
        if sys.stderr.isatty():
            if name not in self._shown:
                self._shown[name] = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
            self._shown[name].set_description_str(text)
        elif self._shown.get(name) != text:
            self._shown[name] = text
            note(text)


def _last_words(job: Job) -> str:
    """Return the log's last line: the script's error message, or the end of its traceback."""
    return next((line.strip() for line in reversed(job.last_lines()) if re.search(r"\w", line)), "Its log is empty.")
