"""`nox` runs what CI runs. `nox -s full` runs every sweep whole, and `nox -l` lists the rest."""

import os
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
# One session to a core, and the longest first, so that all cores finish at about the same time.
nox.options.parallel = "auto"
nox.options.allow_parallel = True
nox.options.sessions = [
    "environment",
    "tests(jax)",
    "libraries",
    "tests",
    "differential",
    "lint",
    "docs",
]
nox.options.reuse_existing_virtualenvs = True

TEST_TOOLS = ["-r", "tests/requirements.txt"]
LIBRARIES = {
    "torch": ["torch==2.13.0"],
    "jax": ["jax==0.10.2"],
    "numpy": [],
    "strict": ["array-api-strict==2.6.1"],
}
FURTHER_LIBRARIES = {
    "dask": "dask[array]==2026.11.0",
    "mlx": "mlx[cpu]==0.32.5",
    "ndonnx": "ndonnx==0.23.1",
}
NEEDS_EVERY_LIBRARY = "libraries or models"
VARIABLES = {
    # Each core has a process, so threads would only get in each other's way.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A module is compiled at its first import, and not again in every process.
    "PYTHONDONTWRITEBYTECODE": "",
}
LARGEST_BUNDLE_MB = 60
WORKERS = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]

with_every_library = nox.session(venv_backend="none", requires=["environment"])


def install(session: nox.Session, libraries: list[str], *more: str) -> None:
    # Most modules are never imported, so none is compiled in advance. The libraries come first
    # and alone, so that no other package picks the version of torch.
    if libraries:
        session.install("--no-compile", *libraries)
    session.install("--no-compile", "-e", ".", *TEST_TOOLS, *more)


def run_shared(session: nox.Session, module: str, *arguments: str) -> None:
    """Run a module in the environment that the session `environment` makes."""
    programs = session.cache_dir.parent / "environment" / ("Scripts" if os.name == "nt" else "bin")
    env = {**VARIABLES, "PATH": f"{programs.absolute()}{os.pathsep}{os.environ['PATH']}"}
    session.run(programs / "python", "-m", module, *arguments, env=env)


def run_alone(session: nox.Session, backend: str, *arguments: str) -> None:
    chosen = ["--backend", backend, "-m", f"not ({NEEDS_EVERY_LIBRARY})"]
    session.run("pytest", "-q", *chosen, *arguments, *session.posargs, env=VARIABLES)


@nox.session
def environment(session: nox.Session) -> None:
    """Install every library and tool, for the sessions that need more than one."""
    libraries = [requirement for library in LIBRARIES.values() for requirement in library]
    install(session, libraries, "-r", "tests/requirements-libraries.txt")


@with_every_library
def lint(session: nox.Session) -> None:
    """Run ruff on all code and strict mypy on the source."""
    run_shared(session, "ruff", "check", ".")
    run_shared(session, "ruff", "format", "--check", ".")
    run_shared(session, "mypy")


@with_every_library
def docs(session: nox.Session) -> None:
    """Build the manual as a site, in `site/`. A broken link or a missing name fails it."""
    run_shared(session, "mkdocs", "build", "--strict", *session.posargs)


@nox.session
@nox.parametrize("backend", list(LIBRARIES), ids=list(LIBRARIES))
def tests(session: nox.Session, backend: str) -> None:
    """Test one backend, in an environment that holds no other array library."""
    install(session, LIBRARIES[backend])
    run_alone(session, backend)


@with_every_library
def libraries(session: nox.Session) -> None:
    """With every library installed: export the real models, run them, and compare backends."""
    run_shared(session, "benchmarks.models")
    run_shared(session, "pytest", "-q", "-m", NEEDS_EVERY_LIBRARY, *session.posargs)


@with_every_library
def differential(session: nox.Session) -> None:
    """Search generated cases for disagreements among backends, onnxruntime and onnx.reference."""
    run_shared(session, "scripts.differential", *session.posargs)


@nox.session(allow_parallel=False, reuse_venv=False)
@nox.parametrize("backend", ["torch", "jax"], ids=["torch", "jax"])
def newest(session: nox.Session, backend: str) -> None:
    """Test against the newest release that installs. JAX's needs a recent Python to run nox."""
    install(session, [backend])
    run_alone(session, backend, *WORKERS)


