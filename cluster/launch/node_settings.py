"""What a cluster file may say of every node's environment, in the Helm chart's words."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool
from pydantic.alias_generators import to_camel

_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Closed(BaseModel):
    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, populate_by_name=True, coerce_numbers_to_str=True
    )


class Weights(_Closed):
    """A folder that all nodes have mounted. Its folder `huggingface` is the hub's cache."""

    path: str = Field(pattern=r"^/[^\x00]*$")


class Rdma(_Closed):
    adapters: _Text = ""
    gid_index: int | None = Field(None, ge=0, le=255)


class Nccl(_Closed):
    interface: _Text = ""
    debug: Literal["VERSION", "WARN", "INFO", "TRACE"] = "WARN"
    rdma: Rdma = Rdma()


class NodeSettings(BaseModel):
    """The keys of a cluster file that are Lockstep's own, and that Ray never sees."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    weights: Weights | None = Field(None, exclude=True)
    nccl: Nccl = Field(Nccl(), exclude=True)
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], _Text | StrictBool] = (
        Field({}, exclude=True)
    )

    @property
    def variables(self) -> dict[str, str]:
        nccl, weights = self.nccl, self.weights
        variables = {
            "NCCL_DEBUG": nccl.debug,
            "NCCL_SOCKET_IFNAME": nccl.interface,
            "NCCL_IB_HCA": nccl.rdma.adapters,
            "NCCL_IB_GID_INDEX": nccl.rdma.gid_index,
            # Not HF_HOME, which would move the token too.
            "HF_HUB_CACHE": weights and f"{weights.path.rstrip('/')}/huggingface/hub",
        }
        given = {name: str(value) for name, value in variables.items() if value not in (None, "")}
        spelled = {True: "true", False: "false"}
        return given | {
            name: it if isinstance(it, str) else spelled[it] for name, it in self.env.items()
        }
