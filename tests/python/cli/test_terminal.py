"""Text from files, models and the hub reaches the terminal as text."""

import logging
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from rich.text import Text

import spmul
from spmul.cli import _inspect, _terminal

RAW = "a\x1b]0;title\x07\x9b2J\x1b[2Jb"
SHOWN = r"a\x1b]0;title\x07\x9b2J\x1b[2Jb"


def in_a_table(text):
    made = _terminal.table("name")
    made.add_row(text)
    _terminal.results.print(made)


@pytest.mark.parametrize(
    "write",
    [
        print,
        lambda text: print(text, file=sys.stderr),
        lambda text: logging.StreamHandler().emit(logging.makeLogRecord({"msg": text})),
        lambda text: _terminal.results.print(Text(text, "bold")),
        _terminal.note,
        in_a_table,
    ],
    ids=["stdout", "stderr", "log", "styled", "note", "table"],
)
def test_every_way_to_print_spells_out_controls_and_keeps_brackets(command, monkeypatch, write):
    monkeypatch.setattr(_inspect, "_inspect_matrix", lambda *_, **__: write("\x1b[2J\x9b\udc9b[/red]:smile: é"))
    status, out, err = command("inspect", "m.mtx")
    assert status == 0 and r"\x1b[2J\x9b\udc9b[/red]:smile: é" in out + err


def test_a_carriage_return_cannot_overwrite_a_result(command, monkeypatch):
    monkeypatch.setattr(_inspect, "_inspect_matrix", lambda *_, **__: print("\rone\r\n\ttwo\rthree"))
    assert command("inspect", "m.mtx")[1] == "\\rone\r\n\ttwo\\rthree\n"


def test_names_in_results_and_errors(command, tmp_path):
    spmul.save(tmp_path / "w.safetensors", {RAW: np.ones((4, 4), np.float32)})
    np.savez(tmp_path / "m.npz", **{RAW: [1], "other": [1]})
    assert SHOWN in command("inspect", tmp_path / "w.safetensors")[1]
    assert SHOWN in command("inspect", tmp_path / "m.npz")[2]
    status, _, err = command("inspect", "m.mtx", RAW)
    assert status == 2 and "\x1b]0" not in err and "\x9b" not in err


def test_a_terminal_gets_our_colours_and_no_one_elses(tmp_path):
    np.savez(tmp_path / "m.npz", **{RAW: [1], "other": [1]})
    screen, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    for debug in ("0", "1"):
        arguments = [sys.executable, "-m", "spmul", "inspect", tmp_path / "m.npz"]
        subprocess.run(arguments, stderr=terminal, env=environment | {"SPMUL_DEBUG": debug}, timeout=120)
    os.close(terminal)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert shown.startswith("\x1b[31merror: ") and "Traceback" in shown
    assert shown.count(SHOWN) >= 2 and "\x1b]" not in shown and "\x1b[2J" not in shown
