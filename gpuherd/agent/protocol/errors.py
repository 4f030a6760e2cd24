"""The root exception for expected failures, on a node and on the caller's machine alike."""

from __future__ import annotations

import errno

from .advice import addressed, fab


class HerdError(Exception):
    """A failure that the user can act on: what went wrong and what to do about it, and a `code` for programs."""

    code = "failed"

    def __init__(self, cause: str, remedy: str = "", code: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.code = cause, remedy, code or self.code

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause

    def address(self, stack: str) -> None:
        """Aim the commands that it suggests at that stack."""
        self.cause, self.remedy = self.args = addressed(self.cause, stack), addressed(self.remedy, stack)


class ConfigError(HerdError):
    code = "config"


class WorkloadError(HerdError):
    code = "workload"


class SetupError(HerdError):
    code = "setup"


class GpuError(HerdError):
    code = "gpu"


class JobError(HerdError):
    code = "job"


class NodeError(HerdError):
    code = "node"


class StoreError(HerdError):
    code = "store"


class PulumiError(HerdError):
    code = "pulumi"


class VersionError(HerdError):
    code = "version"


class UsageError(HerdError):
    code = "usage"


DISK_FULL = HerdError("The disk is full.", f"Free space with: {fab('clean')}", "disk-full")


def explain(error: OSError | HerdError) -> HerdError:
    if isinstance(error, HerdError):
        return error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HerdError(DISK_FULL.cause, DISK_FULL.remedy, DISK_FULL.code)
    return HerdError(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", code="system")
