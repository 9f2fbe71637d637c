import pytest

from jobs import BACKENDS
from tests.harness.lockstep_process import LOCKSTEP_BINARY
from tests.harness.processes import UnavailableError

pytest.register_assert_rewrite("assertions")


@pytest.fixture(scope="session", autouse=True)
def require_lockstep_binary():
    assert LOCKSTEP_BINARY.exists(), (
        f"{LOCKSTEP_BINARY} is missing: build it, or set LOCKSTEP_BINARY"
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """Skips a test that needs a privilege or a program that this machine lacks."""
    report = (yield).get_result()
    if call.excinfo and call.excinfo.errisinstance(UnavailableError):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
