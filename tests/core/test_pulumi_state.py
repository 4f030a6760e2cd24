"""The user's Pulumi login, wherever and however the CLI keeps it."""

from gpuherd.core import installing, pulumi_state
from gpuherd.core.pulumi_state import current_login


def test_credentials_that_are_elsewhere_or_encrypted_count_as_a_login(tmp_path, monkeypatch):
    for name in ("PULUMI_BACKEND_URL", "PULUMI_ACCESS_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PULUMI_CREDENTIALS_PATH", str(tmp_path))
    assert not installing._logged_in()
    (tmp_path / "credentials.json").write_text('{"current": "s3://team"}')
    assert current_login() == "s3://team"

    # The CLI at hand is from before encryption, so a script answers for a newer one.
    monkeypatch.setattr(pulumi_state, "find_program", lambda name: str(tmp_path / name))
    (tmp_path / "credentials.json").write_text('{"$pulumiSecureStore": 1}')
    assert (installing._logged_in(), current_login()) == (True, "")
    (tmp_path / "pulumi").write_text("""#!/bin/sh\necho '{"url": "https://app.pulumi.com/me"}'""")
    (tmp_path / "pulumi").chmod(0o755)
    assert current_login() == "https://api.pulumi.com"
