"""`nox` runs what CI runs. `nox -s full` runs every sweep whole, and `nox -l` lists the rest."""

import os

import nox

nox.options.sessions = ["lint", "tests", "libraries", "differential"]
nox.options.reuse_existing_virtualenvs = True

TEST_TOOLS = ["-r", "tests/requirements.txt"]
LIBRARIES = {
    "numpy": [],
    "torch": ["torch==2.13.0"],
    "jax": ["jax==0.10.2"],
    "strict": ["array-api-strict==2.6.1"],
}
EVERY_LIBRARY = [requirement for library in LIBRARIES.values() for requirement in library]
NEEDS_EVERY_LIBRARY = "libraries or models"


def install(session: nox.Session, libraries: list[str], *more: str) -> None:
    # First and alone, so that no other package picks the version of torch.
    if libraries:
        session.install(*libraries)
    session.install("-e", ".", *more)


def install_everything(session: nox.Session) -> None:
    install(session, EVERY_LIBRARY, *TEST_TOOLS, "-r", "tests/requirements-libraries.txt")
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    session.env.update(hub)
    session.run("python", "-m", "benchmarks.models", silent=True)


def pytest(session: nox.Session, *arguments: str) -> None:
    # One worker for each core, so threads within a worker would only get in each other's way.
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    session.run("pytest", "-q", *workers, *arguments, *session.posargs, env=one_thread)


def check_source(session: nox.Session) -> None:
    session.install("ruff==0.17.8", "mypy==2.5.0")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code and strict mypy on the source."""
    install(session, EVERY_LIBRARY, "pillow", "dask[distributed]")
    check_source(session)


@nox.session
@nox.parametrize("backend", list(LIBRARIES), ids=list(LIBRARIES))
def tests(session: nox.Session, backend: str) -> None:
    """Test one backend, in an environment that holds no other array library."""
    install(session, LIBRARIES[backend], *TEST_TOOLS)
    pytest(session, "--backend", backend, "-m", f"not ({NEEDS_EVERY_LIBRARY})")


@nox.session
def libraries(session: nox.Session) -> None:
    """With every library installed: export the real models, run them, and compare backends."""
    install_everything(session)
    pytest(session, "-m", NEEDS_EVERY_LIBRARY)


def search(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "scripts.differential", *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
def differential(session: nox.Session) -> None:
    """Search generated cases for disagreements among backends, onnxruntime and onnx.reference."""
    install(session, EVERY_LIBRARY, *TEST_TOOLS)
    search(session, *session.posargs)


@nox.session
def torch_2_4(session: nox.Session) -> None:
    """Test against the torch that torch-directml pins. On Linux, its wheels take several GB."""
    install(session, ["torch==2.4.1"], *TEST_TOOLS)
    pytest(session, "--backend", "torch", "-m", f"not ({NEEDS_EVERY_LIBRARY})")


@nox.session
def full(session: nox.Session) -> None:
    """Run everything, with whole sweeps where CI takes a sample."""
    install_everything(session)
    check_source(session)
    pytest(session, "--full")
    search(session, "--count", "8")
