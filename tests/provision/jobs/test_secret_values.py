"""However a credential is given, it is a secret or the job is refused."""

from dataclasses import replace
from pathlib import Path

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.jobs.secret_values import separated, with_secrets
from gpuherd.provision.workload.definition import Workload
from tests.agent.protocol.test_credentials import HF

PLAIN = Workload("w", Path(), "python train.py", vars={"MAX_TOKENS": "512", "MINE": ""}, args=("--token", "{MINE}"))


@pytest.fixture(autouse=True)
def exported(monkeypatch):
    monkeypatch.setenv("MINE", "made-up-value")


def test_named_secrets_and_credentials_leave_the_recorded_values():
    given = replace(PLAIN, vars={**PLAIN.vars, "HF_TOKEN": HF, "HEADER": "Bearer made-up-value"})
    recorded, secrets = separated(with_secrets(given, ["MINE"]))
    assert (recorded.vars, recorded.secrets) == ({"MAX_TOKENS": "512"}, ("MINE", "HF_TOKEN", "HEADER"))
    assert secrets == {"MINE": "made-up-value", "HF_TOKEN": HF, "HEADER": "Bearer made-up-value"}


@pytest.mark.parametrize(
    ("names", "changes", "complaint"),
    [
        (["UNSET_HERE"], {}, "export UNSET_HERE="),
        (["MINE=made-up-value"], {}, "is given a value too"),
        (["made-up-value"], {}, "takes the name"),
        ([HF], {}, "takes the name"),
        ([], {"run": f"HF_TOKEN={HF} python train.py"}, r"Write \$\{HF_TOKEN\} in its place"),
        (["MINE"], {"run": "login made-up-value"}, r"Write \$\{MINE\} in its place"),
        ([], {"args": ("--lr", "1", "--api-key", "made-up-1234")}, "An argument holds"),
        ([], {"args": (HF,)}, "An argument holds"),
        ([], {"vars": {"wandb.api_key": "made-up-1234"}}, "An argument holds"),
        ([], {"sweep": {"KEY": ["a", HF]}}, "a sweep's values are recorded"),
    ],
)
def test_what_would_be_recorded_is_refused_and_not_repeated(names, changes, complaint):
    with pytest.raises(HerdError, match=complaint) as raised:
        separated(with_secrets(replace(PLAIN, **changes), names))
    assert HF not in str(raised.value) and "made-up" not in str(raised.value)
