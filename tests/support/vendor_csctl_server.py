"""A loopback gRPC server for the real csctl, answering from the simulated cluster's state.

    python vendor_csctl_server.py SIMULATOR_SCRIPT CLUSTER_DIRECTORY KEY_AND_CERTIFICATE

It runs in the vendor package's environment, prints its port, and serves until stdin closes.
Each reply passes through the vendor's schema, which refuses any field that it does not have.
"""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt.csctl import api_pb2
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt.csctl.v1 import (
    generic_pb2,
    resources_pb2,
)
from google.protobuf import json_format

SIMULATOR = runpy.run_path(sys.argv[1])
DIRECTORY = Path(sys.argv[2])
LISTS = {
    "job": resources_pb2.JobList,
    "cluster": resources_pb2.NodeInfoList,
    "worker-cache": resources_pb2.WorkerCacheList,
    "volume": resources_pb2.VolumeList,
}


def raw_reply(request, words, options, context):
    state = json.loads((DIRECTORY / SIMULATOR["STATE_FILE"]).read_text())
    flags = {"--max-jobs": str(max(options.limit, 0))}
    flags |= {"--all-states": ""} if options.all_states else {}
    flags |= {"--pending-status": ""} if options.show_pending_status else {}
    try:
        resource, reply = SIMULATOR["look_up"](state, words, flags)
    except SIMULATOR["CommandError"] as error:
        context.abort(grpc.StatusCode.NOT_FOUND, str(error))
    if request.representation == api_pb2.TABLE_REPRESENTATION:
        header, *rows = SIMULATOR["table"](resource, reply)
        table = generic_pb2.Table(
            columns=[{"name": name} for name in header], rows=[{"cells": row} for row in rows]
        )
        return table.SerializeToString()
    if state["outage"] == "no_json":
        return b"not a document"
    message = json_format.ParseDict(
        reply, LISTS[resource]() if "items" in reply else resources_pb2.Job()
    )
    return json_format.MessageToJson(message, including_default_value_fields=True).encode()


def get(data, context):
    request = api_pb2.GetRequest.FromString(data)
    words = ["get", request.type.removesuffix("s"), *filter(None, [request.name])]
    raw = raw_reply(request, words, request.options, context)
    response = api_pb2.GetResponse(type=request.type, content_type=request.accept, raw=raw)
    yield response.SerializeToString()


def list_jobs(data, context):
    request = api_pb2.ListJobRequest.FromString(data)
    raw = raw_reply(request, ["get", "jobs"], request.options.job_options, context)
    yield api_pb2.ListJobResponse(content_type=request.accept, raw=raw).SerializeToString()


def server_config(data, context):
    yield b""


class Handler(grpc.GenericRpcHandler):
    def service(self, details):
        method = details.method.rpartition("/")[2]
        with (DIRECTORY / "methods.txt").open("a") as log:
            print(method, file=log)
        answer = {"Get": get, "ListJobs": list_jobs, "GetServerConfig": server_config}.get(method)
        return answer and grpc.unary_stream_rpc_method_handler(answer)


pem = Path(sys.argv[3]).read_bytes()
server = grpc.server(ThreadPoolExecutor(4), handlers=[Handler()])
port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
server.start()
print(port, flush=True)
sys.stdin.read()
server.stop(0).wait()
