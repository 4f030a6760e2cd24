"""moto on loopback, behind a front that is as strict as AWS, adds the services that moto lacks and lists the calls."""

import gc
import html
import io
import json
import logging
import os
import re
import sys
import threading
import time
from datetime import datetime

os.environ |= {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false", "AWS_EC2_METADATA_DISABLED": "true"}

from moto.ec2 import ec2_backends
from moto.moto_api._internal.models import moto_api_backend
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from tests.rehearsal import ec2_gaps, identities, lifetimes, supply
from tests.rehearsal.cloud import ACCOUNT_ID
from tests.rehearsal.identities import NODE
from tests.rehearsal.permissions import Call
from tests.rehearsal.world import WORLD

_STALE_SECONDS = 5
_THROTTLES = {
    "ec2": ("RequestLimitExceeded", 503),
    "s3": ("SlowDown", 503),
    **dict.fromkeys(("autoscaling", "iam"), ("Throttling", 400)),
}
_BUCKET_WRITE = re.compile("s3:Put(Bucket.*|.*Configuration)")


def reply(payload):
    return Response(json.dumps(payload), content_type="application/x-amz-json-1.1")


def refuse(service, code, message, status=400):
    error = f"<Error><Code>{code}</Code><Message>{html.escape(message)}</Message></Error>"
    bodies = {
        "ec2": f"<Response><Errors>{error}</Errors><RequestID>0</RequestID></Response>",
        "s3": error,
        **dict.fromkeys(("autoscaling", "iam", "sts"), f"<ErrorResponse>{error}</ErrorResponse>"),
    }
    body = bodies.get(service, json.dumps({"__type": code, "message": message}))
    return Response(body, status, {"X-Amzn-Errortype": code})


class Front:
    def __init__(self, enforcing):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.lock = threading.Lock()  # moto is not safe for threads.
        self.iam, self.calls, self.readings = identities.Iam(enforcing), [], {}

    def __call__(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        with self.lock:
            lifetimes.catch_up()
            own = self.control(request, body) if request.path.startswith("/_rehearsal/") else self.aws(request, body)
            return (own or self.moto)(environ, start_response)

    def control(self, request, body):
        topic, _, rest = request.path.removeprefix("/_rehearsal/").partition("/")
        if topic == "address":
            return Response(WORLD.settings["address"] + "\n")
        if topic == "imds":
            return self.metadata(request, *rest.split("/latest/"))
        given = json.loads(body)
        if topic == "settings":
            WORLD.arrange(given)
            for key in WORLD.settings["users"]:
                identities.user(key)  # Its session begins now.
        elif topic == "advance":
            lifetimes.advance(given, ACCOUNT_ID, self.iam.role_may)
        elif topic == "notice":
            WORLD.notices[given["instance"]] = given["notice"]
        elif topic in ("reclaim", "power_off"):
            getattr(lifetimes, topic)(ec2_backends[ACCOUNT_ID][given["region"]], given["instance"])
        elif topic == "refusals":
            refusals, self.iam.refusals = self.iam.refusals, []
            return reply(refusals)
        elif topic == "reset":
            for part in (moto_api_backend, WORLD, lifetimes):
                part.reset()
            self.calls, self.readings, self.iam.refusals = [], {}, []
        return reply(self.calls)

    def metadata(self, request, instance_id, path):
        if path == "api/token" and request.method == "PUT":
            return Response("token")
        if request.headers.get("X-aws-ec2-metadata-token") != "token":
            return Response(status=401)
        role = {"AccessKeyId": NODE.access_key, "SecretAccessKey": NODE.secret_key, "Token": instance_id}
        items = {
            "instance-id": instance_id,
            "iam/security-credentials/": "node",
            "iam/security-credentials/node": json.dumps(role),
            "spot/instance-action": WORLD.notices.get(instance_id),
        }
        for backend in ec2_backends[ACCOUNT_ID].values():
            if instance := backend.get_instance_by_id(instance_id):
                items["instance-type"], items["local-ipv4"] = instance.instance_type, instance.private_ip_address
                items["placement/availability-zone"] = instance.placement.zone
        items |= WORLD.settings["metadata"]
        item = items.get(path.removeprefix("meta-data/"))
        return Response(item, 404 if item is None else 200)

    def aws(self, request, body):
        """Our own answer, or None to let moto give it."""
        proof = request.headers.get("Authorization") or f"Credential={request.args.get('X-Amz-Credential')}"
        if not (signed := re.search(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)/", proof)):
            return None
        key, region, service = signed.groups()
        user = identities.user(key)
        call = Call(request, body, key, region, service, user["account"] if user else ACCOUNT_ID)
        request.environ["HTTP_X_MOTO_ACCOUNT_ID"] = call.account
        self.calls.append((key, call.action))
        if region not in WORLD.settings["regions"]:
            WORLD.settings["regions"].append(region)
        return self.turn_away(call, user) or (user and self.fault(call)) or self.answer(call, user)

    def turn_away(self, call, user):
        service, query = call.service, call.request.args
        if call.key == NODE.access_key and not identities.signature_holds(call):
            return refuse(service, "SignatureDoesNotMatch", "The signature is wrong.", 403)
        if user and WORLD.since(user["since"]) > user["seconds"]:
            return refuse(service, "RequestExpired" if service == "ec2" else "ExpiredToken", "The token has expired.")
        if "X-Amz-Expires" in query:
            signed = datetime.fromisoformat(query["X-Amz-Date"]).timestamp()
            if WORLD.since(signed) > int(query["X-Amz-Expires"]):
                return refuse(service, "AccessDenied", "Request has expired", 403)
        if why := self.iam.refusal(call):
            codes = {
                "ec2": "UnauthorizedOperation",
                "s3": "AccessDenied",
                "iam": "AccessDenied",
                "autoscaling": "AccessDenied",
            }
            return refuse(service, codes.get(service, "AccessDeniedException"), why, 403)
        return None

    def fault(self, call):
        """What goes wrong now and then, however good the request."""
        same = (call.key, call.region, call.request.full_path, call.body)
        if planted := WORLD.settings["errors"].get(call.action):
            return refuse(call.service, planted.pop(0), "The rehearsal was told to say so.")
        if call.service in _THROTTLES and WORLD.strikes("throttled", call.action, same):
            code, status = _THROTTLES[call.service]
            return refuse(call.service, code, "Rate exceeded.", status)
        if _BUCKET_WRITE.fullmatch(call.action) and WORLD.strikes("conflicts", call.action, same):
            return refuse("s3", "OperationAborted", "A conflicting conditional operation is in progress.", 409)
        if WORLD.settings["paged"]:
            if call.name == "DescribeNetworkInterfaces" and not {"MaxResults", "Filter.1.Name"} & call.form.keys():
                return refuse("ec2", "OperationNotPermitted", "There are too many interfaces; use pagination.")
            if "list-type" in call.request.args and "max-keys" not in call.request.args:
                call.request.environ["QUERY_STRING"] += "&max-keys=2"
        if call.name == "DescribeAutoScalingGroups" and call.form.get("AutoScalingGroupNames.member.1"):
            lifetimes.look()  # The provider waits for a deletion.
        if call.name == "DescribeInstances":
            lifetimes.look()
            when, before = self.readings.get(same, (0, None))
            if WORLD.since(when) < _STALE_SECONDS and WORLD.strikes("stale", call.action, same):
                return before
            self.readings[same] = time.time(), Response.from_app(self.moto, call.request.environ, buffered=True)
            return self.readings[same][1]
        return None

    def answer(self, call, user):
        if call.action == "sts:GetCallerIdentity" and user:
            fields = f"<Account>{user['account']}</Account><Arn>{user['arn']}</Arn><UserId>{call.key}</UserId>"
            result = f"<GetCallerIdentityResult>{fields}</GetCallerIdentityResult>"
            return Response(f"<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>")
        if call.service == "pricing":
            return self.prices({each["Field"]: each["Value"] for each in call.json["Filters"]})
        if call.service == "freetier":
            return reply({"accountPlanType": WORLD.settings["plan"]})
        if call.service == "servicequotas":
            return self.quotas(call.name, call.region, call.json)
        if call.name in ("GetParameter", "DescribeImages"):
            images = ec2_gaps.publish_images(call.region, WORLD.settings["image_release"], call.account)
            if call.service == "ssm" and (path := call.json["Name"]) in images:
                return reply({"Parameter": {"Name": path, "Value": images[path]}})
        if call.name == "RunInstances":
            return (user and self.over_quota(call)) or self.capacity(ec2_gaps.wanted_place(call.ec2, call.form))
        return None

    def prices(self, terms):
        if not WORLD.settings["prices"]:
            return refuse("pricing", "NotFoundException", "A rehearsal has no price list.")
        products = [
            {
                "product": {"attributes": {"instanceType": name}},
                "terms": {"OnDemand": {"A": {"priceDimensions": {"B": {"pricePerUnit": {"USD": str(dollars)}}}}}},
            }
            for name, dollars in WORLD.settings["prices"].get(terms["regionCode"], {}).items()
            if terms.get("instanceType", name) == name
        ]
        return reply({"PriceList": [json.dumps(each) for each in products]})

    def quotas(self, name, region, asked):
        code, requests = asked["QuotaCode"], WORLD.settings["requests"]
        if name == "RequestServiceQuotaIncrease":
            requests.append({**asked, "Status": "PENDING", "Created": time.time(), "Region": region})
            return reply({"RequestedQuota": requests[-1]})
        if name.startswith("List"):
            supply.grant_requests()
            here = [each for each in requests if each.get("Region", region) == region]
            return reply({"RequestedQuotas": [each for each in here if each["QuotaCode"] == code]})
        return reply({"Quota": {"Value": supply.quota(region, code)}})

    def over_quota(self, call):
        spot = "InstanceMarketOptions.MarketType" in call.form
        if supply.is_over_quota(call.ec2, call.form["InstanceType"], spot):
            return refuse("ec2", "MaxSpotInstanceCountExceeded" if spot else "VcpuLimitExceeded", "Over the quota.")
        return None

    def capacity(self, place):
        if supply.take(place):
            return None
        message = f"We currently do not have sufficient capacity ({place})."
        return refuse("ec2", "InsufficientInstanceCapacity", message, 500)


class WholeReplies(WSGIRequestHandler):
    """Sends a reply's head with its body. On a busy machine, Go's SDK may close the connection between the two."""

    wbufsize = -1

    def handle_expect_100(self):
        super().handle_expect_100()
        self.wfile.flush()
        return True


if __name__ == "__main__":
    gc.set_threshold(100_000)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Front("--enforce" in sys.argv), threaded=True, request_handler=WholeReplies)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
    os._exit(0)
