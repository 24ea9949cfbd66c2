"""Damaged files either load correctly or get our own error."""

import pytest

from tests.support.processes import python


@pytest.mark.parametrize("files", [750, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_files_never_crash_hang_or_change_numbers(files, tmp_path):
    printed = python("-m", "tests.support.fuzz", files, tmp_path).stdout
    assert f"{files} files" in printed
