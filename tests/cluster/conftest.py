import contextlib
import itertools

import pytest

from tests.harness.cluster import (
    OPERATOR_NAMESPACE,
    Namespace,
    install_operator,
    kubectl,
)
from tests.harness.processes import HarnessError

_namespace_indices = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def operator_namespace(tmp_path_factory):
    return install_operator(tmp_path_factory.mktemp("home"))


@pytest.fixture
def namespace(tmp_path):
    """A new namespace, whose jobs are deleted after the test."""
    test_namespace = Namespace(f"team-{next(_namespace_indices)}", tmp_path)
    test_namespace.wait_for_service()
    yield test_namespace
    with contextlib.suppress(HarnessError):  # The operator pod may be restarting.
        print(kubectl("logs", "-n", OPERATOR_NAMESPACE, "deployment/lockstep", "--tail=60"))
    test_namespace.kubectl("delete", "trainingjobs", "--all")
