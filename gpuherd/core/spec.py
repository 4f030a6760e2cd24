"""A cluster as its owner asks for it: the stack's config, typed and checked."""

import ipaddress
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from gpuherd.agent.protocol.advice import pulumi, remove_config, set_config
from gpuherd.agent.protocol.budget import PLATFORMS
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.aws_catalog import IMAGE_FAMILIES, REGION_NAME, check_type_name, parse_gpu
from gpuherd.core.errors import suggest
from gpuherd.core.slurm_options import parse as parse_options
from gpuherd.core.units import parse_duration

# Each disk holds the image (up to 105 GB), the environment, the data and some checkpoints.
PRESETS: dict[str, dict[str, str]] = {
    "cuda-practice": {"instanceType": "g4dn.xlarge", "ami": "single-cuda", "diskGb": "160"},
    "course-nmt": {"instanceType": "g5.xlarge", "ami": "pytorch", "diskGb": "175"},
    "distributed-nmt": {"instanceType": "g4dn.12xlarge", "nodes": "2", "diskGb": "250"},
    "bert": {"instanceType": "g5.12xlarge", "diskGb": "300"},
    "rapids": {"instanceType": "g5.2xlarge", "diskGb": "200"},
}


def _is_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "none"


def _duration(value: object) -> float | None:
    return None if value is None or _is_none(value) else parse_duration(str(value))


def _dollars(value: object) -> object:
    if _is_none(value):
        return None
    return value.strip().removeprefix("$") if isinstance(value, str) else value


