"""`pytest --budget SECONDS` starts tests until that time is spent, those of what changed first.

Tests that share their tracing form a *group*, which runs on one worker. Each group has a place between 0 and 1, which
moves with each commit. Touched groups run in the order of their place times their topic's delay, so a budget that is
too small for them all is shared among the topics and the test files. The others follow in the order of their place.
"""

import collections
import inspect
import itertools
import time
import zlib

import pytest

from tests.plugins import changes

GROUP_SIZE = 25  # bounds how long one worker may go on alone, and how coarsely the budget is shared
# The multiples of this, modulo 1, are evenly spread however many of them are taken in a row.
GOLDEN = (5**0.5 - 1) / 2


def pytest_addoption(parser):
    parser.addoption(
        "--budget", type=float, metavar="SECONDS", help="start no test after this time; what changed runs first"
    )


def pytest_configure(config):
    if config.getoption("budget") is not None:
        config.pluginmanager.register(Budget(config))


def subject(item):
    """The names of the ops whose record, sample of the op table or planned case the test is given."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    return next((getattr(params[key], "name", "") for key in ("record", "sample", "planned") if key in params), "")


def topics(project, item):
    """What a test is about: first the topic that it is listed under, and last its own file."""
    path = item.nodeid.partition("::")[0]
    own, families = project.topic(path), project.families_in(subject(item) or item.name)
    if own == "ops" and not subject(item) and hasattr(item, "function"):
        families |= project.families_in(inspect.getsource(item.function))
        families = families or project.families_in(item.path.read_text("utf-8"))
    # These two hold tests of every family.
    return [*([] if families and own in ("ops", "init") else [own]), *sorted(families), path]


def schedule(tests, delays, turn):
    """Group and order `tests`, which maps each to its topics and its subject. Gives (topic, touched, tests)."""
    alike = collections.defaultdict(list)
    for test, (about, name) in tests.items():
        delay, topic = min(((delays[topic], topic) for topic in about if topic in delays), default=(0, about[0]))
        path = about[-1]
        # The hash makes each file start at another op.
        alike[about[0] if topic == path else topic, path, _hash(path + name), delay].append(test)
    counts, groups = collections.Counter(), []
    for (topic, _, _, delay), members in sorted(alike.items()):
        for start in range(0, len(members), GROUP_SIZE):
            counts[topic] += 1
            place = (_hash(topic) + counts[topic] + turn) * GOLDEN % 1
            groups.append(((not delay, place * (delay or 1)), topic, bool(delay), members[start : start + GROUP_SIZE]))
    return [group[1:] for group in sorted(groups, key=lambda group: group[0])]


def _hash(text):
    return zlib.crc32(text.encode())


class Budget:
    """Under xdist the controller reads the clock and git, the workers order the tests, and the controller counts."""

    def __init__(self, config):
        self.config, self.plan, self.ran = config, {}, set()
        if hasattr(config, "workerinput"):
            self.deadline, self.changed, self.turn = config.workerinput["budget"]
            config.option.loadgroup = True
        else:
            self.deadline = time.time() + config.getoption("budget")
            self.changed, self.turn = changes.history(config.rootpath)
            if config.getoption("dist", "no") != "no":
                config.option.dist, config.option.loadscopereorder = "loadgroup", False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["budget"] = (self.deadline, self.changed, self.turn)

    @pytest.hookimpl(trylast=True)  # after -m and -k
    def pytest_collection_modifyitems(self, config, items):
        project = changes.Project(config.rootpath)
        tests = {item: (topics(project, item), subject(item)) for item in items}
        groups = schedule(tests, project.touched(self.changed), self.turn)
        items[:] = itertools.chain.from_iterable(members for _, _, members in groups)
        for number, (topic, touched, members) in enumerate(groups):
            for item in members:
                item.add_marker(pytest.mark.xdist_group(str(number)))
                self.plan[item.nodeid] = (touched, topic)
        getattr(config, "workeroutput", {})["plan"] = self.plan

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self):
        """A late test has no outcome at all: it is neither passed nor skipped."""
        return True if time.time() > self.deadline else None

    def pytest_runtest_logreport(self, report):
        self.ran.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.plan |= getattr(node, "workeroutput", {}).get("plan", {})

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self.ran and not self.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.write_line
        terminalreporter.section(f"a budget of {self.config.getoption('budget'):g} seconds")
        if not self.changed:
            write("budget: git shows no recent change, so all tests take turns")
        for touched, label in ((True, "touched"), (False, "untouched")):
            tests = {test: topic for test, (is_touched, topic) in self.plan.items() if is_touched == touched}
            total = collections.Counter(tests.values())
            left = collections.Counter(topic for test, topic in tests.items() if test not in self.ran)
            write(f"budget: {label}: {total.total() - left.total()} ran, {left.total()} left out", bold=True)
            if left:
                shares = ", ".join(f"{topic} {left[topic]} of {total[topic]}" for topic in sorted(left))
                write(f"budget:   left out: {shares}", yellow=touched)
