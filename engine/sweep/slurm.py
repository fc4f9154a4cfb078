"""Workers on a SLURM cluster: the tasks of a job array, through submitit."""

import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastgcil.engine.devices import as_device
from fastgcil.engine.errors import InputError, WorkerError, require_whole
from fastgcil.engine.sweep.folder import RunFolder
from fastgcil.engine.sweep.job import Job
from fastgcil.engine.sweep.processes import python_path
from fastgcil.engine.sweep.progress import Narrator
from fastgcil.engine.sweep.worker import Worker

FOLDER = "slurm"
DEFAULTS = {"job_name": "fastgcil", "time": 60, "cpus_per_task": 4}
LONGEST_PAUSE_SECONDS = 30  # Between questions to the controller, which all users share.
_OURS = {"array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "signal", "wrap"}


def as_options(given: Mapping[str, Any], device: str) -> dict[str, Any]:
    """sbatch's long options for one worker."""
    if not find_spec("submitit"):
        raise InputError('--slurm needs submitit: pip install ".[slurm]"')
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError("--slurm needs sbatch, srun and squeue, and this machine lacks them.")
    options = DEFAULTS | {key.lstrip("-").replace("-", "_"): value for key, value in given.items()}
    for key, value in options.items():
        if key in _OURS:
            raise InputError(
                f"The sweep sets SLURM's {key} itself. --workers gives the array's size."
            )
        if not key.isidentifier() or not str(value).isprintable():
            raise InputError(f"{key}={value!r} is not an option of sbatch.")
    require_whole("SLURM's time, in minutes,", options["time"], 3)
    require_whole("SLURM's cpus_per_task", options["cpus_per_task"])
    if device == "cuda" and not any(key.startswith(("gres", "gpus")) for key in options):
        options["gres"] = "gpu:1"
    return options


@dataclass(frozen=True)
class Task:
    file: Path
    peers: int

    def __call__(self) -> None:
        job = Job.load(self.file)
        device = as_device(job.manifest["runtime"]["device"])
        for _ in Worker(job, device, self.peers, Narrator(quiet=False)).work():
            pass
        if not job.left():  # The command that sent the job may be long gone.
            RunFolder(job.root).report()

    def checkpoint(self) -> Any:
        """Before pre-emption or the time limit, submitit queues this in the task's place."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Array:
    def __init__(self, task: Task, options: dict[str, Any], narrator: Narrator) -> None:
        import submitit

        self.size, self._task, self._narrator = task.peers, task, narrator
        self.queued: dict[str, Any] = {}
        self._executor = submitit.SlurmExecutor(task.file.parent, max_num_timeout=1000)
        self._executor.update_parameters(
            time=options["time"],
            cpus_per_task=options["cpus_per_task"],
            srun_args=[f"--cpus-per-task={options['cpus_per_task']}"],
            stderr_to_stdout=True,
            setup=[f"export PYTHONPATH={shlex.quote(python_path())}"],
            additional_parameters=options,
        )

    def __len__(self) -> int:
        return len(self.queued)

    def start(self, count: int) -> None:
        from submitit.core.utils import FailedJobError

        try:
            with self._executor.batch():
                jobs = [self._executor.submit(self._task) for _ in range(count)]
        except FailedJobError as error:
            raise InputError(f"SLURM refused the job: {str(error).strip()}") from error
        self.queued |= {job.job_id: job for job in jobs}
        array = jobs[0].job_id.split("_")[0]
        self._narrator.say(
            f"Sent {count} worker{'s' * (count > 1)} to SLURM as job {array}, "
            f"with logs in {self._task.file.parent}. They go on if this command stops."
        )

    def wait(self) -> list[str]:
        started = time.monotonic()
        while not (ended := self._ended()):
            time.sleep(min(0.5 + (time.monotonic() - started) / 20, LONGEST_PAUSE_SECONDS))
        deaths = []
        for job in [self.queued.pop(name) for name in ended]:
            if not job.paths.result_pickle.exists():
                deaths.append(f"was killed (log: {job.paths.stdout})")
            elif error := job.exception():
                raise WorkerError(f"SLURM job {job.job_id} failed: {error}")
        return deaths

    def cancel(self) -> None:
        for job in self.queued.values():
            job.cancel(check=False)
        self.queued.clear()

    def _ended(self) -> list[str]:
        """By squeue, since not every cluster keeps the accounts that submitit would ask for."""
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        present = answer.stdout.split()
        return [name for name in self.queued if name not in present and not answer.returncode]


@contextmanager
def on_slurm(
    job: Job, options: dict[str, Any], workers: int, narrator: Narrator
) -> Iterator[Array]:
    """Workers that are queued when the block is left keep their job's file."""
    if "%" in str(job.root):
        raise InputError(f"SLURM reads the % in {job.root} as a pattern. Choose another --out.")
    job.save(file := job.root / FOLDER / f"job-{uuid.uuid4().hex}.pickle")
    array = Array(Task(file, workers), options, narrator)
    try:
        yield array
    except WorkerError:
        array.cancel()
        raise
    finally:
        if not array.queued:
            file.unlink()
