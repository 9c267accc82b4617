"""The message classes of `kserve.proto`, made from its compiled form, `kserve.binpb`.

They live in a pool of their own. A generated module would use the default pool, where
`tritonclient` puts the same names, and would tie users to one version of protobuf.
"""

from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

Message = Any  # the classes are made at run time

(_COMPILED,) = FileDescriptorSet.FromString((files(__package__) / "kserve.binpb").read_bytes()).file
_POOL = DescriptorPool()
_SCHEMA = _POOL.AddSerializedFile(_COMPILED.SerializeToString())

SERVICE: str = _SCHEMA.services_by_name["GRPCInferenceService"].full_name
MESSAGES: dict[str, Any] = {
    name: GetMessageClass(descriptor) for name, descriptor in _SCHEMA.message_types_by_name.items()
}
