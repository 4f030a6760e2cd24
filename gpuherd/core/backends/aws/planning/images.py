"""Machine images: the current Deep Learning AMI of a family, or one named by its id."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gpuherd.agent.protocol.advice import set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.aws_catalog import IMAGE_FAMILIES
from gpuherd.core.backends.aws.account import Account, AwsError, filters

_LARGEST_SNAPSHOT_GB = 105
"""Of any Deep Learning AMI seen; assumed where an image may not be described."""
_LOGINS = {
    "ubuntu": "ubuntu",
    "amazon linux": "ec2-user",
    "al2023": "ec2-user",
    "amzn": "ec2-user",
    "debian": "admin",
}


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    minimum_gb: int
    login: str
    architecture: str | None = None
    """None where the image could not be described, and the rest is assumed."""
    root_device: str = "/dev/sda1"


def login_for(description: str) -> str:
    """An image's login name. A wrong guess is harmless: the user data gives the image's default account this name."""
    return next((login for word, login in _LOGINS.items() if word in description.lower()), "ubuntu")


def describe_image(account: Account, image_id: str) -> Image | None:
    try:
        found = account.call("ec2", "describe_images", ImageIds=[image_id])["Images"]
    except AwsError as error:
        if error.code.startswith("InvalidAMIID"):
            return None
        if error.code == "UnauthorizedOperation":
            return Image(image_id, image_id, _LARGEST_SNAPSHOT_GB, "ubuntu")
        raise
    return _image(found[0]) if found else None


def find_image(account: Account, choice: str, architecture: str) -> Image:
    """The image that the `ami` key stands for today."""
    found = _newest(account, choice, architecture) if choice in IMAGE_FAMILIES else describe_image(account, choice)
    if found is None:
        remedy = f"An AMI id holds in one region only. For the default image: {set_config('ami', 'base')}"
        if choice in IMAGE_FAMILIES:
            remedy = f"Choose another region or instanceType, or set ami to the id of an {architecture} image."
        raise ConfigError(f"{account.region} has no {architecture} image {choice!r}.", remedy)
    if found.architecture not in (None, architecture):
        raise ConfigError(
            f"{found.id} is for {found.architecture}, and the instance type is {architecture}.",
            "Change ami or instanceType.",
        )
    return found


def _newest(account: Account, choice: str, architecture: str) -> Image | None:
    slug, name = IMAGE_FAMILIES[choice]
    with suppress(AwsError):  # Shared accounts often withhold SSM, and the images can be found by name too.
        path = f"/aws/service/deeplearning/ami/{architecture}/{slug}/latest/ami-id"
        if found := describe_image(account, account.call("ssm", "get_parameter", Name=path)["Parameter"]["Value"]):
            return replace(found, login=login_for(name))
    if architecture == "arm64":
        name = name.replace("Deep Learning", "Deep Learning ARM64")
    wanted = filters({"name": f"{name} *", "architecture": architecture, "state": "available"})
    named = account.pages("ec2", "describe_images", "Images", Owners=["amazon"], Filters=wanted)
    return _image(max(named, key=lambda entry: entry["CreationDate"])) if named else None


def _image(entry: dict[str, Any]) -> Image:
    disks = {disk["DeviceName"]: disk.get("Ebs", {}) for disk in entry["BlockDeviceMappings"]}
    return Image(
        id=entry["ImageId"],
        name=entry.get("Name", entry["ImageId"]),
        minimum_gb=disks.get(entry["RootDeviceName"], {}).get("VolumeSize", _LARGEST_SNAPSHOT_GB),
        login=login_for(f"{entry.get('Name')} {entry.get('Description')}"),
        architecture=entry["Architecture"],
        root_device=entry["RootDeviceName"],
    )
