"""The program behind `make gpu-check`. These tests need no GPU."""

import math
import os
import subprocess
import sys

import pytest

from benchmarks.gpu.runner import ROOT, Part, run

ROW = "from benchmarks.gpu.report import measured; measured('speed', '3x', '2x', True)\n"


def gpu_check(*arguments):
    command = sys.executable, "-m", "benchmarks.gpu", *arguments
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("script", "seconds", "verdicts"),
    [
        (ROW, 60, ["met"]),
        (ROW + "raise SystemExit(3)", 60, ["met", "FAILED"]),
        (ROW + "print('========= ERROR SUMMARY: 2 errors')", 60, ["met", "FAILED"]),
        (ROW + "print('3 skipped in 0.1s')", 60, ["met", "FAILED"]),
        ("", 60, ["FAILED"]),
        ("import time; time.sleep(60)", 0.1, ["FAILED"]),
    ],
    ids=["sound", "crash", "sanitizer", "all-skipped", "silent", "hang"],
)
def test_a_part_that_goes_wrong_fails_and_keeps_its_rows(tmp_path, script, seconds, verdicts):
    rows = run(Part("part", (sys.executable, "-c", script), seconds), tmp_path, math.inf)
    assert [row.verdict for row in rows] == verdicts


def test_without_a_gpu_it_says_so_and_fails():
    done = gpu_check()
    assert done.returncode == 1
    assert "There is no GPU" in done.stderr


def test_a_rehearsal_prints_no_figure(tmp_path):
    done = gpu_check("--rehearse", "--logs", tmp_path, "copies")
    assert done.returncode == 0, done.stdout
    assert "rehearsed" in done.stdout
    assert "GB/s" not in done.stdout + (tmp_path / "copies.log").read_text()
