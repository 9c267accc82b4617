"""The part of KServe v2's protobuf schema that Lockstep reads and writes.

It lives in a pool of its own: `tritonclient` puts the same names in the default one.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

SERVICE = "inference.GRPCInferenceService"

Message = Any  # the classes are made at run time

_NAMED = {1: "string name", 2: "string version"}
_MODEL = {
    1: "string model_name",
    2: "string model_version",
    3: "string id",
    4: "Entry[] parameters",
}
_TENSOR = {1: "string name", 2: "string datatype", 3: "int64[] shape"}

# Fields by number. On the wire, a map is a list of entries.
_MESSAGES = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {1: "bool ready"},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": _NAMED | {3: "string[] extensions"},
    "RepositoryIndexRequest": {2: "bool ready"},
    "RepositoryIndexResponse": {1: "ModelIndex[] models"},
    "ModelIndex": _NAMED | {3: "string state"},
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": {1: "bool ready"},
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": {
        1: "string name",
        2: "string[] versions",
        3: "string platform",
        4: "Tensor[] inputs",
        5: "Tensor[] outputs",
    },
    "ModelConfigRequest": _NAMED,
    "ModelConfigResponse": {1: "ModelConfig config"},
    "ModelConfig": {
        1: "string name",
        2: "string platform",
        4: "int32 max_batch_size",
        5: "ModelInput[] input",
        6: "ModelOutput[] output",
        17: "string backend",
        19: "TransactionPolicy model_transaction_policy",
    },
    "TransactionPolicy": {1: "bool decoupled"},
    "ModelInput": {
        1: "string name",
        2: "DataType data_type",
        4: "int64[] dims",
        8: "bool optional",
    },
    "ModelOutput": {1: "string name", 2: "DataType data_type", 3: "int64[] dims"},
    "ModelInferRequest": _MODEL
    | {5: "Tensor[] inputs", 6: "Wanted[] outputs", 7: "bytes[] raw_input_contents"},
    "ModelInferResponse": _MODEL | {5: "Tensor[] outputs", 6: "bytes[] raw_output_contents"},
    "ModelStreamInferResponse": {1: "string error_message", 2: "ModelInferResponse infer_response"},
    "Tensor": _TENSOR | {5: "Contents contents"},
    "Wanted": {1: "string name"},
    "Contents": {
        1: "bool[] bool_contents",
        2: "int32[] int_contents",
        3: "int64[] int64_contents",
        4: "uint32[] uint_contents",
        5: "uint64[] uint64_contents",
        6: "float[] fp32_contents",
        7: "double[] fp64_contents",
        8: "bytes[] bytes_contents",
    },
    "Entry": {1: "string key", 2: "Parameter value"},
    "Parameter": {1: "bool bool_param"},
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING"


def _schema() -> FileDescriptorProto:
    schema = FileDescriptorProto(name="kserve.proto", syntax="proto3")
    data_type = schema.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, declaration in fields.items():
            kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            if kind.endswith("[]"):
                field.label, kind = FieldDescriptorProto.LABEL_REPEATED, kind.removesuffix("[]")
            if kind.islower():
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".{kind}"
        if name == "Parameter":  # one of several kinds, so even `false` is written
            message.oneof_decl.add(name="parameter_choice")
            message.field[0].oneof_index = 0
    return schema


_POOL = DescriptorPool()
_POOL.Add(_schema())

MESSAGES: dict[str, Any] = {
    name: GetMessageClass(_POOL.FindMessageTypeByName(name)) for name in _MESSAGES
}
