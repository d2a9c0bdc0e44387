"""A pytest hook that fails a test which is skipped in CI, where nothing should be missing."""

import os

import pytest

# What an ordinary user lacks. CI runs these tests as root too.
ALLOWED = ("needs root", "this host gives the daemon no") if os.geteuid() else ()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome, report.longrepr = "failed", f"CI may not skip this test: {reason}"
    return report
