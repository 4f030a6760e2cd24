import boto3
import pytest
from botocore.stub import Stubber

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.system.download import download
from gpuherd.provision.progress import Sink
from gpuherd.provision.workload import inputs
from tests.rehearsal.policy import ADMINISTRATOR


def test_an_input_is_signed_by_the_stack_s_profile_and_its_expiry_is_foretold_and_named(cloud, tmp_path, monkeypatch):
    keys = "aws_access_key_id = lab\naws_secret_access_key = s\naws_session_token = t"
    (tmp_path / "config").write_text(f"[profile lab]\nregion = us-east-1\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    cloud.arrange(users={"lab": {"policies": [ADMINISTRATOR], "seconds": 3600}})
    cloud.client("s3").create_bucket(Bucket="corpora")
    cloud.client("s3").put_object(Bucket="corpora", Key="rows", Body=b"1")
    sink, warnings = Sink(), []
    sink.warn = warnings.append

    address = inputs.resolve("DATA", "s3://corpora/rows", tmp_path, sink, lambda: "lab").addresses["rows"]
    assert "only while your AWS login lasts" in warnings[0]
    download(address, tmp_path / "rows", "Input DATA")
    assert (tmp_path / "rows").read_bytes() == b"1"
    cloud.advance(3600)
    with pytest.raises(HerdError, match=r"(?s)Input DATA: The download address has expired.*fab resume"):
        download(address, tmp_path / "again", "Input DATA")


def test_an_input_is_signed_for_the_host_of_its_bucket_s_region(tmp_path, monkeypatch):
    """moto has one host for all regions, so the listing is stubbed. Signing makes no request."""
    session = boto3.Session("key", "secret", region_name="us-east-1")
    headers = {"HTTPHeaders": {"x-amz-bucket-region": "eu-south-1"}}
    make_client = session.client

    def stubbed(*words, **options):
        stubber = Stubber(client := make_client(*words, **options))
        stubber.add_response(
            "list_objects_v2", {"Contents": [{"Key": "rows", "ETag": "1"}], "ResponseMetadata": headers}
        )
        stubber.activate()
        return client

    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    monkeypatch.setattr(session, "client", stubbed)
    monkeypatch.setattr(boto3, "Session", lambda **_: session)
    address = inputs.resolve("DATA", "s3://corpora/rows", tmp_path, Sink(), lambda: None).addresses["rows"]
    assert address.startswith("https://s3.eu-south-1.amazonaws.com/corpora/rows?")