@nox.session(allow_parallel=False)
def torch_2_4(session: nox.Session) -> None:
    """Test against the torch that torch-directml pins. On Linux, its wheels take several GB."""
    install(session, ["torch==2.4.1"])
    run_alone(session, "torch", *WORKERS)


@nox.session(allow_parallel=False)
def floors(session: nox.Session) -> None:
    """Run a sample of the tests with the oldest release of each dependency that we accept."""
    oldest = [
        need.replace(">=", "==") for need in nox.project.load_toml()["project"]["dependencies"]
    ]
    pins = Path("tests/requirements.txt").read_text(encoding="utf-8").splitlines()
    names = {need.partition("==")[0] for need in oldest}
    tools = [pin for pin in pins if "==" in pin and pin.partition("==")[0] not in names]
    session.install("--no-compile", "-e", ".", *oldest, *tools)
    sample = ["core", "load", "runtime", "api/source", "kernels/test_node_cases.py", "kernels/text"]
    counts_operators = "test_a_node_case_of_each_operator"  # An older onnx has fewer.
    run_alone(session, "numpy", "-k", f"not {counts_operators}", *(f"tests/{x}" for x in sample))
    session.run("onnx-aa", "selftest", "--on", "numpy", "--only", "operators", "--seconds", "60")


@nox.session
def bundle(session: nox.Session) -> None:
    """Put wheels in dist/bundle, for `pip install --no-index --find-links FOLDER onnx-aa`.

    They are for Python 3.12 on x86-64 Linux, unless other options for `pip download` follow `--`.
    """
    folder = Path("dist/bundle")
    shutil.rmtree(folder, ignore_errors=True)
    session.run("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(folder), ".")
    tags = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
    target = session.posargs or ["--python-version=3.12", *tags]
    download = ["download", "--only-binary=:all:", "--dest", str(folder), *target]
    session.run("python", "-m", "pip", *download, *map(str, folder.iterdir()))
    megabytes = sum(wheel.stat().st_size for wheel in folder.iterdir()) / 1e6
    session.log(f"{folder} has {megabytes:.0f} MB.")
    if megabytes >= LARGEST_BUNDLE_MB:
        session.error(f"It must stay under {LARGEST_BUNDLE_MB} MB.")


@nox.session(allow_parallel=False)
@nox.parametrize("backend", list(FURTHER_LIBRARIES), ids=list(FURTHER_LIBRARIES))
def further(session: nox.Session, backend: str) -> None:
    """Run the node cases and real models on Dask arrays, MLX or ndonnx."""
    install(
        session, LIBRARIES["torch"], "-r", "benchmarks/requirements.txt", FURTHER_LIBRARIES[backend]
    )
    files = [
        "tests/kernels/test_node_cases.py::test_node_case",
        "tests/backends/test_further_libraries.py",
    ]
    session.run(
        "pytest", "-q", "--backend", backend, *files, *WORKERS, *session.posargs, env=VARIABLES
    )


@nox.session(allow_parallel=False)
def clients(session: nox.Session) -> None:
    """Run fastembed, optimum and onnx-asr with onnx_aa in onnxruntime's place."""
    install(session, LIBRARIES["torch"], "-r", "tests/requirements-clients.txt")
    session.run("pytest", "-q", "tests/api/test_clients.py", *session.posargs, env=VARIABLES)


@nox.session(requires=["environment"], allow_parallel=False)
def rivals(session: nox.Session) -> None:
    """Time onnx2torch, onnx2pytorch and jaxonnxruntime. On Linux, the wheels take several GB."""
    run_shared(session, "benchmarks.models")
    session.install("--no-compile", "-e", ".", "-r", "benchmarks/requirements-rivals.txt")
    session.run("python", "-m", "benchmarks.rivals", *session.posargs)


@nox.session(venv_backend="none", requires=["environment"], allow_parallel=False)
def full(session: nox.Session) -> None:
    """Run everything, with whole sweeps where CI takes a sample."""
    lint(session)
    docs(session)
    run_shared(session, "benchmarks.models")
    run_shared(session, "pytest", "-q", "--full", *WORKERS, *session.posargs)
    run_shared(session, "scripts.differential", "--count", "8")
