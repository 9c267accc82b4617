"""The compiled schema that ships is that of the `.proto` beside it."""

from importlib.resources import files

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from tritonclient.grpc import service_pb2

from lockstep.deployments.protocols.triton.grpc_messages import MESSAGES, SERVICE

FOLDER = files("lockstep.deployments.protocols.triton")


def test_the_compiled_schema_is_up_to_date(tmp_path):
    fresh = tmp_path / "kserve.binpb"
    flags = [f"--proto_path={FOLDER}", f"--descriptor_set_out={fresh}"]
    assert protoc.main(["protoc", *flags, "kserve.proto"]) == 0
    shipped = FileDescriptorSet.FromString((FOLDER / "kserve.binpb").read_bytes())
    assert shipped == FileDescriptorSet.FromString(fresh.read_bytes()), "kserve.proto says how"


def test_each_method_is_triton_s_in_a_pool_of_our_own():
    def signature(method):
        types = method.input_type.full_name, method.output_type.full_name
        return *types, method.client_streaming, method.server_streaming

    pools = MESSAGES["Tensor"].DESCRIPTOR.file.pool, service_pb2.DESCRIPTOR.pool
    assert pools[0] is not pools[1]
    ours, theirs = (pool.FindServiceByName(SERVICE) for pool in pools)
    assert len(ours.methods) == 9
    for method in ours.methods:
        assert signature(method) == signature(theirs.methods_by_name[method.name])
