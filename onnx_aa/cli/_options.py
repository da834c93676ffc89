"""Options that several subcommands share."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", default="numpy", help="numpy (the default), torch, jax, ...")
    parser.add_argument("--device", help='the device of that backend, such as "cuda"')
