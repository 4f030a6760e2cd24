"""Turns a Pulumi stack's resources into OpenTofu's JSON, to try them on the provider that pulumi-aws wraps."""

import json
import re
import subprocess

from gpuherd.core.installing import fetch
from tests.rig import REPO

PREFIX = REPO / "build" / "tofu"
_TYPES = {
    "aws:s3/bucketObjectv2:BucketObjectv2": "aws_s3_object",
}
_RENAMED = {
    "aws_autoscaling_group": {"tags": "tag", "vpcZoneIdentifiers": "vpc_zone_identifier", "overrides": "override"},
}
"""Pulumi gives a list a plural name."""


def install():
    if not (PREFIX / "bin" / "tofu").exists():
        fetch(("opentofu", "terraform-provider-aws >=6,<7"), PREFIX)


def snake(name):
    return re.sub("(?<=.)([A-Z])", r"_\1", name).lower()


def address(resource):
    module, kind = re.fullmatch(r"aws:(\w+)/\w+:(\w+)", resource["type"]).groups()
    name = _TYPES.get(resource["type"]) or f"aws_{'' if module == 'ec2' else module + '_'}{snake(kind)}"
    return name, re.sub(r"\W", "_", resource["urn"].rpartition("::")[2])


def translate(resources):
    """Where an input holds the id of a resource that it depends on, it becomes a reference."""
    by_urn = {each["urn"]: each for each in resources if each["type"].startswith("aws:")}

    def convert(value, references, names=None, rename=True):
        if isinstance(value, dict) and "plaintext" in value:  # A secret.
            return convert(json.loads(value["plaintext"]), references)
        if isinstance(value, dict):
            converted = {}
            for key, item in value.items():
                is_tag_map = key.lower().endswith("tags") and isinstance(item, dict)
                name = (names or {}).get(key) or snake(key) if rename else key
                if not key.startswith("__"):
                    converted[name] = convert(item, references, names, not is_tag_map)
            return converted
        if isinstance(value, list):
            return [convert(item, references, names) for item in value]
        if isinstance(value, str):
            return references.get(value) or re.sub(r"([$%])\{", r"\1\1{", value)
        return value

    blocks = {}
    for resource in by_urn.values():
        needs = {
            ".".join(address(by_urn[urn])): by_urn[urn] for urn in resource.get("dependencies", []) if urn in by_urn
        }
        references = {
            each["id"]: f"${{{name}.id}}"
            for name, each in needs.items()
            if re.fullmatch(r"[a-z]+-[0-9a-f]+", each["id"])
        }
        kind, name = address(resource)
        inputs = convert(resource["inputs"], references, _RENAMED.get(kind))
        blocks.setdefault(kind, {})[name] = inputs | {"depends_on": sorted(needs)}
    settings = next(each["inputs"] for each in resources if each["type"] == "pulumi:providers:aws")
    # `version` is the plugin's, for the engine.
    plain = {key: json.loads(value) if str(value)[0] in "[{" else value for key, value in settings.items()}
    provider = convert({key: value for key, value in plain.items() if key != "version"}, {})
    if "ignoreTags" in plain:
        provider["ignore_tags"] = convert(plain["ignoreTags"], {})
    return {
        "terraform": {"required_providers": {"aws": {"source": "registry.terraform.io/hashicorp/aws"}}},
        "provider": {"aws": provider},
        "resource": blocks,
    }


class Tofu:
    def __init__(self, folder, env):
        folder.mkdir()
        # As an override it needs no `init`, and its gigabyte is not hashed again by every command.
        plugin = next(PREFIX.glob("plugins/**/terraform-provider-aws*")).parent
        overrides = f'dev_overrides {{\n"registry.terraform.io/hashicorp/aws" = "{plugin}"\n}}'
        (folder / "tofurc").write_text(f"provider_installation {{\n{overrides}\n}}\n")
        self.folder, self.env = folder, env | {"TF_CLI_CONFIG_FILE": str(folder / "tofurc")}

    def load(self, resources):
        (self.folder / "main.tf.json").write_text(json.dumps(translate(resources), indent=1))

    def run(self, verb, *words, status=0):
        command = [PREFIX / "bin" / "tofu", verb, "-no-color", *words]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def planned(self):
        """Address -> the actions that an apply would take, and the attributes that differ."""
        self.run("plan", "-out=plan")
        changes = json.loads(self.run("show", "-json", "plan"))["resource_changes"]
        return {
            each["address"]: (
                change["actions"],
                {key for key, value in (change["after"] or {}).items() if (change["before"] or {}).get(key) != value},
            )
            for each in changes
            if (change := each["change"])["actions"] != ["no-op"]
        }
