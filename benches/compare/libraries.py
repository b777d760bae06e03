"""The libraries that are compared: where each is, how to build against it, how to start a job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
TWILL = "twill"
PEERS = ["openmpi", "ompi+ucx", "mpich", "intel"]
RUN_SECONDS = 60


def processors() -> list[int]:
    """The processors that this process may use, with one of every core before any second thread."""

    def nth_of_its_core(cpu: int) -> int:
        core = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
        siblings = int(core.read_text().replace(",", ""), 16) if core.exists() else 0
        return (siblings & ((1 << cpu) - 1)).bit_count()

    return sorted(sorted(os.sched_getaffinity(0)), key=nth_of_its_core)


def compile_c(source: str, binary: Path, *flags: str) -> str:
    if not binary.exists():
        subprocess.run(["cc", "-O2", "-pthread", HERE / source, "-o", binary, *flags], check=True)
    return str(binary)


def output_of(name: str, what: str, command: Sequence[str], env: dict[str, str]) -> str | None:
    """What the command printed, or None when it failed, which is reported."""
    done = subprocess.run(
        ["timeout", "-k", "5", str(RUN_SECONDS), *command],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode == 0:
        return done.stdout
    cause = f"not done in {RUN_SECONDS} s" if done.returncode == 124 else f"exit {done.returncode}"
    report = f"{name}, {what}: {cause}: {done.stderr.strip()[-400:]}"
    if name == TWILL:
        raise Failure(report)
    print(report, file=sys.stderr)
    return None


class Failure(Exception):
    """The comparison cannot go on."""


@dataclass
class Tuning:
    flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Library:
    name: str
    prefix: Path
    scratch: Path
    link_name: str = "mpi"
    always: Tuning = field(default_factory=Tuning)
    bound: Tuning = field(default_factory=Tuning)
    oversubscribed: Tuning = field(default_factory=Tuning)
    failed: set[str] = field(default_factory=set)

    def build(self, source: str) -> str:
        return compile_c(
            source,
            self.scratch / f"{Path(source).stem}-{self.name}",
            f"-I{self.prefix}/include",
            f"-L{self.prefix}/lib",
            f"-Wl,-rpath,{self.prefix}/lib",
            "-Wl,--allow-shlib-undefined",
            f"-l{self.link_name}",
        )

    def run(self, what: str, ranks: int, *program: str, threads: int = 1) -> str | None:
        """The job's output. A peer that fails at `what` is not run again, to save the timeout."""
        if what in self.failed:
            return None
        fits = ranks * threads <= len(os.sched_getaffinity(0))
        tuning = self.bound if fits else self.oversubscribed
        launcher = [f"{self.prefix}/bin/mpiexec", "-n", str(ranks)]
        command = [*launcher, *self.always.flags, *tuning.flags, *program]
        output = output_of(self.name, what, command, self.always.env | tuning.env)
        if output is None:
            self.failed.add(what)
        return output


def twill(prefix: Path | None, scratch: Path) -> Library:
    """Twill, bound like its peers. Without a prefix, this checkout is built and installed."""
    if prefix is None:
        prefix = scratch / TWILL
        install = ["cargo", "xtask", "install", "--prefix", str(prefix)]
        subprocess.run(install, cwd=HERE, check=True)
    if not (prefix / "lib/libmpi_abi.so").exists():
        raise Failure(f"Twill is not installed in {prefix}; without --twill it is built for you")
    return Library(TWILL, prefix.resolve(), scratch, "mpi_abi", bound=Tuning(["--map-by", "core"]))


def peers_folder() -> Path:
    return Path(subprocess.check_output([HERE / "peers"], text=True).strip())


def peers(scratch: Path) -> list[Library]:
    """Each peer at its best: bound to cores when they suffice, yielding when they do not."""
    root = peers_folder()

    def open_mpi(name: str, env: dict[str, str], **parameters: str) -> Library:
        flags = ["--allow-run-as-root", "--oversubscribe"]
        flags += [word for pair in parameters.items() for word in ("--mca", *pair)]
        return Library(
            name,
            root / "openmpi",
            scratch,
            always=Tuning(flags, env),
            bound=Tuning(["--bind-to", "core"]),
            oversubscribed=Tuning(["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]),
        )

    ucx = {"UCX_TLS": "self,sm"}
    intel = {
        "I_MPI_ROOT": f"{root}/impi",
        "I_MPI_FABRICS": "shm",
        "PATH": f"{root}/impi/bin:{os.environ['PATH']}",
    }
    return [
        open_mpi("openmpi", {}, pml="ob1", btl="self,sm"),
        open_mpi("ompi+ucx", ucx, pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any"),
        Library(
            "mpich",
            root / "mpich",
            scratch,
            always=Tuning(env=ucx | {"FI_PROVIDER": "shm"}),
            bound=Tuning(["-bind-to", "core"]),
            oversubscribed=Tuning(
                ["-bind-to", "none"],
                {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"},
            ),
        ),
        Library(
            "intel",
            root / "impi",
            scratch,
            always=Tuning(env=intel),
            oversubscribed=Tuning(env={"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}),
        ),
    ]