def _words(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.startswith('["'):  # As `pulumi config set --path` and YAML lists arrive.
        return json.loads(value)
    return () if _is_none(value) else tuple(value.replace(",", " ").split())


def _folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _pairs(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        return json.loads(value, parse_int=str, parse_float=str)
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ValueError("write KEY=VALUE pairs with commas between them, like course=nlp,team=3")
    return {key.strip(): text.strip() for key, _, text in pairs}


def _type_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(check_type_name(name.lower()) for name in names)


def _gpu(text: str | None) -> str | None:
    return None if text is None or _is_none(text) else "{}:{}".format(*parse_gpu(text))


def _regions(names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(REGION_NAME, name.lower()) for name in names):
        raise ValueError("write regions with commas between them, like us-west-2,eu-west-1")
    return tuple(dict.fromkeys(name.lower() for name in names))


def _policy_arn(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"arn:aws[a-z-]*:iam::(\d{12}|aws):policy/\S+", text):
        raise ValueError("write a policy's ARN, like arn:aws:iam::123456789012:policy/boundary")
    return text


def _hook(value: object) -> object:
    """The error is our own, since pydantic's would show the secret."""
    url = value.get_secret_value() if isinstance(value, SecretStr) else value
    if url is None or _is_none(url):
        return None
    with suppress(ValueError):
        if re.fullmatch(r"https?://[!-~]+", str(url)) and urlsplit(str(url)).hostname and urlsplit(str(url)).port != 0:
            return url
    raise ConfigError(
        "Config notify is not an https:// or http:// address.", f"Run: {pulumi('config', 'set', '--secret', 'notify')}"
    )


def _image_choice(value: str) -> str:
    if value not in IMAGE_FAMILIES and not re.fullmatch("ami-[0-9a-f]{8,17}", value):
        raise ConfigError(f"Config ami cannot be {value!r}.", f"{suggest(value, IMAGE_FAMILIES)} An AMI id works too.")
    return value


def _networks(sources: tuple[str, ...]) -> tuple[str, ...]:
    try:
        # Strict, so that a slip like 203.0.113.7/0 does not quietly mean everyone.
        return tuple(dict.fromkeys(str(ipaddress.IPv4Network(source)) for source in sources))
    except ValueError:
        raise ValueError("write IPv4 addresses or ranges, like 203.0.113.7 or 203.0.113.0/24") from None


def _aws_tags(tags: dict[str, str]) -> dict[str, str]:
    """Check tags against IAM's rules, which are the strictest among the services that get the tags."""
    if len(tags) > 40:
        raise ValueError("at most 40 tags fit beside gpuherd's own")
    if len({key.lower() for key in tags}) < len(tags):
        raise ValueError("two keys differ only in case, which IAM refuses")
    for key, value in tags.items():
        if key.lower() == "name" or key.lower().startswith(("aws:", "gpuherd:")):
            raise ValueError(f"the key {key} is reserved")
        if not (re.fullmatch(r"[\w .:/=+@-]{1,128}", key) and re.fullmatch(r"[\w .:/=+@-]{0,256}", value)):
            raise ValueError("AWS takes letters, digits, spaces and _.:/=+@-, up to 128 in a key and 256 in a value")
    return tags


Seconds = Annotated[float | None, BeforeValidator(_duration)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
_FOLD = BeforeValidator(_folded)


class ClusterSpec(BaseModel):
    """A cluster's config, checked.

    Fields are the config keys in snake case. Durations are given with a unit and held as seconds.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        populate_by_name=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    backend: Annotated[Literal["aws", "local", "ssh", "slurm"], _FOLD] = "aws"
    preset: str | None = None
    instance_type: Annotated[str, _FOLD, AfterValidator(check_type_name)] = "g4dn.xlarge"
    nodes: int = Field(default=1, ge=1, le=256)
    region: Annotated[str | None, _FOLD] = None
    fallback_types: Annotated[Words, AfterValidator(_type_names)] = ()
    ami: Annotated[str, _FOLD, AfterValidator(_image_choice)] = "base"
    disk_gb: int | None = Field(default=None, ge=8, le=16384)
    zone: Annotated[str | None, _FOLD] = None
    spot: bool = False
    efa: bool = False
    access: Annotated[Literal["ssh", "ssm"], _FOLD] = "ssh"
    allow_from: Annotated[Words, AfterValidator(_networks)] = ()
    subnet_id: str | None = None
    tags: Annotated[dict[str, str], BeforeValidator(_pairs), AfterValidator(_aws_tags)] = Field(default_factory=dict)
    budget: Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_dollars)] = 20.0
    idle_timeout: Seconds = None
    delete_after: Seconds = None
    keep_results: Seconds = 90 * 86400.0
    hosts: Words = ()
    work_dir: str = "~/.gpuherd"
    hourly_usd: Annotated[Annotated[float, Field(ge=0)] | None, BeforeValidator(_dollars)] = None
    gpu: Annotated[str | None, AfterValidator(_gpu)] = None
    """`NAME:COUNT`. Where it is set, `instance_type` means nothing."""
    fallback_regions: Annotated[Words, AfterValidator(_regions)] = ()
    permissions_boundary: Annotated[str | None, AfterValidator(_policy_arn)] = None
    notify: Annotated[SecretStr | None, BeforeValidator(_hook)] = None
    slurm_options: Annotated[dict[str, str], BeforeValidator(parse_options)] = Field(default_factory=dict)

    @property
    def asked(self) -> str:
        """The GPU or the instance type, whichever was asked for."""
        return self.gpu or self.instance_type

    @property
    def keeps_stopped_nodes(self) -> bool:
        """Whether `deleteAfter` is set to none. Left unset, it terminates a stopped node before the cap."""
        return self.delete_after is None and "delete_after" in self.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add the preset's keys and the defaults.

        Explicit keys win over the preset's, and those over the defaults that depend on the backend.
        """
        explicit = {to_camel(key) if key in cls.model_fields else key: value for key, value in given.items()}
        preset = str(_folded(explicit.get("preset") or ""))
        if preset and preset not in PRESETS:
            raise ConfigError(f"There is no preset {preset!r}.", suggest(preset, PRESETS))
        values = {**PRESETS.get(preset, {}), **explicit}
        platform = PLATFORMS.get(str(_folded(values.get("backend", cls.model_fields["backend"].default))))
        if platform and platform.rented:
            values.setdefault("idleTimeout", "30m")
        if explicit.get("gpu") and not _is_none(explicit["gpu"]) and "instanceType" in explicit:
            raise ConfigError(
                "Config gpu and instanceType cannot both be set.", f"Run: {remove_config('instanceType')}"
            )
        return values

    @model_validator(mode="after")
    def _free_to_move(self) -> Self:
        bound = {"zone": self.zone, "subnetId": self.subnet_id, "ami": self.ami not in IMAGE_FAMILIES}
        for key in filter(bound.get, bound if self.fallback_regions else ()):
            raise ConfigError(
                f"Config {key} holds in one region only, so it cannot go with fallbackRegions.",
                f"Run: {remove_config(key)}. Or: {remove_config('fallbackRegions')}",
            )
        return self

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """Read stack config, keys without their namespace. An empty value is an unset key."""
        keys = {to_camel(name): field for name, field in cls.model_fields.items()}
        given = {key: value.strip() if isinstance(value, str) else value for key, value in config.items()}
        for key in sorted(given.keys() - keys.keys()):
            raise ConfigError(
                f"Unknown config key {key!r}.",
                f"{suggest(key, keys)} Remove it with: {remove_config(key)}",
            )
        try:
            return cls.model_validate({key: value for key, value in given.items() if value != ""})
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            key = str(problem["loc"][0])
            hint = ""
            if problem["type"] == "literal_error":
                hint = suggest(str(problem["input"]), get_args(keys[key].annotation)) + " "
            raise ConfigError(
                f"Config {key} cannot be {given.get(key)!r}: {plain_message(problem)}.",
                f"{hint}Change it with: {set_config(key, 'VALUE')}",
            ) from None


def plain_message(problem: ErrorDetails) -> str:
    """pydantic's complaint without its jargon."""
    message = problem["msg"].removeprefix("Value error, ").partition(", unable to")[0]
    return message.replace("Input should", "it should")
