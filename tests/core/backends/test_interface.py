"""Every backend is whole, and one that is not cannot be used."""

from typing import get_args

import pytest

from gpuherd.agent.protocol.budget import PLATFORMS, Platform
from gpuherd.core.backends.interface import Backend, all_backends, backend_named
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec


def test_each_backend_in_the_config_has_a_platform_and_a_whole_class():
    names = get_args(ClusterSpec.model_fields["backend"].annotation)
    assert set(names) == PLATFORMS.keys() and set(map(backend_named, names)) == set(all_backends())
    assert [kind.__abstractmethods__ for kind in all_backends()] == [frozenset()] * len(names)


def test_a_new_backend_has_to_decide_on_its_preflight_audit_and_platform():
    assert {"preflight", "rented_in", "survey"} <= Backend.__abstractmethods__
    assert Platform._field_defaults == {}


@pytest.mark.parametrize("name", PLATFORMS)
def test_rented_nodes_stop_when_idle_whatever_their_backend(name, monkeypatch):
    for rented, idle_timeout in ((True, 1800), (False, None)):
        monkeypatch.setitem(PLATFORMS, name, PLATFORMS[name]._replace(rented=rented))
        limits = limits_for(ClusterSpec.from_config({"backend": name}), nodes=1, hourly_usd=1)
        assert (limits.idle_timeout, limits.delete_at_cap) == (idle_timeout, rented)


@pytest.mark.parametrize(("hosts", "statuses"), [("me@lab:22", []), ("", ["fail"]), ("lab:99999", ["fail"])])
def test_the_preflight_of_own_hosts_reads_their_names(hosts, statuses):
    spec = ClusterSpec.from_config({"backend": "ssh", "hosts": hosts})
    assert [check.status for check in backend_named("ssh").preflight(None, spec, None)] == statuses
