"""The stack's `aws:` config. Pulumi gives it only to its default provider, and a cluster has a provider of its own."""

from typing import Any

import pulumi
import pulumi_aws as aws

from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.spec import ClusterSpec

_OTHER_CREDENTIALS = ("accessKey", "assumeRoles", "assumeRoleWithWebIdentity", "endpoints")
_EXAMPLES = {
    "allowedAccountIds": '["123456789012"]',
    "forbiddenAccountIds": '["123456789012"]',
    "defaultTags": '{"tags": {"course": "nlp"}}',
    "ignoreTags": '{"keys": ["scanned"], "keyPrefixes": ["it:"]}',
}


class ProviderConfig:
    def __init__(self) -> None:
        self._config = pulumi.Config("aws")
        for key in filter(self._config.get, _OTHER_CREDENTIALS):
            raise ConfigError(
                f"gpuherd cannot use aws:{key}, since fab must reach the same account as Pulumi.",
                f"Put it in an AWS profile and set aws:profile. Then run: {remove_config(f'aws:{key}')}",
            )
        self.region, self.profile = self._config.get("region"), self._config.get("profile")
        ignored = self._object("ignoreTags", dict, "keys", "keyPrefixes")
        self.ignore_tags = (
            aws.ProviderIgnoreTagsArgs(keys=ignored.get("keys"), key_prefixes=ignored.get("keyPrefixes"))
            if ignored
            else None
        )

    def _object(self, key: str, kind: type, *fields: str) -> Any:
        try:
            value = self._config.get_object(key, kind())
        except pulumi.ConfigTypeError:
            value = None
        if not isinstance(value, kind) or (isinstance(value, dict) and value.keys() - fields):
            raise ConfigError(
                f"Config aws:{key} cannot be {self._config.get(key)!r}.",
                f"Write it like this: {set_config(f'aws:{key}', _EXAMPLES[key])}",
            )
        return value

    def check_account(self, account_id: str) -> None:
        # `pulumi config set --path` makes a number of an id.
        allowed, forbidden = (
            [str(each).zfill(12) for each in self._object(key, list)]
            for key in ("allowedAccountIds", "forbiddenAccountIds")
        )
        if account_id in forbidden or (allowed and account_id not in allowed):
            key = "forbiddenAccountIds" if account_id in forbidden else "allowedAccountIds"
            raise ConfigError(
                f"These credentials are for account {account_id}, which aws:{key} rules out.",
                "Set AWS_PROFILE or aws:profile to a profile of the right account.",
            )

    def with_default_tags(self, spec: ClusterSpec) -> ClusterSpec:
        """As part of `tags`, which win. The provider would put them on S3 objects too, which take only ten."""
        defaults = self._object("defaultTags", dict, "tags").get("tags") or {}
        taken = {"name", *(key.lower() for key in spec.tags)}
        if not isinstance(defaults, dict):
            raise ConfigError(f"Config aws:defaultTags needs this form: {_EXAMPLES['defaultTags']}")
        added = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in defaults.items()
            if key.lower() not in taken
        }
        try:
            return spec.model_copy(update={"tags": ClusterSpec.from_config({"tags": added | spec.tags}).tags})
        except ConfigError as error:
            raise ConfigError(f"With aws:defaultTags added: {error.cause}", "Change aws:defaultTags.") from None
