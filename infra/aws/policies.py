"""What a node and its stop schedule may do. Pure functions of the cluster's id."""

import json
from typing import Any

from gpuherd.agent.protocol import store_keys
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.bucket import bucket_name
from gpuherd.core.backends.aws.planning.plan import RentalPlan

# Session Manager's minimum. AWS's managed policy for it would also open every SSM parameter to the node.
_SESSION_MANAGER = [
    "ssm:UpdateInstanceInformation",
    "ssmmessages:CreateControlChannel",
    "ssmmessages:CreateDataChannel",
    "ssmmessages:OpenControlChannel",
    "ssmmessages:OpenDataChannel",
]


def _document(*statements: dict[str, Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in statements]})


def _arn(plan: RentalPlan, service: str, resource: str) -> str:
    return f"arn:{plan.identity.partition}:{service}:{plan.region}:{plan.identity.account_id}:{resource}"


def _empty_the_groups(plan: RentalPlan, cluster: str) -> dict[str, Any]:
    """A group's only scaling policy sets its size to 0. `SetDesiredCapacity` would also let a job set it to 1."""
    groups = _arn(plan, "autoscaling", f"autoScalingGroup:*:autoScalingGroupName/gpuherd-{cluster}-node*")
    return {"Action": "autoscaling:ExecutePolicy", "Resource": groups}


def node_trust() -> str:
    return _document({"Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})


def node_policy(plan: RentalPlan, cluster: str, schedule_group: str, scheduler_role: str) -> str:
    bucket = f"arn:{plan.identity.partition}:s3:::{bucket_name(plan.identity.account_id, plan.region)}"
    on_spot = [_empty_the_groups(plan, cluster), {"Action": "ec2:DescribeSpotPriceHistory", "Resource": "*"}]
    return _document(
        {
            "Action": "s3:ListBucket",
            "Resource": bucket,
            "Condition": {"StringLike": {"s3:prefix": f"{cluster}/*"}},
        },
        {"Action": "s3:GetObject", "Resource": f"{bucket}/{cluster}/*"},
        {
            "Action": ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"],
            "Resource": [f"{bucket}/{cluster}/{part}*" for part in (store_keys.NODES, store_keys.RESULTS)],
        },
        {
            "Action": [f"scheduler:{verb}Schedule" for verb in ("Create", "Get", "Update", "Delete")],
            "Resource": _arn(plan, "scheduler", f"schedule/{schedule_group}/*"),
        },
        {
            "Action": "iam:PassRole",
            "Resource": scheduler_role,
            "Condition": {"StringEquals": {"iam:PassedToService": "scheduler.amazonaws.com"}},
        },
        *(on_spot if plan.spec.spot else []),
        *([{"Action": _SESSION_MANAGER, "Resource": "*"}] if plan.spec.access == "ssm" else []),
    )


def scheduler_trust(plan: RentalPlan, schedule_group: str) -> str:
    source = {
        "aws:SourceAccount": plan.identity.account_id,
        "aws:SourceArn": _arn(plan, "scheduler", f"schedule-group/{schedule_group}"),
    }
    service = {"Service": "scheduler.amazonaws.com"}
    return _document({"Principal": service, "Action": "sts:AssumeRole", "Condition": {"StringEquals": source}})


def scheduler_policy(plan: RentalPlan, cluster: str) -> str:
    if plan.spec.spot:
        return _document(_empty_the_groups(plan, cluster))
    return _document(
        {
            "Action": ["ec2:StopInstances", "ec2:TerminateInstances"],
            "Resource": _arn(plan, "ec2", "instance/*"),
            "Condition": {"StringEquals": {f"aws:ResourceTag/{tags.CLUSTER}": cluster}},
        }
    )
