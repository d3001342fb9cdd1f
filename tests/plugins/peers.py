"""Names each test that was skipped because another library did not import."""

import re

NO_IMPORT = re.compile(r"could not import|No module named|not installed")


def pytest_terminal_summary(terminalreporter):
    reasons = {report.nodeid: report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])}
    missing = {test: reason for test, reason in reasons.items() if NO_IMPORT.search(reason)}
    if missing:
        terminalreporter.section("skipped because a peer does not import", red=True)
    for test, reason in sorted(missing.items()):
        terminalreporter.write_line(f"PEER MISSING: {test}: {reason.removeprefix('Skipped: ').splitlines()[0]}")
