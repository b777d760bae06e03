"""The libraries that are compared: where each is, how to build against it, how to start a job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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


def processor_name() -> str:
    """With the family and model, since a virtual machine's name for it may say little."""
    listing = subprocess.check_output(["lscpu"], env=os.environ | {"LC_ALL": "C"}, text=True)
    pairs = (line.partition(":") for line in listing.splitlines())
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    details = [f"{key.lower()} {facts[key]}" for key in ("CPU family", "Model") if key in facts]
    details.append(f"{len(processors())} processors")
    return f"{facts.get('Model name', facts['Architecture'])} ({', '.join(details)})"


def compile_c(source: str, binary: Path, *flags: str) -> str:
    if not binary.exists():
        subprocess.run(["cc", "-O2", "-pthread", HERE / source, "-o", binary, *flags], check=True)
    return str(binary)


@dataclass
class Outcome:
    output: str
    succeeded: bool


def execute(name: str, what: str, command: Sequence[str], env: dict[str, str]) -> Outcome:
    """A peer's failure is reported, and Twill's ends the comparison."""
    done = subprocess.run(
        ["timeout", "-k", "5", str(RUN_SECONDS), *command],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if status := done.returncode:
        cause = f"not done in {RUN_SECONDS} s" if status == 124 else f"exit {status}"
        report = f"{name}, {what}: {cause}: {done.stderr.strip()[-400:]}"
        if name == TWILL:
            raise Failure(report)
        print(report, file=sys.stderr)
    return Outcome(done.stdout, not status)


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
    # In place of `always`, for a library that is compared over TCP.
    tcp: Tuning | None = None
    failed: set[str] = field(default_factory=set)

    def over_tcp(self) -> "Library | None":
        return replace(self, always=self.tcp) if self.tcp else None

    def preloading(self, *files: str) -> list[str]:
        """What goes before a program to load these first, with Twill's own preload left in."""
        return ["sh", "-c", 'LD_PRELOAD="$0 $LD_PRELOAD" exec "$@"', " ".join(files)]

    def mpich_abi(self) -> list[str] | None:
        """What to preload for a program that was built for MPICH to get this library, if it can."""
        own = self.prefix / "lib/libmpi.so.12"
        return [] if self.name == TWILL else [str(own)] if own.exists() else None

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

    def launch(self, what: str, ranks: int, *program: str, threads: int = 1) -> Outcome:
        fits = ranks * threads <= len(os.sched_getaffinity(0))
        tuning = self.bound if fits else self.oversubscribed
        launcher = [f"{self.prefix}/bin/mpiexec", "-n", str(ranks)]
        command = [*launcher, *self.always.flags, *tuning.flags, *program]
        return execute(self.name, what, command, self.always.env | tuning.env)

    def give_up(self, what: str) -> None:
        if self.name == TWILL:
            raise Failure(f"{TWILL} printed no result for {what}")
        print(f"{self.name} is left out of {what}", file=sys.stderr)
        self.failed.add(what)

    def run(self, what: str, ranks: int, *program: str, threads: int = 1) -> str | None:
        """The job's output. A peer that fails at `what` is not run again, to save the timeout."""
        if what not in self.failed:
            outcome = self.launch(what, ranks, *program, threads=threads)
            if outcome.succeeded:
                return outcome.output
            self.failed.add(what)
        return None


def twill(prefix: Path | None, scratch: Path) -> Library:
    """Twill, bound like its peers. Without a prefix, this checkout is built and installed."""
    if prefix is None:
        prefix = scratch / TWILL
        install = ["cargo", "xtask", "install", "--prefix", str(prefix)]
        subprocess.run(install, cwd=HERE, check=True)
    if not (prefix / "lib/libmpi_abi.so").exists():
        raise Failure(f"Twill is not installed in {prefix}; without --twill it is built for you")
    bound = Tuning(["--map-by", "core"])
    tcp = Tuning(env={"TWILL_TRANSPORTS": "tcp", "TWILL_TCP_INTERFACE": "lo"})
    return Library(TWILL, prefix.resolve(), scratch, "mpi_abi", bound=bound, tcp=tcp)


def peers_folder() -> Path:
    return Path(subprocess.check_output([HERE / "peers"], text=True).strip())


def peers(scratch: Path) -> list[Library]:
    """Each peer at its best: bound to cores when they suffice, yielding when they do not."""
    root = peers_folder()

    def mca(env: dict[str, str], **parameters: str) -> Tuning:
        flags = [word for pair in parameters.items() for word in ("--mca", *pair)]
        return Tuning(["--allow-run-as-root", "--oversubscribe", *flags], env)

    def open_mpi(name: str, always: Tuning, tcp: Tuning | None = None) -> Library:
        return Library(
            name,
            root / "openmpi",
            scratch,
            always=always,
            tcp=tcp,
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
        open_mpi(
            "openmpi",
            mca({}, pml="ob1", btl="self,sm"),
            tcp=mca({}, pml="ob1", btl="self,tcp", btl_tcp_if_include="lo"),
        ),
        open_mpi("ompi+ucx", mca(ucx, pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any")),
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
